"""Summarizes the effect of policies that evict clients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from frida_jax.report import metrics
from frida_jax.store.manifest import PointRecord, compute_json_digest
from frida_jax.store.tables import Tables

_EVICTING_POLICIES = ("evict", "rffl")


class _EvictionRow(NamedTuple):
    """The columns that `Results.evictions` documents."""

    seeds: int
    free_riders: int
    free_riders_evicted: int
    rounds_to_eviction: float
    rounds_to_eviction_max: float
    honest: int
    honest_evicted: int
    accuracy: float
    accuracy_regained: float


def summarize_evictions(points: Sequence[PointRecord], counted: pd.DataFrame, tables: Tables) -> pd.DataFrame:
    """Return `Results.evictions` without the swept keys, indexed by the point's position in `points`.

    Args:
        points: All sweep points.
        counted: `Results.counted`, which selects the runs.
        tables: The stored results.
    """
    accuracies = {index: runs.groupby("seed")["accuracy"].first() for index, runs in counted.groupby(level=0)}
    baseline_accuracies = {
        _get_baseline_key(points[index]): accuracy
        for index, accuracy in accuracies.items()
        if points[index].settings["policy.name"] == "fedavg"
    }
    rows = {}
    for index, accuracy in accuracies.items():
        point = points[index]
        policy_name = point.settings["policy.name"]
        if policy_name == "fedavg" or not point.detectors:
            continue
        histories = tables.read_histories((point, seed) for seed in accuracy.index)
        runs = [metrics.count_evictions(history) for _, _, history in histories]
        delays = np.hstack([run.rounds_to_eviction for run in runs])
        finite_delays = pd.Series(delays[np.isfinite(delays)])
        row = _EvictionRow(
            seeds=len(runs),
            free_riders=len(delays),
            free_riders_evicted=len(finite_delays),
            rounds_to_eviction=finite_delays.mean(),
            rounds_to_eviction_max=finite_delays.max(),
            honest=sum(run.honest_count for run in runs),
            honest_evicted=sum(run.false_eviction_count for run in runs),
            accuracy=accuracy.mean(),
            accuracy_regained=(accuracy - baseline_accuracies.get(_get_baseline_key(point), np.nan)).mean(),
        )
        if policy_name in _EVICTING_POLICIES or row.free_riders_evicted or row.honest_evicted:
            rows[index] = row
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=_EvictionRow._fields)


def _get_baseline_key(point: PointRecord) -> str:
    """Return a key that is equal for points that differ only in the policy and the detectors."""
    settings = point.settings | point.program_settings
    training_settings = {key: value for key, value in settings.items() if not key.startswith(("policy.", "detectors"))}
    return compute_json_digest([training_settings, point.rounds])
