"""Decides which runs share a compiled program, and in which chunks they advance."""

import dataclasses
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from frida_jax.backends.memory import count_bytes, format_bytes, get_memory_budget, reserve_memory
from frida_jax.core.errors import InputError
from frida_jax.core.mapping import BlockSizes
from frida_jax.store.checkpoints import RunFiles
from frida_jax.store.manifest import compute_json_digest
from frida_jax.store.tables import Tables
from frida_jax.sweep.experiment import Point, Run, calibrate_points
from frida_jax.sweep.layout import (
    choose_widest_layout,
    count_run_devices,
    make_fastest_program,
    shrink_to_budget,
    supports_cpu_collectives,
)
from frida_jax.sweep.program import DeviceLayout, Program

ExecutionRecord = dict[str, Any]  # A value of `Manifest.executions`.

# The `execution` settings that do not affect the choice of a layout.
_STORAGE_SETTINGS = ("checkpoint_seconds", "keep_checkpoints", "keep_updates", "trust_user_code")
_MAX_ATTEMPT_COUNT = 3
# Bounds the host memory of concurrent compilations.
_MAX_COMPILATION_COUNT = 4


class Chunk(NamedTuple):
    """Runs that advance together, as one batch.

    Attributes:
        runs: At most `DeviceLayout.chunk_size` runs.
        checkpoint_rounds: The round of each run's checkpoint, or 0 for a run that starts from its initial state.
        written_round_count: The number of rounds whose rows the tables already have, for each of the runs.
        last_round: The round after which the runs are finished.
        evaluation_interval: The number of rounds between tests of the global model.
    """

    runs: Sequence[Run]
    checkpoint_rounds: Sequence[int]
    written_round_count: int
    last_round: int
    evaluation_interval: int

    def get_test_mask(self, round_numbers: range) -> list[bool]:
        """Return whether each round ends with a test of the global model. The last round always does.

        Args:
            round_numbers: The rounds of one dispatch.
        """
        interval = self.evaluation_interval
        return [round_number % interval == 0 or round_number == self.last_round for round_number in round_numbers]


@dataclasses.dataclass(frozen=True)
class Group:
    """The unfinished runs that share one program.

    Attributes:
        program: The compiled program.
        chunks: The runs, in the batches in which they advance.
        budget_bytes: The bytes that were available for `Program.memory_bytes`.
        execution: The manifest's record of how the runs are computed.
    """

    program: Program
    chunks: list[Chunk]
    budget_bytes: int
    execution: ExecutionRecord

    @property
    def execution_id(self) -> str:
        """The key of `execution` in `Manifest.executions`."""
        return compute_json_digest(self.execution)

    @property
    def runs(self) -> list[Run]:
        """The runs of all chunks."""
        return [run for chunk in self.chunks for run in chunk.runs]

    @property
    def remaining_round_count(self) -> int:
        """The number of rounds to compute, summed over the runs."""
        return sum(chunk.last_round - start for chunk in self.chunks for start in chunk.checkpoint_rounds)

    @property
    def model_bytes(self) -> int:
        """The size of all runs' global models."""
        return len(self.runs) * count_bytes(self.program.state_shapes.model)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of all runs' states."""
        return len(self.runs) * count_bytes(self.program.state_shapes)


def plan_groups(runs: Sequence[Run], tables: Tables, on_compile: Callable[[int, int], None]) -> list[Group]:
    """Group the unfinished runs and compile each group's program, so that errors are raised before the runs start.

    Args:
        runs: The runs to complete. Finished ones are skipped.
        tables: The stored results.
        on_compile: Called before each compilation, with the group's number from 1 and the number of groups.
    """
    pending = [group for members in group_by_program(runs) for group in _group_by_execution(members, tables)]
    calibrated_points = calibrate_points({run.point for members, _ in pending for run in members})
    pending = [
        ([Run(calibrated_points[point], seed) for point, seed in members], record) for members, record in pending
    ]
    programs = _compile_first_programs(pending, on_compile)
    groups = []
    for (members, record), first_program in zip(pending, programs, strict=True):
        program, budget_bytes = _fit_and_reserve(first_program, len(members), record, tables)
        chunks = _make_chunks(members, program.layout.chunk_size, tables)
        groups.append(Group(program, chunks, budget_bytes, record | _describe_program(program)))
    return groups


