import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from frida_jax.report import metrics
from frida_jax.store.history import RunHistory


def make_history(flagged, is_free_rider, valid=1, suspicion=None):
    masks = np.broadcast_arrays(flagged, is_free_rider, valid)
    flagged, is_free_rider, valid = (np.array(mask, bool)[:, None] for mask in masks)
    suspicion = flagged.astype(float) if suspicion is None else np.array(suspicion)[:, None]
    return RunHistory(
        score=suspicion,
        suspicion=suspicion,
        flagged=flagged,
        free_rider=is_free_rider,
        valid=valid,
        present=np.ones_like(valid),
        evicted=np.zeros_like(valid),
        accuracy=np.zeros(len(valid)),
        loss=np.zeros(len(valid)),
        diverged=np.zeros(len(valid), bool),
    )


def test_run_metrics_match_hand_computed_values():
    # By round: a true positive; a true and a false positive; no flag; a false positive and a flagged invalid update.
    flagged = [[0, 0, 1], [1, 0, 1], [0, 0, 0], [1, 1, 0]]
    history = make_history(flagged, [0, 0, 1], [[1, 1, 1]] * 3 + [[1, 0, 1]])
    expected = {"f1": (1 + 2 / 3) / 4, "precision": 1.5 / 3, "recall": 2 / 4, "fpr": 2 / 7, "abstained": 0}
    expected["auc"] = (2 * (5 + 2 / 2) + 2 * 5 / 2) / (4 * 7)
    assert {name: value[0] for name, value in metrics.compute_run_metrics(history).items()} == pytest.approx(expected)


def test_false_positive_in_a_round_without_free_riders_lowers_f1():
    free_riders = [[0, 1], [0, 0], [0, 0]]
    assert metrics.compute_run_metrics(make_history([[0, 1], [0, 0], [0, 0]], free_riders))["f1"] == 1
    assert metrics.compute_run_metrics(make_history([[0, 1], [1, 0], [0, 0]], free_riders))["f1"] == 0.5
    assert np.isnan(metrics.compute_run_metrics(make_history([[0, 1], [1, 0]], 0))["f1"])


def test_abstentions_count_among_valid_updates_and_are_excluded_from_auc():
    suspicion = [[np.nan, 1, 2], [3, np.nan, np.nan]]
    values = metrics.compute_run_metrics(
        make_history([[0, 0, 1], [0, 0, 0]], [0, 0, 1], [[1, 1, 1], [1, 0, 1]], suspicion)
    )
    assert [values[name][0] for name in ("abstained", "auc", "recall")] == pytest.approx([2 / 5, 1 / 2, 1 / 2])


def test_rounds_to_detection_count_from_the_first_forgery():
    history = make_history([[1, 1, 0], [0, 0, 0], [0, 1, 0]], [[0, 0, 1], [0, 1, 1], [0, 1, 1]])
    assert metrics.count_rounds_to_detection(history).tolist() == [[2, np.inf]]


@given(arrays(float, 20, elements=st.integers(0, 5)), arrays(bool, 20))
def test_auc_is_the_mann_whitney_statistic(suspicion, is_free_rider):
    assume(0 < is_free_rider.sum() < 20)
    statistic = scipy.stats.mannwhitneyu(suspicion[is_free_rider], suspicion[~is_free_rider]).statistic
    assert metrics.compute_roc(suspicion, is_free_rider).area == pytest.approx(
        statistic / is_free_rider.sum() / (~is_free_rider).sum()
    )


def test_confidence_interval_matches_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 6))
    assert metrics.compute_confidence_interval(pd.Series(first - second)) == pytest.approx(
        scipy.stats.ttest_rel(first, second).confidence_interval()
    )
