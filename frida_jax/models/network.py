"""Runs any module with the backend's layers, and describes its shapes and its linear layers."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from frida_jax.backends.gpu.convolution import ConvolutionForm
from frida_jax.backends.interpreter import Interpreter, Override
from frida_jax.backends.layer import Layer
from frida_jax.backends.plan import ExecutionPlan, LayerForm
from frida_jax.core.branching import switch_without_broadcast
from frida_jax.models.fine_tuning import NamedArrays, ParameterSplit, Weights
from frida_jax.models.layers import find_equation, find_layers, list_multiplications
from frida_jax.models.protocol import Model, Module, TrainingContext
from frida_jax.models.traced_module import TracedModule

_MIN_LARGE_PARAMETER_COUNT = 2**21


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A module that maps a batch of inputs to logits, with the type of its inputs and the way to execute it.

    It is a pytree whose only leaves are its `weights`, so a jitted function takes them as arguments. Two networks have
    the same tree structure only if one is the other with its weights replaced.

    Attributes:
        module: A Flax Linen or NNX module, a function from the keyword argument `rngs` to an NNX module, or any object
            with the `init` and `apply` of `models.protocol.Module`.
        input_shape: The shape of one input.
        input_dtype: The dtype of the inputs.
        form: "plain" runs the module as it is written. Otherwise the backend's layers replace XLA's.
        execution_plan: Selects the backend. None selects that of the default device.
        split: Which parameters are frozen, and which of those have an adapter. `with_weights` sets it.
        weights: The frozen parameters and the initial values. `with_weights` sets them.
    """

    module: nn.Module | Module | Callable[..., Any]
    input_shape: tuple[int, ...]
    input_dtype: DTypeLike = jnp.float32
    form: LayerForm = "auto"
    execution_plan: ExecutionPlan | None = None
    split: ParameterSplit | None = None
    weights: Weights | None = dataclasses.field(default=None, repr=False)

    def init(self, key: Array) -> Model:
        """Return the initial variables, with the parameters in float32 and without the frozen ones.

        Args:
            key: The random key.
        """
        return self._traced_module.init(key, self.weights.initial if self.weights else {})

    def apply(
        self,
        model: Model,
        inputs: Array,
        training: TrainingContext | None = None,
        overrides: Mapping[Layer, Override] | None = None,
    ) -> tuple[Float[Array, "batch labels"], PyTree]:
        """Return the logits in float32, and the new statistics.

        Args:
            model: The parameters and statistics.
            inputs: A batch of any size.
            training: None in evaluation, where dropout is off and the statistics do not change.
            overrides: For any of `list_layers()`, a function from its inputs and outputs to the outputs to use instead.
        """
        arguments = model, self.frozen_parameters, inputs, training
        if not self.is_fast and not overrides:
            return self._traced_module.apply(*arguments)
        trace, result_shapes = jax.make_jaxpr(self._traced_module.apply, return_shape=True)(*arguments)
        overrides_by_variable = {
            equation.outvars[0]: override
            for layer, override in (overrides or {}).items()
            if (equation := find_equation(trace.jaxpr, layer.leaf))
        }
        make_interpreter = self.plan.backend.make_interpreter if self.is_fast else Interpreter
        results = make_interpreter(overrides_by_variable).run(trace.jaxpr, trace.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(result_shapes), results)

    @property
    def plan(self) -> ExecutionPlan:
        """`execution_plan`, or the default device's. Only reading it starts JAX's backend."""
        return self.execution_plan or ExecutionPlan.for_device()

    @property
    def is_fast(self) -> bool:
        """Whether the backend's layers and training loop replace the plain ones."""
        return self.form != "plain"

    def with_convolution(self, form: ConvolutionForm) -> Network:
        """Return a copy with another form of convolution in its execution plan.

        Args:
            form: The GPU backend's form. The CPU backend ignores it.
        """
        return dataclasses.replace(self, execution_plan=dataclasses.replace(self.plan, convolution=form))

    def with_weights(self, weights: Weights, lora_rank: int | None = None) -> Network:
        """Return a copy with frozen parameters or initial values.

        Args:
            weights: Arrays in the variables' shapes and dtypes, by names such as "params/Dense_0/kernel".
            lora_rank: The rank of a trained adapter on each frozen kernel, or None for no adapters.
        """
        network = dataclasses.replace(self, split=None, weights=None) if self.split else self
        jaxpr = network._traced_module.get_jaxpr(None)
        split = ParameterSplit.from_trace(jaxpr, network.shapes.params, weights.frozen, lora_rank)
        return dataclasses.replace(self, split=split if weights.frozen else None, weights=weights)

    def replace_weights(self, weights: Weights | None) -> Self:
        """Return a copy that shares this network's traces.

        Args:
            weights: Arrays like those of `weights`; or None, to leave them out of a pytree and put them back later.
        """
        if weights is None:
            return self._without_weights
        network = copy.copy(self._without_weights)
        vars(network).update(weights=weights, _without_weights=self._without_weights)
        return network

    def switch(self, index: Array, branches: Sequence[Callable[[], PyTree]]) -> PyTree:
        """Return `jax.lax.switch(index, branches)`, which under `vmap` would copy the data and weights for each item.

        Args:
            index: The index of the branch to take.
            branches: Functions without arguments, which may apply this network.
        """
        if self.split or self.plan.backend.vmaps_items:
            return switch_without_broadcast(index, branches)
        return jax.lax.switch(index, branches)  # This traces faster.

    @property
    def frozen_parameters(self) -> NamedArrays:
        """The parameters that nobody trains, by name. They are in no `Model`."""
        return self.weights.frozen if self.weights else {}

    @property
    def shapes(self) -> Model:
        """The shapes and dtypes of the variables that `init` returns."""
        return self._traced_module.shapes

    @property
    def parameter_count(self) -> int:
        """The number of entries in the trained parameters."""
        return _count_entries(self.shapes.params)

    @property
    def is_small(self) -> bool:
        """Whether all parameters, trained and frozen, stay in a CPU's cache."""
        return self.parameter_count + _count_entries(self._traced_module.frozen_shapes) < _MIN_LARGE_PARAMETER_COUNT

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one sample's logits."""
        return self._traced_module.output_shape

    def list_layers(self, training: bool = False, compute_dtype: str = "float32") -> tuple[Layer, ...]:
        """Return the trained linear layers, in the order in which they run.

        Args:
            training: Whether to trace the module in training mode.
            compute_dtype: The dtype of the forward pass in training mode.
        """
        jaxpr = self._traced_module.get_jaxpr(compute_dtype if training else None)
        return find_layers(jaxpr, leaf_count=len(jax.tree.leaves(self.shapes.params)))

    @functools.cached_property
    def output_layer(self) -> Layer | None:
        """The layer of the last product or convolution, if its whole kernel is trained and has a column per label."""
        jaxpr = self._traced_module.get_jaxpr(None)
        products = [equation for equation, _ in list_multiplications(jaxpr)]
        for layer in self.list_layers():
            if products and find_equation(jaxpr, layer.leaf) is products[-1]:
                is_adapter = self.split and self.split.is_adapter(self.shapes.params, layer.leaf)
                return layer if layer.outputs[-1:] == self.output_shape and not is_adapter else None
        return None

    @property
    def training_flop_count(self) -> int:
        """The multiplications and additions to train on one sample, with only the gradients that are needed."""
        return 2 * self._traced_module.count_training_multiplications()

    @functools.cached_property
    def _without_weights(self) -> Self:
        """The static part of the pytree."""
        return self if self.weights is None else dataclasses.replace(self, weights=None)

    @functools.cached_property
    def _traced_module(self) -> TracedModule:
        if self.weights is not None:
            return self._without_weights._traced_module
        return TracedModule(self.module, jax.ShapeDtypeStruct(self.input_shape, self.input_dtype), self.split)


def _count_entries(shapes: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


jax.tree_util.register_pytree_with_keys(
    Network,
    lambda network: ([(jax.tree_util.GetAttrKey("weights"), network.weights)], network.replace_weights(None)),
    lambda network, children: network.replace_weights(*children),
)