def lower_round(runs: Sequence[Run], device: jax.Device) -> jax.stages.Lowered:
    """Return one round of all runs, lowered for one device. Nothing is timed or fitted to its memory.

    Args:
        runs: Runs that share one program.
        device: The target device. It may be compile-only.

    Raises:
        InputError: If the runs need several programs.
    """
    if (program_count := len(group_by_program(runs))) > 1:
        raise InputError(f"lower takes a sweep whose points share one program, got {program_count} programs")
    point = _choose_representative(runs)
    point = calibrate_points([point])[point]
    return Program(point, choose_widest_layout(point, len(runs)), [device]).lower_round()


def group_by_program(runs: Sequence[Run]) -> list[list[Run]]:
    """Return the runs in groups that can share a compiled program.

    Args:
        runs: Any runs.
    """
    signatures = {point: (point.signature, point.execution, point.is_partial) for point in {run.point for run in runs}}
    groups = defaultdict(list)
    for run in runs:
        groups[signatures[run.point]].append(run)
    return list(groups.values())


def _group_by_execution(runs: list[Run], tables: Tables) -> list[tuple[list[Run], ExecutionRecord]]:
    """Return the unfinished `runs` by the record that they must follow. A new record has no layout yet.

    Rounding errors depend on a GPU's batch width, and on whether a CPU shards the clients. A run therefore continues,
    or is trained again, with the layout that it started with. The same command uses it for its remaining runs.
    """
    point = runs[0].point
    settings = {
        key: value for key, value in dataclasses.asdict(point.execution).items() if key not in _STORAGE_SETTINGS
    }
    context = {"device": jax.local_devices()[0].device_kind, "settings": compute_json_digest(settings)}
    new_record = context | {"runs": compute_json_digest([run.name for run in runs])}
    max_client_device_count = jax.local_device_count() if supports_cpu_collectives(point) else 1
    records: dict[str | None, ExecutionRecord] = {
        key: record
        for key, record in tables.manifest.executions.items()
        if context.items() <= record.items() and record["blocks"]["client_device_count"] <= max_client_device_count
    }
    default_id = next((key for key, record in records.items() if record["runs"] == new_record["runs"]), None)
    groups = defaultdict(list)
    for run in runs:
        if not _is_finished(run, tables):
            execution_id = tables.get_execution_id(run.point.record, run.seed)
            groups[execution_id if execution_id in records else default_id].append(run)
    return [(members, records.get(execution_id, new_record)) for execution_id, members in groups.items()]


def _is_finished(run: Run, tables: Tables) -> bool:
    record = run.point.record
    if tables.count_written_rounds(record, run.seed) != record.rounds:
        return False
    files, execution = RunFiles(tables.directory, run.name), run.point.execution
    if execution.keep_updates and files.count_update_rounds() < record.rounds:
        return False
    return execution.keep_checkpoints is False or not files.has_damaged_model(record.rounds)


def _choose_representative(runs: Sequence[Run]) -> Point:
    """Return a point whose program is valid for all `runs`."""
    points = dict.fromkeys(run.point for run in runs)
    representative = max(points, key=lambda point: point.federation.training_client_count)
    return dataclasses.replace(representative, has_equal_sizes=all(point.has_equal_sizes for point in points))


def _compile_first_programs(
    groups: Sequence[tuple[list[Run], ExecutionRecord]], on_compile: Callable[[int, int], None]
) -> list[Program]:
    """Return each group's preferred program. Tracing and half of a compilation use one core, so several overlap."""
    programs: list[Program] = []
    executor = ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_COMPILATION_COUNT))
    try:
        for group_number, (runs, record) in enumerate(groups, 1):
            on_compile(group_number, len(groups))
            point = _choose_representative(runs)
            program = _make_program(point, len(runs), record, get_memory_budget(point.execution.memory_limit))
            if not any(map(program.shares_executables, programs)):
                program.start_compilation(executor)
            programs.append(program)
        executor.shutdown()
    finally:  # After an error or an interrupt, no further compilation starts.
        executor.shutdown(wait=False, cancel_futures=True)
    return programs


