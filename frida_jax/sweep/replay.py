"""Computes detectors from the updates that runs have stored, one run and one round at a time."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.metrics import RoundMetrics
from frida_jax.simulation.replay import init_replay_state, replay_round
from frida_jax.simulation.state import State
from frida_jax.simulation.stored_round import StoredRound
from frida_jax.store.checkpoints import RunFiles
from frida_jax.store.run_results import RunResults
from frida_jax.store.tables import Tables
from frida_jax.store.writer import ResultWriter, Snapshot
from frida_jax.sweep.execute import RoundHandler
from frida_jax.sweep.experiment import Point, Run, calibrate_points
from frida_jax.sweep.histories import SplitCounter, get_detector_fields, make_history
from frida_jax.sweep.layout import choose_widest_layout
from frida_jax.sweep.plan import group_by_program
from frida_jax.sweep.program import get_state_shapes


class ReplayGroup:
    """Runs that share one compiled `replay_round`. The constructor compiles it.

    Args:
        runs: Runs whose points have the same `signature` and `execution`, and calibrated detectors.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        point = runs[0].point
        self._blocks = choose_widest_layout(point, 1).blocks
        self._round_shapes = StoredRound.get_shapes(get_state_shapes(point), point.federation.cohort_size)
        # New function objects, since a cached trace would hide a change in a user's global variable.
        compile_function = functools.partial(jax.jit, compiler_options=point.plan.compiler_options)
        inputs = self._get_federation(point), point.dataset.train, point.make_partition(0)
        initialize = compile_function(functools.partial(init_replay_state)).lower(*inputs, np.int32(0))
        advance = compile_function(functools.partial(replay_round), donate_argnums=3)
        self._advance = advance.lower(*inputs, initialize.out_info, self._round_shapes).compile()
        self._initialize = initialize.compile()

    @property
    def remaining_round_count(self) -> int:
        """The number of rounds to compute, summed over the runs."""
        return sum(run.point.record.rounds for run in self.runs)

    def replay_rounds(
        self, run: Run, data: Samples, partition: Partition, files: RunFiles
    ) -> Iterator[tuple[State, RoundMetrics]]:
        """Yield each round's state and metrics on the device. Stop early at a damaged file, which is deleted.

        Args:
            run: One of `runs`.
            data: Its training set, on the device.
            partition: Its partition.
            files: Its files.
        """
        inputs = jax.device_put((self._get_federation(run.point), data, partition))
        state = self._initialize(*inputs, np.int32(run.seed))
        round_count = run.point.record.rounds
        stored = files.load_updates(self._round_shapes, 1)
        for round_number in range(1, round_count + 1):
            if stored is None:
                return
            state, metrics = self._advance(*inputs, state, stored)
            if round_number < round_count:  # The next file is read while the device computes.
                stored = files.load_updates(self._round_shapes, round_number + 1)
            yield state, metrics

    def _get_federation(self, point: Point) -> Federation:
        return point.federation.remove_components().replace(detectors=point.federation.detectors, blocks=self._blocks)


def plan_replays(runs: Sequence[Run], on_compile: Callable[[int, int], None]) -> list[ReplayGroup]:
    """Calibrate the detectors, group the runs, and compile each group's program.

    Args:
        runs: What `choose_passes` returned as `replayed_runs`.
        on_compile: Called before each compilation, with the group's number from 1 and the number of groups.
    """
    points = calibrate_points({run.point for run in runs})
    members = group_by_program([Run(points[point], seed) for point, seed in runs])
    groups = []
    for group_number, group_runs in enumerate(members, 1):
        on_compile(group_number, len(members))
        groups.append(ReplayGroup(group_runs))
    return groups


def execute_replays(
    groups: Sequence[ReplayGroup],
    tables: Tables,
    on_progress: Callable[[int], None],
    on_round: RoundHandler | None = None,
) -> bool:
    """Add the rows of each run's detectors to the tables.

    Args:
        groups: What `plan_replays` returned.
        tables: The tables to append to.
        on_progress: Called with 1 after each round.
        on_round: Called for each round that gives new rows. If it raises, the finished rounds are stored first.

    Returns:
        Whether all rows were added. A run with a damaged file of updates must be trained again.
    """
    is_complete = True
    with ResultWriter(tables) as writer:
        for group in groups:
            replayer = _GroupReplayer(group, tables, writer, on_progress, on_round)
            for run in group.runs:
                is_complete &= replayer.replay_run(run)
            del replayer  # Frees the group's data before the next group's is transferred.
    return is_complete


class _GroupReplayer:
    """Replays one group's runs, with the group's data on the device."""

    def __init__(
        self,
        group: ReplayGroup,
        tables: Tables,
        writer: ResultWriter,
        on_progress: Callable[[int], None],
        on_round: RoundHandler | None,
    ) -> None:
        self._group = group
        self._tables = tables
        self._writer = writer
        self._on_progress = on_progress
        self._on_round = on_round
        dataset = group.runs[0].point.dataset
        self._data = jax.device_put(dataset.train)
        self._split_counter = SplitCounter(dataset)

    def replay_run(self, run: Run) -> bool:
        """Store a run's rows, and return whether it reached its last round."""
        point, partition = run.point, run.point.make_partition(run.seed)
        written_count = self._tables.count_written_rounds(point.record, run.seed)
        rounds = self._group.replay_rounds(run, self._data, partition, RunFiles(self._tables.directory, run.name))
        deadline = time.monotonic() + point.execution.checkpoint_seconds
        unsaved_metrics: list[RoundMetrics] = []
        round_number = 0
        final_state = None

        def save_rounds() -> None:
            if unsaved_metrics:
                history = make_history(jax.tree.map(lambda *leaves: np.concatenate(leaves), *unsaved_metrics), point)
                split = self._split_counter.make_split(partition, history)
                results = RunResults(point.record, run.seed, split, round_number - history.round_count + 1, history)
                unsaved_metrics.clear()
                snapshot = Snapshot(results, keeps_checkpoint=False, is_partial=True, detector_fields=final_state)
                self._writer.submit([snapshot], deadline)

        try:
            for state, device_metrics in rounds:
                metrics = jax.tree.map(lambda leaf: np.asarray(leaf)[None], device_metrics)
                unsaved_metrics.append(metrics)
                round_number += 1
                if round_number == point.record.rounds:
                    final_state = jax.device_get(get_detector_fields(state))
                self._on_progress(1)
                if self._on_round and round_number > written_count:
                    self._on_round(run, round_number, make_history(metrics, point))
                if time.monotonic() >= deadline:
                    save_rounds()
                    deadline = time.monotonic() + point.execution.checkpoint_seconds
                self._writer.poll()
        finally:
            save_rounds()
        return round_number == point.record.rounds
