"""Writes results on a background thread, so that the device does not wait for the disk."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from jaxtyping import PyTree

from frida_jax.store.checkpoints import Checkpoint, RunFiles
from frida_jax.store.run_results import RunResults
from frida_jax.store.tables import Tables

_MAX_PENDING_ROW_COUNT = 2**21


class Snapshot(NamedTuple):
    """A run's new results, with the arrays to store beside them.

    Attributes:
        results: The rounds since the run's previous snapshot.
        keeps_checkpoint: If False, the run's checkpoint is deleted once the rows are written.
        state: The state for a new checkpoint, or None to write none.
        variables: The global model's Flax variables, or None to write no model.
        is_partial: Whether `results` has only some of the run's detectors. The checkpoint is then a separate file.
        detector_fields: What `RunFiles.add_detectors` is to add to the run's main checkpoint, or None.
    """

    results: RunResults
    keeps_checkpoint: bool
    state: PyTree = None
    variables: PyTree = None
    is_partial: bool = False
    detector_fields: Mapping[str, PyTree] | None = None


class RoundUpdates(NamedTuple):
    """One round's updates of a run, which are waiting to be written.

    Attributes:
        run_name: The run's name.
        updates: The round's stacked updates.
        round_number: The round, from 1.
        overwrite: Whether to replace an existing file.
    """

    run_name: str
    updates: PyTree
    round_number: int
    overwrite: bool


class ResultWriter:
    """Writes each run's files immediately, and buffers the rows of many runs for one part of each table.

    On leaving the context, also by an exception, it writes the buffered rows.

    Args:
        tables: The tables to append to.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._executor = ThreadPoolExecutor(1, "frida-jax-writer")
        self._job: Future[None] | None = None
        self._deadline = math.inf
        # Only the background thread uses these.
        self._pending: dict[str, RunResults] = {}
        self._obsolete_checkpoints: list[RunFiles] = []
        self._pending_row_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._executor:
            self._start_job(self._flush_rows)
            self._wait_for_job()

    def submit(self, snapshots: Sequence[Snapshot], deadline: float) -> None:
        """Store snapshots in the background. The call blocks until the previous write has finished.

        Args:
            snapshots: At most one for each run.
            deadline: The `time.monotonic()` from which the next `poll` or `submit` writes their rows.
        """
        self._deadline = min(self._deadline, deadline)
        is_due = self._pop_deadline()
        self._start_job(lambda: self._store_snapshots(snapshots, is_due))

    def submit_updates(self, rounds: Sequence[RoundUpdates]) -> None:
        """Store updates in the background, before any rows that are submitted later.

        Args:
            rounds: The updates of any rounds of any runs.
        """

        def store_updates() -> None:
            for run_name, updates, round_number, overwrite in rounds:
                RunFiles(self._tables.directory, run_name).save_updates(updates, round_number, overwrite)

        self._start_job(store_updates)

    def poll(self) -> None:
        """Write the buffered rows if their deadline has passed, and raise any error of the background thread."""
        if self._pop_deadline():
            self._start_job(self._flush_rows)
        elif self._job and self._job.done():
            self._wait_for_job()

    def _pop_deadline(self) -> bool:
        if is_due := time.monotonic() >= self._deadline:
            self._deadline = math.inf
        return is_due

    def _start_job(self, job: Callable[[], None]) -> None:
        self._wait_for_job()  # So that a slow disk cannot fill the memory.
        self._job = self._executor.submit(job)

    def _wait_for_job(self) -> None:
        if self._job:
            self._job.result()

    def _store_snapshots(self, snapshots: Sequence[Snapshot], is_due: bool) -> None:
        # A new checkpoint replaces the only copy on disk of its run's buffered rows.
        if any(snapshot.results.run_name in self._pending for snapshot in snapshots):
            self._flush_rows()
        for results, keeps_checkpoint, state, variables, is_partial, detector_fields in snapshots:
            files = RunFiles(self._tables.directory, results.run_name, is_partial)
            revisions = results.point.detector_revisions
            if variables is not None:
                files.save_model(variables, results.rounds[-1])
            if state is not None:
                files.save_checkpoint(Checkpoint(state, results.first_round, results.history, revisions))
            if detector_fields:
                main_files = RunFiles(self._tables.directory, results.run_name)
                main_files.add_detectors(detector_fields, revisions, results.rounds[-1])
            if not keeps_checkpoint:
                self._obsolete_checkpoints.append(files)
            self._pending[results.run_name] = results
            self._pending_row_count += (
                results.history.score.size + results.history.loss.size + results.split.counts.size
            )
        if is_due or self._pending_row_count >= _MAX_PENDING_ROW_COUNT:
            self._flush_rows()

    def _flush_rows(self) -> None:
        if self._pending:
            self._tables.append(list(self._pending.values()))
        for files in self._obsolete_checkpoints:
            files.delete_checkpoint()
        self._pending = {}
        self._obsolete_checkpoints = []
        self._pending_row_count = 0
