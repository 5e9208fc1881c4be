"""Executes a plan. The main thread only dispatches: other threads partition the next chunk's data and write results."""

import collections
import math
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from frida_jax.data.partition import Partition
from frida_jax.simulation.metrics import RoundMetrics
from frida_jax.simulation.state import State
from frida_jax.simulation.stored_round import StoredRound
from frida_jax.store.checkpoints import RunFiles
from frida_jax.store.history import RunHistory
from frida_jax.store.model_files import save_frozen_parameters
from frida_jax.store.run_results import RunResults
from frida_jax.store.tables import Tables
from frida_jax.store.writer import ResultWriter, RoundUpdates, Snapshot
from frida_jax.sweep.experiment import Run
from frida_jax.sweep.histories import SplitCounter, get_detector_fields, make_history
from frida_jax.sweep.plan import Chunk, Group
from frida_jax.sweep.program import ChunkInputs
from frida_jax.sweep.retraining import RetrainingCheck

# Called with a run, the number of a round, and a history that has only that round.
RoundHandler = Callable[[Run, int, RunHistory], None]

# Long relative to the host's work between two dispatches, and short enough for progress updates and Ctrl-C.
_SECONDS_PER_DISPATCH = 0.5
# By default, a finished run keeps its whole state if its part of the device time was longer than this.
_SLOW_RUN_SECONDS = 10.0


class _PreparedChunk(NamedTuple):
    chunk: Chunk
    inputs: ChunkInputs  # On the host.
    partitions: list[Partition]


def execute_groups(
    groups: Sequence[Group], tables: Tables, on_progress: Callable[[int], None], on_round: RoundHandler | None = None
) -> None:
    """Advance every run to its last round, and store the results.

    Args:
        groups: What `plan_groups` returned.
        tables: The tables to append to.
        on_progress: Called after each dispatch with its number of rounds, summed over the runs.
        on_round: Called for each round that gives new rows. If it raises, the finished rounds are stored first.
    """
    with RetrainingCheck(tables) as check, ResultWriter(tables) as writer:
        for group in groups:
            runner = _GroupRunner(group, tables, writer, check, on_progress, on_round)
            for prepared in _prefetch_chunks(group):
                runner.run_chunk(prepared)
            del runner  # Frees the group's data before the next group's is transferred.


def _prefetch_chunks(group: Group) -> Iterator[_PreparedChunk]:
    def prepare_chunk(chunk: Chunk) -> _PreparedChunk:
        partitions = [run.point.make_partition(run.seed) for run in chunk.runs]
        return _PreparedChunk(chunk, group.program.stack_inputs(chunk.runs, partitions), partitions)

    with ThreadPoolExecutor(1, "frida-jax-prefetch") as executor:
        pending = executor.submit(prepare_chunk, group.chunks[0])
        for chunk in group.chunks[1:]:
            current = pending
            pending = executor.submit(prepare_chunk, chunk)
            yield current.result()
        yield pending.result()


