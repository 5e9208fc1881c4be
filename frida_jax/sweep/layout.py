"""Decides how many runs, clients and per-sample gradients a program holds in memory at once."""

import dataclasses
import math
import os

import jax

from frida_jax.backends.memory import count_bytes, format_bytes
from frida_jax.core.errors import InputError
from frida_jax.core.mapping import BlockSizes
from frida_jax.core.runtime import COLLECTIVE_TIMEOUT_FLAGS
from frida_jax.sweep.autotune import choose_convolution
from frida_jax.sweep.experiment import Point
from frida_jax.sweep.program import DeviceLayout, Program, get_state_shapes

# More runs on one accelerator delay the first results, and are unlikely to raise its utilization.
_MAX_RUNS_PER_DEVICE = 256
# A client in training holds its weights, gradient and momentum.
_MODEL_COPIES_PER_CLIENT = 3
_GRADIENT_BLOCK_SIZES = (32, 8, 1)


def compile_within_budget(point: Point, run_count: int, budget_bytes: int) -> Program:
    """Compile the fastest layout, and then smaller ones until XLA's memory analysis shows that one fits.

    Args:
        point: A point whose program is valid for all the runs.
        run_count: The number of runs that share the program.
        budget_bytes: The maximum for `Program.memory_bytes`.

    Raises:
        InputError: If no layout fits.
    """
    return shrink_to_budget(make_fastest_program(point, run_count, budget_bytes), run_count, budget_bytes)


