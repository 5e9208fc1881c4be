"""Compares rounds that are trained again with their stored rows.

XLA may round differently in a program with other detectors, or on another device, and training amplifies rounding
errors. The new rows are then of an equally valid trajectory, with the same data, batches and attacks, so they are
stored with a warning. If other clients take part in it, they would contradict the stored rows, and are refused.
"""

import logging
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool

from frida_jax.core.errors import InputError
from frida_jax.store.history import RunHistory
from frida_jax.store.manifest import PointRecord
from frida_jax.store.run_results import get_run_name
from frida_jax.store.tables import Tables
from frida_jax.sweep.experiment import Run

_LOGGER = logging.getLogger(__name__)
# Relative to the largest magnitude among one detector's values in one round, or to the loss.
_TOLERANCE = 1e-3


def find_differing_rounds(expected: np.ndarray, actual: np.ndarray) -> Bool[np.ndarray, " rounds"]:
    """Return which rounds differ by more than rounding errors that training has not amplified.

    Args:
        expected: A field of the stored `RunHistory`, with the clients on its last axis.
        actual: The same field of the recomputed one.
    """
    expected, actual = expected.astype(float), actual.astype(float)
    scale = np.max(np.abs(expected), axis=-1, keepdims=True, where=np.isfinite(expected), initial=0)
    is_close = np.isclose(actual, expected, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
    return ~is_close.all(axis=tuple(range(1, expected.ndim)))


def find_differing_losses(stored: RunHistory, recomputed: RunHistory) -> Bool[np.ndarray, " rounds"]:
    """Return which rounds have test losses that `find_differing_rounds` tells apart.

    Args:
        stored: The stored rounds.
        recomputed: The same rounds, trained again.
    """
    # The last round of an earlier, shorter run has a test that the other may lack.
    is_tested = ~np.isnan(stored.accuracy) & ~np.isnan(recomputed.accuracy)
    return is_tested & find_differing_rounds(stored.loss[:, None], recomputed.loss[:, None])


class RetrainingCheck:
    """A context manager that compares rounds, and on exit logs one warning for all runs whose loss differs.

    Args:
        tables: The stored results.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._points = {point.id: point for point in tables.manifest.points}
        self._histories: dict[str, RunHistory] = {}
        self._differences: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._differences:
            _LOGGER.warning(
                "Training %d runs again gave a test loss more than %s from the stored one, first in %s. Training "
                "amplifies rounding errors, so their new rows are of a slightly different trajectory than their stored "
                "rows. With execution.keep_updates, all detectors get the same updates.",
                len(self._differences),
                f"{_TOLERANCE:.1%}",
                next(iter(self._differences.values())),
            )

    def load_runs(self, runs: Sequence[Run]) -> None:
        """Replace the stored rounds that are in memory.

        Args:
            runs: The runs that are about to train rounds that are stored.
        """
        histories = self._tables.read_histories((self._select_reference(run), run.seed) for run in runs)
        self._histories = {get_run_name(point, seed): history for point, seed, history in histories}

    def has_round(self, run: Run, round_number: int) -> bool:
        """Return whether there are stored rows to compare a round with.

        Args:
            run: Any run.
            round_number: The round, from 1.
        """
        return run.name in self._histories and round_number <= self._histories[run.name].round_count

    def compare_rounds(self, run: Run, first_round: int, history: RunHistory) -> None:
        """Compare consecutive rounds with those that are stored.

        Args:
            run: A run for which `has_round` is true at `first_round`.
            first_round: The number of the first round in `history`.
            history: The rounds that were just trained.

        Raises:
            InputError: If other clients are present or evicted.
        """
        stored = self._histories[run.name].slice_rounds(first_round - 1, first_round - 1 + history.round_count)
        history = history.slice_rounds(0, stored.round_count)

        def describe_round(differs: np.ndarray) -> str:
            return f"round {first_round + np.argmax(differs)} of {run.point.record.title or 'the run'}, seed {run.seed}"

        if stored.present.size and history.present.size:
            differs = (stored.present[:, 0] != history.present[:, 0]) | (stored.evicted[:, 0] != history.evicted[:, 0])
            if differs.any():
                raise InputError(
                    f"training again evicts other clients than in {self._tables.directory.path}, from "
                    f"{describe_round(differs.any(axis=1))}, since training amplifies rounding errors. The new rows "
                    "would contradict the stored ones. Choose another --out, and set execution.keep_updates and "
                    "execution.keep_checkpoints so that no round is trained twice."
                )
        if (differs := find_differing_losses(stored, history)).any():
            self._differences.setdefault(run.name, describe_round(differs))

    def _select_reference(self, run: Run) -> PointRecord:
        """Return the run's record with one detector that has rows of all trained rounds, or with none."""
        record = self._points[run.point.record.id]
        trained_count = self._tables.count_written_rounds(record, run.seed, labels=())
        for label in record.detectors:
            if self._tables.count_written_rounds(record, run.seed, [label]) == trained_count:
                return record.select_detectors([label])
        return record.select_detectors([])