def _fit_and_reserve(program: Program, run_count: int, record: ExecutionRecord, tables: Tables) -> tuple[Program, int]:
    """Return a program and its memory budget. If the memory is in use or fragmented, plan a smaller program."""
    point = program.point
    is_layout_fixed = "blocks" in record and point.plan.backend_name == "gpu"
    budget_bytes = get_memory_budget(point.execution.memory_limit)
    for _ in range(_MAX_ATTEMPT_COUNT):
        if not is_layout_fixed:
            program = shrink_to_budget(program, run_count, budget_bytes)
        if program.memory_bytes > budget_bytes:
            raise InputError(
                f"the runs in {tables.directory.path} started with {program.layout.runs_per_device} runs per device, "
                f"which needs {format_bytes(program.memory_bytes)}, but {format_bytes(budget_bytes)} are available. "
                "Free the device's memory, or set execution.chunk_size to continue with different rounding errors."
            )
        if reserve_memory(program.memory_bytes, jax.local_devices()[: program.layout.device_count]):
            return program, budget_bytes
        budget_bytes = min(get_memory_budget(point.execution.memory_limit), program.memory_bytes // 2)
    raise InputError(
        f"cannot allocate {format_bytes(program.memory_bytes)} on the device; set a lower execution.memory_limit"
    )


def _make_program(point: Point, run_count: int, record: ExecutionRecord, budget_bytes: int) -> Program:
    """Return a program with the record's layout, or if it has none, with the fastest."""
    if "blocks" in record:
        return _restore_program(point, run_count, record)
    return make_fastest_program(point, run_count, budget_bytes)


def _describe_program(program: Program) -> ExecutionRecord:
    plan = program.point.plan
    return {
        "backend": plan.backend_name,
        "convolution": plan.convolution if plan.backend_name == "gpu" else None,
        "layers": "fast" if program.point.network.is_fast else "plain",
        "runs_per_device": program.layout.runs_per_device,
        "vmapped": program.layout.is_vmapped,
        "blocks": dataclasses.asdict(program.layout.blocks),
    }


def _restore_program(point: Point, run_count: int, record: ExecutionRecord) -> Program:
    # The record may be of other points, in which fewer clients train or no step is masked.
    blocks = BlockSizes(**record["blocks"])
    if blocks.training_client_count:
        training_client_count = max(blocks.training_client_count, point.federation.training_client_count)
        blocks = dataclasses.replace(blocks, training_client_count=training_client_count)
    usable_device_count = min(point.execution.devices or jax.local_device_count(), jax.local_device_count())
    batch_count = math.ceil(run_count / record["runs_per_device"])
    layout = DeviceLayout(
        devices=min(count_run_devices(point, batch_count), usable_device_count // blocks.client_device_count),
        runs_per_device=record["runs_per_device"],
        is_vmapped=record["vmapped"],
        blocks=dataclasses.replace(blocks, equal_sizes=blocks.equal_sizes and point.has_equal_sizes),
    )
    return Program(point.with_convolution(record["convolution"]) if record["convolution"] else point, layout)


def _make_chunks(runs: list[Run], chunk_size: int, tables: Tables) -> list[Chunk]:
    """Batch runs of equal progress. A save covers whole chunks, so a resumed sweep forms the same chunks again."""
    runs_by_progress = defaultdict(list)
    for run in runs:
        record = run.point.record
        written_round_count = tables.count_written_rounds(record, run.seed)
        runs_by_progress[written_round_count, record.rounds, record.settings["evaluation_interval"]].append(run)
    chunks = []
    for (written_round_count, last_round, evaluation_interval), members in runs_by_progress.items():
        for batch in itertools.batched(members, chunk_size, strict=False):
            checkpoint_rounds = [_find_checkpoint_round(run, written_round_count, tables) for run in batch]
            chunks.append(Chunk(batch, checkpoint_rounds, written_round_count, last_round, evaluation_interval))
    return chunks


def _find_checkpoint_round(run: Run, written_round_count: int, tables: Tables) -> int:
    """Return the round of the run's checkpoint, or 0 if resuming from it would leave a gap in the directory."""
    point = run.point
    files = RunFiles(tables.directory, run.name, point.is_partial)
    checkpoint_rounds = files.read_checkpoint_rounds(point.record.detector_revisions)
    last_round = point.record.rounds
    if point.execution.keep_updates and files.count_update_rounds() < checkpoint_rounds.stop - 1:
        return 0
    if point.is_partial and checkpoint_rounds.stop > last_round:
        return 0  # Rows of `rounds` have been lost since the checkpoint.
    if checkpoint_rounds.stop > last_round and (
        written_round_count == last_round or files.has_damaged_model(last_round)
    ):
        return 0  # The model is damaged, and only a run's last round writes it.
    return checkpoint_rounds.stop - 1 if checkpoint_rounds.start <= written_round_count + 1 else 0