def make_fastest_program(point: Point, run_count: int, budget_bytes: int) -> Program:
    """Return the program with the fastest layout that may fit, without compiling it.

    Args:
        point: A point whose program is valid for all the runs.
        run_count: The number of runs that share the program.
        budget_bytes: The available memory.

    Raises:
        InputError: If the data and one run's state exceed `budget_bytes`.
    """
    state = get_state_shapes(point)
    data_bytes = _count_data_bytes(point)
    min_run_bytes = count_bytes(state) + _MODEL_COPIES_PER_CLIENT * count_bytes(state.model)
    if data_bytes + min_run_bytes > budget_bytes:
        raise _make_memory_error(point, data_bytes + min_run_bytes, data_bytes, budget_bytes)

    first_layout = _choose_first_layout(point, run_count, capacity=(budget_bytes - data_bytes) // min_run_bytes)
    model_count = first_layout.blocks.training_client_count or first_layout.blocks.clients or 1
    if first_layout.is_vmapped:
        model_count *= first_layout.runs_per_device
    return Program(choose_convolution(point, model_count), first_layout)


def shrink_to_budget(program: Program, run_count: int, budget_bytes: int) -> Program:
    """Return `program` if it fits, or else the first one with a smaller layout that does.

    Args:
        program: The first candidate.
        run_count: The number of runs that share the program.
        budget_bytes: The maximum for `Program.memory_bytes`.

    Raises:
        InputError: If no layout fits.
    """
    point, data_bytes = program.point, _count_data_bytes(program.point)
    required_bytes = math.inf
    while program.memory_bytes > budget_bytes or program.may_hang:
        if program.layout.blocks.gradients in _GRADIENT_BLOCK_SIZES[1:] and program.memory_bytes >= required_bytes:
            # Per-sample gradients do not dominate the memory.
            raise _make_memory_error(point, required_bytes, data_bytes, budget_bytes)
        required_bytes = min(required_bytes, program.memory_bytes)
        fitting_fraction = (budget_bytes - data_bytes) / max(program.memory_bytes - data_bytes, 1)
        layout = _shrink_layout(program.layout, point, run_count, fitting_fraction)
        if layout is None:
            raise _make_memory_error(point, required_bytes, data_bytes, budget_bytes)
        program = Program(point, layout)
    return program


def choose_widest_layout(point: Point, run_count: int) -> DeviceLayout:
    """Return the layout that puts all runs on one device with unlimited memory.

    Args:
        point: A point whose program is valid for all the runs.
        run_count: The number of runs.
    """
    return DeviceLayout(
        devices=1,
        runs_per_device=run_count,
        is_vmapped=_is_vmapped(point),
        blocks=_choose_blocks(point, point.federation.cohort_size),
    )


def count_run_devices(point: Point, run_count: int) -> int:
    """Return the number of local devices over which to shard runs.

    Args:
        point: The point whose `execution` settings limit that number.
        run_count: The number of runs.
    """
    execution = point.execution
    return min(execution.devices or run_count, execution.chunk_size or run_count, run_count, jax.local_device_count())


def _count_data_bytes(point: Point) -> int:
    return count_bytes((point.dataset.train, point.dataset.test, point.network.weights))


def _make_memory_error(point: Point, required_bytes: float, data_bytes: int, budget_bytes: int) -> InputError:
    subject = f"one run of {point.record.title}" if point.record.swept else "one run"
    return InputError(
        f"{subject} needs at least {format_bytes(required_bytes)} "
        f"({format_bytes(data_bytes)} of it for the data), but {format_bytes(budget_bytes)} are available. "
        "Raise execution.memory_limit or ulimit -v if one is set, or use a smaller model, batch or data set."
    )


def _is_vmapped(point: Point) -> bool:
    mapping = point.execution.run_mapping
    return mapping == "vmap" or (mapping == "auto" and point.plan.backend_name == "gpu")


def _choose_blocks(point: Point, max_block_size: int) -> BlockSizes:
    client_count = point.federation.cohort_size
    training_client_count = point.federation.training_client_count
    preferred_size = point.execution.clients_at_once or point.plan.backend.get_block_size(client_count)
    block_size = min(preferred_size, client_count, max_block_size)
    skips_free_riders = block_size == client_count and training_client_count < client_count
    return BlockSizes(
        clients=block_size,
        gradients=point.execution.gradients_at_once,
        training_client_count=training_client_count if skips_free_riders else None,
        equal_sizes=point.has_equal_sizes and point.plan.backend_name == "gpu",
    )


def supports_cpu_collectives(point: Point) -> bool:
    """Return whether CPU devices may wait for each other. By default, XLA aborts after a wait of 40 seconds.

    Args:
        point: The point, whose execution plan has the platform.
    """
    is_cpu = point.plan.platform == point.plan.backend_name == "cpu"
    return is_cpu and COLLECTIVE_TIMEOUT_FLAGS in os.environ.get("XLA_FLAGS", "")


def _choose_first_layout(point: Point, run_count: int, capacity: int) -> DeviceLayout:
    """Return the fastest layout that may fit.

    `capacity` is how many runs would fit on a device if each trained one client at a time and had no activations.
    """
    execution = point.execution
    is_vmapped = _is_vmapped(point)
    run_device_count = count_run_devices(point, run_count)
    blocks = _choose_blocks(point, capacity)
    block_size = blocks.clients or 1
    block_capacity = capacity // block_size

    if execution.chunk_size:
        max_runs_per_device = execution.chunk_size // run_device_count
    else:
        max_runs_per_device = _MAX_RUNS_PER_DEVICE if is_vmapped else 1
    max_runs_per_device = min(max_runs_per_device, max(1, block_capacity))

    # Shard the clients over the cores that have no run. XLA already parallelizes a large model's products over them.
    local_device_count = jax.local_device_count()
    usable_device_count = min(execution.devices or local_device_count, local_device_count, block_capacity)
    devices_per_run = usable_device_count // run_device_count
    if devices_per_run > 1 and supports_cpu_collectives(point) and point.network.is_small:
        block_count = math.ceil(point.federation.cohort_size / block_size)
        blocks = dataclasses.replace(blocks, client_device_count=_balance_batch_size(block_count, devices_per_run))

    return DeviceLayout(
        devices=run_device_count,
        runs_per_device=_balance_batch_size(run_count, max_runs_per_device, run_device_count),
        is_vmapped=is_vmapped,
        blocks=blocks,
    )


def _shrink_layout(layout: DeviceLayout, point: Point, run_count: int, fitting_fraction: float) -> DeviceLayout | None:
    """Return the next layout to try if only `fitting_fraction` of `layout` fits, or None if there is no smaller one.

    The reductions that cost the least speed come first.
    """

    def reduce_count(count: int) -> int:
        return max(1, min(count - 1, int(count * fitting_fraction)))

    blocks = layout.blocks
    if blocks.client_device_count > 1:
        return dataclasses.replace(layout, blocks=dataclasses.replace(blocks, client_device_count=1))
    if layout.runs_per_device > 1:
        runs_per_device = _balance_batch_size(run_count, reduce_count(layout.runs_per_device), layout.devices)
        return dataclasses.replace(layout, runs_per_device=runs_per_device)
    if layout.devices > 1 and point.plan.platform == "cpu":
        return dataclasses.replace(layout, devices=reduce_count(layout.devices))
    if blocks.clients and blocks.clients > 1:
        block_size = _balance_batch_size(point.federation.cohort_size, reduce_count(blocks.clients))
        blocks = dataclasses.replace(blocks, clients=block_size, training_client_count=None)
        return dataclasses.replace(layout, blocks=blocks)
    for block_size in _GRADIENT_BLOCK_SIZES:
        if block_size < (blocks.gradients or math.inf):
            return dataclasses.replace(layout, blocks=dataclasses.replace(blocks, gradients=block_size))
    return None


def _balance_batch_size(item_count: int, max_size: int, device_count: int = 1) -> int:
    """Return the smallest batch size per device that takes no more passes than `max_size`, which minimizes padding."""
    pass_count = math.ceil(item_count / (device_count * max_size))
    return math.ceil(item_count / (device_count * pass_count))
