"""Compiles the parts of an experiment as workloads that can be timed repeatedly."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from frida_jax.attacks.schedule import AttackSchedule
from frida_jax.backends.memory import get_memory_budget, get_program_bytes
from frida_jax.core import trees
from frida_jax.core.keys import derive_key, make_key
from frida_jax.core.mapping import BlockSizes, map_blocks
from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.detection.pipeline import DetectorPipeline
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.label_counts import declare_label_counts
from frida_jax.simulation.state import State, init_state, make_canaries, make_server_view
from frida_jax.sweep.experiment import Point, Run
from frida_jax.sweep.layout import compile_within_budget

# Further clients reuse these updates, since a round never holds all updates either.
_MAX_DISTINCT_UPDATES = 8


class Workload(NamedTuple):
    """A compiled computation with its inputs on the devices.

    Attributes:
        call: Does the work of `runs` runs, waits for it, and returns its result.
        run_count: The number of runs that one call advances.
        memory_bytes: The memory that the program needs.
        device_count: The number of devices in a round's layout.
        blocks: The block sizes in a round's layout.
    """

    call: Callable[[], PyTree]
    run_count: int
    memory_bytes: int
    device_count: int = 1
    blocks: BlockSizes = BlockSizes()


def make_round_workload(point: Point, seed_count: int) -> Workload:
    """Return a workload that advances the first chunk of a point's runs by one round, and returns their states.

    Args:
        point: The sweep point.
        seed_count: The number of runs to plan for. The chunk has fewer if they do not fit in memory.
    """
    program = compile_within_budget(point, seed_count, get_memory_budget(point.execution.memory_limit))
    layout = program.layout
    data = program.place_data()
    chunk = [Run(point, seed) for seed in range(layout.chunk_size)]
    inputs = program.place_by_run(program.stack_inputs(chunk, [point.make_partition(run.seed) for run in chunk]))
    states = program.initialize(data, inputs)

    def advance_round() -> PyTree:
        nonlocal states
        states, _ = program.advance(data, inputs, states, [True])
        return states

    return Workload(
        call=advance_round,
        run_count=layout.chunk_size,
        memory_bytes=program.memory_bytes,
        device_count=layout.devices,
        blocks=layout.blocks,
    )


def remove_test_set(point: Point) -> Point:
    """Return `point` with a test set of one sample, so that evaluation takes no measurable time.

    Args:
        point: The sweep point.
    """
    return dataclasses.replace(point, dataset=point.dataset.subsample_test_set(1))


def isolate_training(point: Point) -> Point:
    """Return `point` as plain FedAvg: all clients train in every round, with no canaries, detectors or test set.

    Args:
        point: The sweep point.
    """
    federation = point.federation.remove_components().replace(
        free_riders=np.zeros_like(point.federation.free_riders),
        canary=point.federation.canary.replace(size=0),
        schedule=AttackSchedule(),
        sampler=point.federation.sampler.replace(participation=1.0),
    )
    return remove_test_set(dataclasses.replace(point, federation=federation))


def make_detection_workload(point: Point, labels: Collection[str], device_count: int, blocks: BlockSizes) -> Workload:
    """Return a workload that scores one round of random updates on each device.

    Args:
        point: The sweep point, with its detectors calibrated.
        labels: The labels of the detectors to run.
        device_count: The number of local devices to use.
        blocks: How many clients and gradients are in memory at once.
    """
    detectors = {label: point.federation.detectors[label] for label in labels}
    federation = point.federation.replace(detectors=detectors, blocks=blocks)
    data = point.dataset.train
    partition = point.make_partition(0)
    state = init_state(federation, data, partition, 0)
    update_count = min(federation.cohort_size, _MAX_DISTINCT_UPDATES)
    updates = _make_random_updates(state.last_update, jnp.arange(update_count))

    devices = jax.local_devices()[:device_count]
    device_arguments = [jax.device_put((federation, data, partition, state, updates), device) for device in devices]
    programs = [_score_updates.lower(*arguments).compile() for arguments in device_arguments]

    def score_round() -> PyTree:
        results = [program(*arguments) for program, arguments in zip(programs, device_arguments, strict=True)]
        return jax.block_until_ready(results)

    return Workload(call=score_round, run_count=len(devices), memory_bytes=get_program_bytes(programs[0], devices))


def make_matmul_workload(width: int) -> Workload:
    """Return a workload that squares a float32 matrix on every local device, in 2 `width`³ operations per device.

    Args:
        width: The number of rows and of columns.
    """
    matrices = [jax.device_put(np.ones((width, width), np.float32), device) for device in jax.local_devices()]

    def multiply_matrices() -> PyTree:
        return jax.block_until_ready([matrix @ matrix for matrix in matrices])

    return Workload(call=multiply_matrices, run_count=len(matrices), memory_bytes=0)


@jax.jit
def _make_random_updates(template: PyTree, indices: Array) -> PyTree:
    def make_update(index: Array) -> PyTree:
        return trees.scale(1e-3, trees.random_like(derive_key(make_key(0), index), template))

    return jax.lax.map(make_update, indices)


@jax.jit
def _score_updates(
    federation: Federation, data: Samples, partition: Partition, state: State, updates: PyTree
) -> PyTree:
    view = make_server_view(federation, data, partition, state)
    client_ids = jnp.arange(federation.cohort_size)
    view = declare_label_counts(view, data, partition, client_ids, jnp.zeros(len(client_ids), bool), make_key(0))
    states = state.gather_cohort(federation, view, client_ids).detectors
    pipeline = DetectorPipeline(federation.detectors, states, view, make_key(0))

    def measure_client(client: Array, size: Array) -> PyTree:
        update = jax.tree.map(lambda leaf: leaf[client % _MAX_DISTINCT_UPDATES], updates)
        return pipeline.measure(update, size, make_canaries(federation, data, partition, state, client))

    sizes = partition.sizes[: len(client_ids)]
    features = map_blocks(measure_client, client_ids, sizes, block_size=view.get_client_block_size(len(client_ids)))
    return pipeline.evaluate(features, jnp.greater(sizes, 0))
