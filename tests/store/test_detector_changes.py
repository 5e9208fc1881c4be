"""Detectors that are added to, edited in or removed from a stored sweep."""

import itertools
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import frida_jax
from frida_jax import InputError, Policy
from frida_jax.config.build import build_experiment
from frida_jax.detectors import L2
from frida_jax.runner import choose_default_directory
from frida_jax.store.extension import extend_manifest
from frida_jax.store.result_directory import ResultDirectory
from frida_jax.store.run_results import RunResults, Split
from frida_jax.store.tables import Tables
from frida_jax.sweep import execute, program
from tests.fixtures import assert_same_results, read_files
from tests.store.releases import STORED

VOTING = {"name": "std", "vote": 3}  # Its rule has a state.
STRICTER_L2 = {"name": "l2", "threshold": 1.7}
KEEP_STATE = {"keep_checkpoints": True, "checkpoint_seconds": 0, "devices": 1}


class InterruptError(Exception):
    pass


class ReviewingPolicy(Policy):
    def review(self, state, verdicts):
        return state


class IdlePolicy(Policy):
    def evicted(self, state):
        return jnp.zeros((), bool)


@pytest.fixture
def dispatches(monkeypatch):
    """The detector labels and the round count of each dispatch that trains."""
    calls, advance = [], program.Program.advance

    def record_dispatch(self, data, inputs, states, test_mask):
        calls.append((tuple(states.detectors), len(test_mask)))
        return advance(self, data, inputs, states, test_mask)

    monkeypatch.setattr(program.Program, "advance", record_dispatch)
    return calls


def pop_round_counts(dispatches):
    counts = {}
    while dispatches:
        labels, round_count = dispatches.pop()
        counts[labels] = counts.get(labels, 0) + round_count
    return counts


def interrupt_at(round_number):
    def callback(metrics):
        if metrics["round"] == round_number:
            raise InterruptError

    return callback


def read_parts(directory):
    return {name: content for name, content in read_files(directory).items() if name.endswith(".parquet")}


def read_sorted_detections(directory):
    frame = pd.read_parquet(Path(directory, "detections"))
    return frame.sort_values(list(frame), ignore_index=True)


def test_added_detector_is_computed_alone_and_removed_one_keeps_its_rows(tiny, tmp_path, dispatches, caplog):
    config = tiny | {"detectors": [VOTING, "l2"]}
    expected = frida_jax.run(config)
    frida_jax.run(tiny, tmp_path)
    before = {name: content for name, content in read_files(tmp_path).items() if "/" in name}
    dispatches.clear()
    assert_same_results(frida_jax.run(config, tmp_path), expected)
    assert pop_round_counts(dispatches) == {("std",): 3} and not caplog.text
    assert read_files(tmp_path).items() >= before.items()

    parts, removed = read_parts(tmp_path), frida_jax.run(tiny, tmp_path)
    assert removed.summary["detector"].tolist() == ["l2"] and len(removed.detections) == len(expected.detections)
    assert_same_results(frida_jax.run(config, tmp_path), expected)
    assert read_parts(tmp_path) == parts and not dispatches


def test_edit_supersedes_rows_and_undoing_it_restores_them(tiny, tmp_path, dispatches):
    config, edited_config = (tiny | {"detectors": [VOTING, detector]} for detector in ("l2", STRICTER_L2))
    expected, expected_edited = frida_jax.run(config), frida_jax.run(edited_config)
    assert not expected.summary.equals(expected_edited.summary)
    original = frida_jax.run(config, tmp_path)
    (part,) = tmp_path.glob("detections/*-*")
    content = part.read_bytes()
    dispatches.clear()
    assert_same_results(frida_jax.run(edited_config, tmp_path), expected_edited)
    assert pop_round_counts(dispatches) == {("l2",): 3}
    assert read_sorted_detections(tmp_path).equals(read_sorted_detections(expected_edited.folder))
    assert read_files(tmp_path / "superseded") == {part.name: content}
    assert_same_results(original, expected)  # Its frames are first read after the edit.
    assert_same_results(frida_jax.run(config, tmp_path), expected)
    assert_same_results(frida_jax.run(edited_config, tmp_path), expected_edited)
    assert not dispatches


