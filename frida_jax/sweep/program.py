"""The compiled programs that initialize a chunk of runs, and advance it by several rounds in one dispatch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from frida_jax.backends.memory import count_bytes, get_program_bytes
from frida_jax.core.mapping import CLIENT_AXIS, BlockSizes, map_blocks
from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.models.fine_tuning import Weights
from frida_jax.models.network import Network
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.metrics import RoundMetrics, run_and_evaluate_round
from frida_jax.simulation.state import State, init_state
from frida_jax.simulation.stored_round import StoredRound
from frida_jax.sweep.experiment import Point, Run
from frida_jax.sweep.jaxpr_search import has_callback
from frida_jax.sweep.program_cache import cache_export, get_retained_executables, make_program_key

_RUN_AXIS = "runs"
_SHARDED_BY_RUN = PartitionSpec(_RUN_AXIS)
_REPLICATED = PartitionSpec()
# Bounds on the results that a dispatch buffers for each run.
_MAX_ROUND_COUNT = 64
_MAX_DECISION_COUNT = 4_096
_MAX_UPDATE_BYTES = 2**26  # For all runs together, with `execution.keep_updates`.


@dataclasses.dataclass(frozen=True)
class DeviceLayout:
    """How a chunk's runs and clients are mapped to devices.

    Attributes:
        devices: The number of devices along the mesh axis of runs.
        runs_per_device: The number of runs on each of them.
        is_vmapped: Whether a device computes its runs under `vmap`, and not sequentially.
        blocks: How each run's clients and per-sample gradients are batched.
    """

    devices: int
    runs_per_device: int
    is_vmapped: bool
    blocks: BlockSizes

    @property
    def device_count(self) -> int:
        """The number of devices in the mesh, over the axes of runs and of clients."""
        return self.devices * self.blocks.client_device_count

    @property
    def chunk_size(self) -> int:
        """The number of runs that advance together."""
        return self.devices * self.runs_per_device


class Data(NamedTuple):
    """What all runs share, and each device holds once.

    Attributes:
        train: The training set.
        test: The test set.
        weights: The network's frozen parameters and initial values, if it has any.
    """

    train: Samples
    test: Samples
    weights: Weights | None


class ChunkInputs(NamedTuple):
    """What is constant through each run, stacked on a leading axis of runs.

    Attributes:
        federations: Each run's components, without the network's weights.
        partitions: Which samples its clients and its server hold.
        seeds: Its seed.
    """

    federations: Federation
    partitions: Partition
    seeds: Int[Array | np.ndarray, " runs"]


def get_state_shapes(point: Point) -> State:
    """Return one run's state with `jax.ShapeDtypeStruct` leaves, without computing it.

    Args:
        point: The run's sweep point.
    """
    return init_state.eval_shape(point.federation, point.dataset.train, point.make_partition(0), 0)


class Program:
    """The compiled programs for every seed of a point, and of any point with the same `signature`.

    Args:
        point: The point, whose network holds the execution plan.
        layout: How the runs and clients are mapped to `devices`.
        devices: The devices to use, by default the local ones. They may be compile-only.

    Attributes:
        point: The point that the programs are traced for. Its network replaces that of every run.
        state_shapes: The shapes of one run's state.
        round_capacity: The maximum number of rounds in one call of `advance`.
    """

    def __init__(self, point: Point, layout: DeviceLayout, devices: Sequence[jax.Device] | None = None) -> None:
        self.point = point
        self.layout = layout
        self.state_shapes = get_state_shapes(point)
        decisions_per_round = (len(point.federation.detectors) + 1) * point.federation.cohort_size
        self.round_capacity = max(1, min(_MAX_ROUND_COUNT, _MAX_DECISION_COUNT // decisions_per_round))
        self._stored_round_shapes = None
        if point.execution.keep_updates:
            self._stored_round_shapes = StoredRound.get_shapes(self.state_shapes, point.federation.cohort_size)
            round_bytes = layout.chunk_size * count_bytes(self._stored_round_shapes)
            self.round_capacity = max(1, min(self.round_capacity, _MAX_UPDATE_BYTES // round_bytes))

        devices = (devices or jax.local_devices())[: layout.device_count]
        self._mesh = Mesh(np.reshape(devices, (layout.devices, -1)), (_RUN_AXIS, CLIENT_AXIS))
        self._run_block_size = layout.runs_per_device if layout.is_vmapped else 1
        self._has_user_code = bool(point.record.programs)
        self._data = Data(point.dataset.train, point.dataset.test, point.network.weights)
        inputs = self._make_inputs(Run(point, seed=0), point.make_partition(0))
        self._input_shapes = self._get_shapes(self._data, _REPLICATED), self._get_shapes(inputs, _SHARDED_BY_RUN)
        self._compilations: dict[str, Future[jax.stages.Compiled]] = {}
        # Only this package's code is known to depend on nothing but its source and its arguments.
        variant = layout, self.round_capacity
        self._cache_key = None if self._has_user_code else make_program_key(self._input_shapes, variant)
        self._executables = get_retained_executables(self._cache_key, self._mesh) if self._cache_key else {}

    def start_compilation(self, executor: Executor) -> None:
        """Trace the programs on this thread, and compile them in the background. Only the first call has an effect.

        Args:
            executor: Runs XLA's compiler.
        """
        if not self._compilations and not self._executables:
            initialize = self._shard_and_cache(_initialize_states, self._input_shapes, self.state_shapes)
            self._compilations = {
                "initialize": executor.submit(self._jit_function(initialize).lower(*self._input_shapes).compile),
                "advance": executor.submit(self._traced_advance.lower().compile),
            }

    def shares_executables(self, other: Program) -> bool:
        """Return whether compiling `other` compiles this program too, as for two data sets of one shape.

        Args:
            other: Any program.
        """
        return self._executables is other._executables

    def lower_round(self) -> jax.stages.Lowered:
        """Return one round with its test: the body of the loop that `advance` runs."""
        arguments = *self._input_shapes, self._get_shapes(self.state_shapes, _SHARDED_BY_RUN)
        advance = functools.partial(_advance_round, self._run_block_size, is_tested=True)
        return self._jit_function(self._shard_function(advance, arguments), donate_argnums=2).lower(*arguments)

    @property
    def may_hang(self) -> bool:
        """Whether the clients are sharded and the round has a Python callback, which only user-defined code can.

        If the callback raised on one device, the others would block forever in the next collective.
        """
        shards_clients = self.layout.blocks.client_device_count > 1
        return shards_clients and self._has_user_code and has_callback(self._traced_advance.jaxpr)

    @functools.cached_property
    def memory_bytes(self) -> int:
        """The peak bytes on each accelerator, or on all CPU devices together. Reading it compiles the programs."""
        devices = list(self._mesh.devices.flat)
        return max(get_program_bytes(executable, devices) for executable in self._get_executables().values())

    def place_data(self) -> Data:
        """Return the data set and the network's weights, replicated on every device."""
        return jax.device_put(self._data, NamedSharding(self._mesh, _REPLICATED))

    def stack_inputs(self, runs: Sequence[Run], partitions: Sequence[Partition]) -> ChunkInputs:
        """Return a chunk's inputs on the host, padded to `layout.chunk_size` with copies of the last run.

        Args:
            runs: The chunk's runs.
            partitions: The partition of each.
        """
        inputs = [self._make_inputs(run, partition) for run, partition in zip(runs, partitions, strict=True)]
        padding = [inputs[-1]] * (self.layout.chunk_size - len(inputs))
        return _stack_trees(inputs + padding)

    def place_by_run(self, tree: PyTree) -> PyTree:
        """Return a pytree on the devices, sharded along its leading axis.

        Args:
            tree: Arrays whose leading axis has `layout.chunk_size` runs.
        """
        return jax.device_put(tree, NamedSharding(self._mesh, _SHARDED_BY_RUN))

    def place_states(self, states: Sequence[State]) -> State:
        """Return a chunk's states, stacked on the devices.

        Args:
            states: `layout.chunk_size` states on the host.
        """
        return self.place_by_run(_stack_trees(states))

    def initialize(self, data: Data, inputs: ChunkInputs) -> State:
        """Return the runs' initial states, which are computed on the devices.

        Args:
            data: What `place_data` returned.
            inputs: The chunk's inputs, on the devices.
        """
        return self._call_executable("initialize", data, inputs)

    def advance(
        self, data: Data, inputs: ChunkInputs, states: State, test_mask: Sequence[bool]
    ) -> tuple[State, RoundMetrics]:
        """Run several rounds in one dispatch.

        Args:
            data: What `place_data` returned.
            inputs: The chunk's inputs, on the devices.
            states: The runs' states. Their buffers are donated.
            test_mask: For each round to run, whether it ends with a test. It has at most `round_capacity` entries.

        Returns:
            The new states, and the metrics on the host with the leading axes (runs, rounds).
        """
        round_count = len(test_mask)
        padded_mask = np.pad(test_mask, (0, self.round_capacity - round_count))
        states, metrics = self._call_executable("advance", data, inputs, states, (np.int32(round_count), padded_mask))
        return states, jax.tree.map(lambda leaf: leaf[:, :round_count].copy(), jax.device_get(metrics))

    @functools.cached_property
    def _traced_advance(self) -> jax.stages.Traced:
        schedule = self._get_shapes((np.int32(0), np.zeros(self.round_capacity, bool)), _REPLICATED)
        arguments = *self._input_shapes, self._get_shapes(self.state_shapes, _SHARDED_BY_RUN), schedule
        metrics_template = RoundMetrics._make(range(len(RoundMetrics._fields)))
        result_template = self.state_shapes, metrics_template._replace(stored_round=self._stored_round_shapes)
        advance = self._shard_and_cache(_advance_rounds, arguments, result_template)
        return self._jit_function(advance, donate_argnums=2).trace(*arguments)

    def _get_executables(self) -> dict[str, jax.stages.Compiled]:
        if not self._executables:
            with ThreadPoolExecutor(2) as executor:
                self.start_compilation(executor)
            self._executables |= {name: compilation.result() for name, compilation in self._compilations.items()}
        return self._executables

    def _call_executable(self, name: str, *arguments: PyTree) -> PyTree:
        executable = self._get_executables()[name]
        # A retained executable was traced with an equivalent network, but networks compare by identity.
        traced_arguments, _ = jax.tree.unflatten(executable.in_tree, jax.tree.leaves(arguments))
        return executable(*traced_arguments)

    def _shard_and_cache(
        self, function: Callable[..., PyTree], arguments: tuple[PyTree, ...], result_template: PyTree
    ) -> Callable[..., PyTree]:
        sharded = self._shard_function(functools.partial(function, self._run_block_size), arguments)
        if self._cache_key is None:
            return sharded
        return cache_export(sharded, arguments, result_template, function.__name__ + self._cache_key)

    def _shard_function(self, function: Callable[..., PyTree], arguments: tuple[PyTree, ...]) -> Callable[..., PyTree]:
        specs = tuple(jax.tree.leaves(argument)[0].sharding.spec for argument in arguments)
        return jax.shard_map(function, mesh=self._mesh, in_specs=specs, out_specs=_SHARDED_BY_RUN, check_vma=False)

    def _jit_function(self, function: Callable[..., PyTree], donate_argnums: int | None = None) -> jax.stages.Wrapped:
        return jax.jit(
            function,
            out_shardings=NamedSharding(self._mesh, _SHARDED_BY_RUN),
            donate_argnums=donate_argnums,
            compiler_options=self.point.plan.compiler_options,
        )

    def _make_inputs(self, run: Run, partition: Partition) -> ChunkInputs:
        """Return one run's inputs, with the static fields that the programs were traced with."""
        federation = _map_networks(lambda _: self.point.network.replace_weights(None), run.point.federation)
        federation = federation.replace(blocks=self.layout.blocks, keeps_updates=self._stored_round_shapes is not None)
        return ChunkInputs(federation, partition, np.array(run.seed, np.int32))

    def _get_shapes(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        """Return the shapes of `tree` on the mesh. Sharding by run adds a leading axis."""
        leading_shape = (self.layout.chunk_size,) if spec == _SHARDED_BY_RUN else ()
        sharding = NamedSharding(self._mesh, spec)

        def get_shape(leaf: ArrayLike) -> jax.ShapeDtypeStruct:
            shape = *leading_shape, *np.shape(leaf)
            return jax.ShapeDtypeStruct(shape, jax.dtypes.result_type(leaf), sharding=sharding)

        return jax.tree.map(get_shape, tree)


def _stack_trees(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _map_networks(function: Callable[[Network], Network], federation: Federation) -> Federation:
    def is_network(node: PyTree) -> bool:
        return isinstance(node, Network)

    return jax.tree.map(lambda node: function(node) if is_network(node) else node, federation, is_leaf=is_network)


def _attach_weights(federation: Federation, data: Data) -> Federation:
    return _map_networks(lambda network: network.replace_weights(data.weights), federation)


def _initialize_states(block_size: int, data: Data, inputs: ChunkInputs) -> State:
    def initialize_run(federation: Federation, partition: Partition, seed: Array) -> State:
        return init_state(_attach_weights(federation, data), data.train, partition, seed)

    return map_blocks(initialize_run, inputs.federations, inputs.partitions, inputs.seeds, block_size=block_size)


def _advance_round(
    block_size: int, data: Data, inputs: ChunkInputs, states: State, is_tested: Array | bool
) -> tuple[State, RoundMetrics]:
    def advance_run(federation: Federation, partition: Partition, state: State) -> tuple[State, RoundMetrics]:
        federation = _attach_weights(federation, data)
        return run_and_evaluate_round(federation, data.train, data.test, partition, state, is_tested)

    return map_blocks(advance_run, inputs.federations, inputs.partitions, states, block_size=block_size)


def _advance_rounds(
    block_size: int, data: Data, inputs: ChunkInputs, states: State, schedule: tuple[Array, Bool[Array, " capacity"]]
) -> tuple[State, RoundMetrics]:
    """Loop over rounds. Their number is a traced argument, so that one program serves dispatches of any length."""
    round_count, test_mask = schedule
    advance = jax.jit(functools.partial(_advance_round, block_size))

    def run_round(index: Array, carry: tuple[State, RoundMetrics]) -> tuple[State, RoundMetrics]:
        states, buffers = carry
        states, metrics = advance(data, inputs, states, test_mask[index])
        return states, jax.tree.map(lambda buffer, value: buffer.at[:, index].set(value), buffers, metrics)

    _, metric_shapes = advance.eval_shape(data, inputs, states, test_mask[0])
    zeros = optax.tree.zeros_like(metric_shapes)
    buffers = jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], len(test_mask), axis=1), zeros)
    return jax.lax.fori_loop(0, round_count, run_round, (states, buffers))