class _GroupRunner:
    """Runs one group's chunks, with the group's data on the devices. `indices` are positions of runs in a chunk."""

    def __init__(
        self,
        group: Group,
        tables: Tables,
        writer: ResultWriter,
        check: RetrainingCheck,
        on_progress: Callable[[int], None],
        on_round: RoundHandler | None,
    ) -> None:
        self._program = group.program
        self._execution_id = group.execution_id
        self._tables = tables
        self._writer = writer
        self._check = check
        self._on_progress = on_progress
        self._on_round = on_round
        point = group.chunks[0].runs[0].point
        self._settings = point.execution
        self._is_partial = point.is_partial
        self._split_counter = SplitCounter(point.dataset)
        self._data = group.program.place_data()
        frozen = {} if self._settings.keep_checkpoints is False else group.program.point.network.frozen_parameters
        self._frozen_reference = save_frozen_parameters(tables.directory, frozen)
        self._seconds_per_round = math.inf  # Measured in the last dispatch.

    def run_chunk(self, prepared: _PreparedChunk) -> None:
        """Advance each run from its checkpoint, or from its initial state, to the chunk's last round."""
        inputs = self._program.place_by_run(prepared.inputs)
        states = self._restore_states(prepared)
        # All runs are at the same round, unless a save was interrupted.
        indices_by_round = collections.defaultdict(list)
        for index in range(len(prepared.chunk.runs)):
            indices_by_round[int(states[index].round) if index in states else 0].append(index)
        for checkpoint_round, indices in indices_by_round.items():
            round_numbers = range(checkpoint_round + 1, prepared.chunk.last_round + 1)
            if not round_numbers:
                continue
            restored_states = []
            if checkpoint_round:
                # Each run keeps its position in the batch. The other positions are padding.
                positions = range(self._program.layout.chunk_size)
                restored_states = [states[index if index in indices else indices[0]] for index in positions]
            runs = [prepared.chunk.runs[index] for index in indices]
            self._check.load_runs([run for run in runs if self._count_trained_rounds(run) > checkpoint_round])
            self._run_rounds(prepared, indices, inputs, restored_states, round_numbers)

    def _count_trained_rounds(self, run: Run) -> int:
        return self._tables.count_written_rounds(run.point.record, run.seed, labels=())

    def _restore_states(self, prepared: _PreparedChunk) -> dict[int, State]:
        """Return the states of usable checkpoints by the run's index, and complete the tables from their histories."""
        chunk = prepared.chunk
        states = {}
        snapshots = []
        for index, (run, checkpoint_round) in enumerate(zip(chunk.runs, chunk.checkpoint_rounds, strict=True)):
            if not checkpoint_round:
                continue
            files = RunFiles(self._tables.directory, run.name, self._is_partial)
            checkpoint = files.load_checkpoint(self._program.state_shapes, run.point.record.detector_revisions)
            # If the round differs, another process has replaced the file, and may not have written its rows yet.
            if checkpoint and checkpoint.state.round == checkpoint_round:
                states[index] = checkpoint.state
                if checkpoint.history:
                    results = self._make_results(prepared, index, checkpoint.first_round, checkpoint.history)
                    snapshots.append(Snapshot(results, keeps_checkpoint=True))
        if snapshots:
            self._writer.submit(snapshots, deadline=-math.inf)
        return states

    def _run_rounds(
        self,
        prepared: _PreparedChunk,
        indices: list[int],
        inputs: ChunkInputs,
        restored_states: list[State],
        round_numbers: range,
    ) -> None:
        program = self._program
        states = program.place_states(restored_states) if restored_states else program.initialize(self._data, inputs)
        unsaved_metrics = []
        first_unsaved_round = round_numbers.start
        deadline = time.monotonic() + self._settings.checkpoint_seconds
        while round_numbers:
            dispatched = round_numbers[: self._choose_dispatch_length()]
            round_numbers = round_numbers[len(dispatched) :]
            start_time = time.perf_counter()
            states, metrics = program.advance(self._data, inputs, states, prepared.chunk.get_test_mask(dispatched))
            self._seconds_per_round = (time.perf_counter() - start_time) / len(dispatched)
            self._compare_rounds(prepared.chunk, indices, dispatched, metrics)
            if metrics.stored_round:
                self._store_updates(prepared.chunk, indices, dispatched, metrics.stored_round)
                metrics = metrics._replace(stored_round=None)
            unsaved_metrics.append(metrics)
            self._on_progress(len(indices) * len(dispatched))
            try:
                self._report_rounds(prepared.chunk, indices, dispatched, metrics)
            except BaseException:
                snapshots = self._take_snapshots(prepared, indices, states, first_unsaved_round, unsaved_metrics)
                self._writer.submit(snapshots, deadline)
                raise
            if round_numbers and time.monotonic() < deadline:
                self._writer.poll()
                continue
            self._writer.submit(
                self._take_snapshots(prepared, indices, states, first_unsaved_round, unsaved_metrics), deadline
            )
            unsaved_metrics = []
            first_unsaved_round = dispatched.stop
            deadline = time.monotonic() + self._settings.checkpoint_seconds

    def _compare_rounds(self, chunk: Chunk, indices: list[int], round_numbers: range, metrics: RoundMetrics) -> None:
        for index in indices:
            if self._check.has_round(run := chunk.runs[index], round_numbers.start):
                history = make_history(_select_run(metrics, index), run.point)
                self._check.compare_rounds(run, round_numbers.start, history)

    def _store_updates(
        self, chunk: Chunk, indices: list[int], round_numbers: range, stored_rounds: StoredRound
    ) -> None:
        files = []
        for index in indices:
            run, run_rounds = chunk.runs[index], _select_run(stored_rounds, index)
            for offset, round_number in enumerate(round_numbers):
                # A round that has rows keeps the updates that they were computed from.
                overwrite = not self._check.has_round(run, round_number)
                files.append(
                    RoundUpdates(
                        run.name, jax.tree.map(operator.itemgetter(offset), run_rounds), round_number, overwrite
                    )
                )
        self._writer.submit_updates(files)

    def _report_rounds(self, chunk: Chunk, indices: list[int], round_numbers: range, metrics: RoundMetrics) -> None:
        if not self._on_round:
            return
        histories = {index: make_history(_select_run(metrics, index), chunk.runs[index].point) for index in indices}
        for offset, round_number in enumerate(round_numbers):
            if round_number > chunk.written_round_count:
                for index, history in histories.items():
                    self._on_round(chunk.runs[index], round_number, history.slice_rounds(offset, offset + 1))

    def _choose_dispatch_length(self) -> int:
        target_seconds = min(_SECONDS_PER_DISPATCH, self._settings.checkpoint_seconds)
        return max(1, min(int(target_seconds / self._seconds_per_round), self._program.round_capacity))

    def _take_snapshots(
        self,
        prepared: _PreparedChunk,
        indices: list[int],
        states: State,
        first_round: int,
        dispatch_metrics: list[RoundMetrics],
    ) -> list[Snapshot]:
        """Copy to the host what is to be stored, since the next dispatch overwrites `states`."""
        chunk = prepared.chunk
        metrics = jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *dispatch_metrics)
        is_finished = first_round + metrics.loss.shape[1] > chunk.last_round
        keep_checkpoints = False if self._is_partial else self._settings.keep_checkpoints
        is_slow = self._seconds_per_round * chunk.last_round / len(indices) > _SLOW_RUN_SECONDS
        keeps_state = not is_finished or (is_slow if keep_checkpoints is None else keep_checkpoints)
        keeps_model = is_finished and keep_checkpoints is not False
        variables = {"params": states.model.params, **states.model.statistics}
        device_arrays = (
            states if keeps_state else None,
            variables if keeps_model else None,
            get_detector_fields(states) if is_finished and self._is_partial else None,
        )
        host_states, host_variables, detector_fields = jax.tree.map(np.array, jax.copy_to_host_async(device_arrays))
        snapshots = []
        for index in indices:
            history = make_history(_select_run(metrics, index), chunk.runs[index].point)
            snapshot = Snapshot(
                results=self._make_results(prepared, index, first_round, history),
                keeps_checkpoint=keeps_state,
                state=_select_run(host_states, index),
                variables=_select_run(host_variables, index) | self._frozen_reference if keeps_model else None,
                is_partial=self._is_partial,
                detector_fields=_select_run(detector_fields, index),
            )
            snapshots.append(snapshot)
        return snapshots

    def _make_results(self, prepared: _PreparedChunk, index: int, first_round: int, history: RunHistory) -> RunResults:
        run = prepared.chunk.runs[index]
        return RunResults(
            point=run.point.record,
            seed=run.seed,
            split=self._split_counter.make_split(prepared.partitions[index], history),
            first_round=first_round,
            history=history,
            execution_id=self._execution_id,
        )


def _select_run(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)