def test_changed_method_version_is_an_edit(tiny, tmp_path, monkeypatch):
    frida_jax.run(tiny, tmp_path)
    monkeypatch.setattr(L2, "method_version", 2)
    results = frida_jax.run(tiny, tmp_path, rounds=4)
    assert len(pd.read_parquet(tmp_path / "detections")) == 16 and len(pd.read_parquet(tmp_path / "superseded")) == 12
    assert [revision.method_version for revision in results.manifest.points[0].former_revisions] == [1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("keep_updates", [False, True])
def test_changed_global_variable_is_an_edit(tiny, tmp_path, keep_updates):
    factors = [1.0]

    def score(update):
        return factors[0] * abs(update["Dense_1"]["bias"]).sum()

    config = tiny | {"detectors": [score], "execution": {"keep_updates": keep_updates}}
    expected = frida_jax.run(config, tmp_path).detections["score"]
    for factor in (2.0, 3.0):
        factors[0] = factor
        np.testing.assert_allclose(frida_jax.run(config, tmp_path).detections["score"], factor * expected, rtol=1e-5)


def test_unfinished_run_catches_up_and_continues_from_its_checkpoint(tiny, tmp_path, dispatches):
    config = tiny | {"detectors": [VOTING, "l2"], "execution": KEEP_STATE}
    expected = frida_jax.run(config, rounds=6)
    with pytest.raises(InterruptError):
        frida_jax.run(config, tmp_path, rounds=6, detectors=["l2"], callback=interrupt_at(4))
    dispatches.clear()
    with pytest.raises(InterruptError):
        frida_jax.run(config, tmp_path, rounds=6, callback=interrupt_at(2))
    assert_same_results(frida_jax.run(config, tmp_path, rounds=6), expected)
    assert pop_round_counts(dispatches) == {("std",): 4, ("l2", "std"): 2}
    assert len(list(tmp_path.glob("checkpoints/*"))) == 1

    results = frida_jax.run(config, tmp_path, rounds=8, detectors=[VOTING])
    assert pop_round_counts(dispatches) == {("std",): 2}
    assert results.summary.equals(frida_jax.run(config, rounds=8, detectors=[VOTING]).summary)


@pytest.mark.exhaustive
def test_shards_add_a_detector_to_a_partly_finished_sweep_with_its_layout(tiny, tmp_path):
    config = tiny | {"detectors": [VOTING, "l2"], "seeds": 3, "execution": {}}
    frida_jax.run(config, tmp_path, detectors=["l2"], shard=(0, 2))
    for index in (1, 0):
        results = frida_jax.run(config, tmp_path, shard=(index, 4 - 2 * index))
    assert results.missing["seed"].tolist() == [2]
    results = frida_jax.run(config, tmp_path)
    assert_same_results(results, frida_jax.run(config))
    # Only seed 1 started alone, and so with its clients sharded over the idle devices.
    records = results.manifest.executions.values()
    assert sum(record["blocks"]["client_device_count"] > 1 for record in records) <= 1


@pytest.mark.parametrize("step", [6, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_edit_that_fails_at_any_rename_never_mixes_or_loses_rows(tiny, tmp_path, monkeypatch, step):
    duckdb = pytest.importorskip("duckdb")
    config = tiny | {"rounds": 2, "detectors": [VOTING, STRICTER_L2], "execution": KEEP_STATE}
    old_rows = frida_jax.run(config, tmp_path / "old", detectors=[VOTING, "l2"]).detections.query("detector == 'l2'")
    expected = frida_jax.run(config)
    versions = [set(rows.itertuples(index=False)) for rows in (old_rows, expected.detections.query("detector == 'l2'"))]
    assert versions[0] != versions[1]

    def check_readers():
        rows = pd.read_parquet(directory / "detections")
        assert len(rows) == duckdb.read_parquet(f"{directory}/detections/*.parquet").shape[0]
        assert not rows.duplicated(["round", "client", "detector"]).any()
        assert any(set(rows.query("detector == 'l2'").itertuples(index=False)) <= version for version in versions)

    def rename(source, target, rename=os.replace):
        if next(rename_indices) >= failing_index and Path(target).is_relative_to(directory):
            raise InterruptError
        rename(source, target)

    for failing_index in itertools.count(0, step):
        directory, rename_indices = shutil.copytree(tmp_path / "old", tmp_path / str(failing_index)), itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", rename)
            patch.setattr(os, "replace", rename)
            try:
                frida_jax.run(config, directory)
                break
            except InterruptError:
                pass
        check_readers()
        assert_same_results(frida_jax.run(config, directory), expected)
    assert failing_index >= 12


def test_process_with_a_superseded_detector_cannot_append(tiny, tmp_path):
    old = frida_jax.run(tiny, tmp_path)
    (point,), ((_, history),) = old.manifest.points, old.histories(old.manifest.points[0])
    frida_jax.run(tiny, tmp_path, detectors=[STRICTER_L2])
    results = RunResults(point, 0, Split(np.ones((4, 1), int), range(4), range(1)), 4, history)
    with pytest.raises(InputError, match="another process has edited the detector 'l2'"):
        Tables(ResultDirectory(tmp_path), old.manifest).append([results])


@pytest.mark.parametrize(
    ("overrides", "detectors", "message"),
    [
        ({"policy": {"name": "evict", "detector": "l2"}}, ["l2", "std"], None),
        ({"policy": {"name": "evict", "detector": "l2"}}, [STRICTER_L2], "'l2'.*part of training.*threshold is 1.0"),
        ({"policy": {"name": ReviewingPolicy}}, ["l2", "std"], "'std'.*part of training.*unset there"),
        ({"policy": {"name": IdlePolicy}}, ["std"], None),
        ({"policy": {"name": "rffl"}}, ["std"], None),
        ({"sweep": [{"name": "a", "detectors.l2.vote": 2}, {"name": "b"}]}, [STRICTER_L2], None),
        ({"sweep": [{"name": "a", "detectors.l2.threshold": 2}, {"name": "b"}]}, [STRICTER_L2], "a column of every"),
    ],
)
def test_only_detectors_outside_training_may_change(tiny, overrides, detectors, message):
    stored, new = (
        build_experiment(tiny | overrides | changes).make_manifest() for changes in ({}, {"detectors": detectors})
    )
    if message is None:
        assert extend_manifest(stored, new).points[0].id == stored.points[0].id
    else:
        with pytest.raises(InputError, match=message):
            extend_manifest(stored, new)


def test_retraining_warns_of_another_loss_and_refuses_other_evictions(tiny, tmp_path, monkeypatch, caplog):
    frida_jax.run(tiny, tmp_path)
    make_history = execute.make_history

    def alter_history(**functions):
        def make_altered_history(metrics, point):
            history = make_history(metrics, point)
            return history._replace(**{name: alter(getattr(history, name)) for name, alter in functions.items()})

        monkeypatch.setattr(execute, "make_history", make_altered_history)

    parts = read_parts(tmp_path)
    alter_history(evicted=np.logical_not)
    with pytest.raises(InputError, match=r"evicts other clients.*round 1 of the run, seed 0"):
        frida_jax.run(tiny, tmp_path, detectors=["l2", VOTING])
    assert read_parts(tmp_path) == parts
    alter_history(loss=lambda loss: 1.01 * loss)
    assert frida_jax.run(tiny, tmp_path, detectors=["l2", VOTING]).missing.empty
    assert "Training 1 runs again gave a test loss more than 0.1% from the stored one, first in round 1" in caplog.text


def test_default_directory_is_independent_of_passive_detectors(tiny, tmp_path, monkeypatch):
    def choose_path(**overrides):
        return choose_default_directory(build_experiment(tiny, overrides), "x").path

    monkeypatch.chdir(tmp_path)
    path = frida_jax.run(tiny, choose_path()).folder.path
    assert choose_path(detectors=[STRICTER_L2, "std"]) == path != choose_path(clients=5)
    renamed_path = path.rename(path.with_name("x-012345"))  # Release 0.1.0 had the detectors in the digest.
    assert choose_path(detectors=["std"]) == renamed_path != choose_path(clients=5)


@pytest.mark.exhaustive
def test_detector_is_added_under_eviction(tiny, tmp_path, dispatches):
    config = tiny | {"rounds": 5, "policy": {"name": "evict", "detector": "l2", "strikes": 2}}
    assert frida_jax.run(config, tmp_path, detectors=["l2", {"name": "l2", "label": "b"}]).detections["evicted"].any()
    config["detectors"] = ["l2", {"name": "l2", "label": "b"}, VOTING]
    dispatches.clear()
    results = frida_jax.run(config, tmp_path)
    assert pop_round_counts(dispatches) == {("l2", "std"): 5}
    assert_same_results(results, frida_jax.run(config))


@pytest.mark.exhaustive
def test_format_1_detectors_are_edited_and_added(tmp_path, monkeypatch):
    monkeypatch.chdir(directory := shutil.copytree(STORED, tmp_path / "stored"))
    detectors = [{"name": "cosine", "vote": 2}, "own.py:Largest", "l2"]
    results = frida_jax.run("config.json", directory, detectors=detectors, rounds=4)
    expected = frida_jax.run("config.json", detectors=detectors, rounds=4)
    pd.testing.assert_frame_equal(*(read_sorted_detections(run.folder) for run in (results, expected)), rtol=1e-3)
    old_parts = read_files(STORED / "detections")
    del old_parts["0.parquet"]
    assert read_files(directory / "superseded") == old_parts
