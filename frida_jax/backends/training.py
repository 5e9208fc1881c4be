"""The fast equivalent of a plain Optax loop, with the parameters stored as the backend prefers.

The optimizer runs on a list of leaves. A kernel in it may be transposed, or replaced by the coefficients of a
`FactoredKernel`. Both need an optimizer that acts on each entry independently.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from frida_jax.backends.backend import Backend, Kernels
from frida_jax.backends.interpreter import Override
from frida_jax.backends.layer import Layer


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingTask:
    """The parts of a training loop.

    Attributes:
        load_batch: Maps a step index to a batch, which is only passed on to `compute_loss`.
        compute_loss: Maps parameters, statistics, a batch and overrides of layers to the loss and the new statistics.
        make_optimizer: Maps the initial parameters to the optimizer.
        is_optimizer_linear: Whether updates are linear in gradients and parameters, as factored kernels require.
        layers: The model's linear layers in training mode.
        batch_size: The number of samples in a batch, with padding.
        step_count: The number of steps. It may be traced.
        max_step_count: A static upper bound on `step_count`.
    """

    load_batch: Callable[[Array], PyTree]
    compute_loss: Callable[[PyTree, PyTree, PyTree, Mapping[Layer, Override]], tuple[Array, PyTree]]
    make_optimizer: Callable[[PyTree], optax.GradientTransformation]
    is_optimizer_linear: bool
    layers: Sequence[Layer]
    batch_size: int
    step_count: Array | int
    max_step_count: int


class _TrainState(NamedTuple):
    leaves: list[Array]  # The parameters, as `_ParameterLayout` encodes them.
    statistics: PyTree
    optimizer_state: optax.OptState


class _ParameterLayout(NamedTuple):
    """How parameters are stored during training: transposed, or as the coefficients of a factored kernel."""

    initial_params: PyTree
    permutations: dict[int, tuple[int, ...]]  # The order of a transposed leaf's axes, by leaf index.
    factored_layers: list[Layer]

    def encode(self, max_step_count: int) -> list[Array]:
        """Return the initial leaves on which the optimizer runs."""
        leaves = jax.tree.leaves(self.initial_params)
        for index, permutation in self.permutations.items():
            leaves[index] = leaves[index].transpose(permutation)
        for layer in self.factored_layers:
            leaves[layer.leaf] = jax.nn.one_hot(0, max_step_count + 1)
        return leaves

    def decode(self, leaves: list[Array], kernels: Kernels | None = None) -> PyTree:
        """Return `leaves` as parameters. A factored kernel keeps its initial value unless `kernels` has it."""
        initial_leaves, structure = jax.tree.flatten(self.initial_params)
        decoded = list(leaves)
        for index, permutation in self.permutations.items():
            decoded[index] = leaves[index].transpose(np.argsort(permutation))
        for layer in self.factored_layers:
            decoded[layer.leaf] = initial_leaves[layer.leaf]
        for index, kernel in (kernels or {}).items():
            decoded[index] = kernel.expand(leaves[index])
        return jax.tree.unflatten(structure, decoded)


def run_training(backend: Backend, task: TrainingTask, params: PyTree, statistics: PyTree) -> tuple[PyTree, PyTree]:
    """Return the parameters and the statistics after `task.step_count` optimizer steps.

    Args:
        backend: Chooses the layout of the parameters, and runs the loop.
        task: The batches, the loss and the optimizer.
        params: The initial parameters.
        statistics: The initial running statistics.
    """
    layout, kernels = _choose_layout(backend, task, params)
    leaves = layout.encode(task.max_step_count)
    optimizer = task.make_optimizer(leaves)

    def train_step(step: Array, state: _TrainState, kernels: Kernels) -> tuple[_TrainState, Kernels]:
        gradients, statistics, kernels = _compute_gradients(task, layout, state, kernels, step=step)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.leaves)
        return _TrainState(optax.tree.add(state.leaves, updates), statistics, optimizer_state), kernels

    state = _TrainState(leaves, statistics, optimizer.init(leaves))
    state, kernels = backend.run_steps(
        train_step, state, kernels, step_count=task.step_count, max_step_count=task.max_step_count
    )
    return layout.decode(state.leaves, kernels), state.statistics


def _choose_layout(backend: Backend, task: TrainingTask, params: PyTree) -> tuple[_ParameterLayout, Kernels]:
    leaves = jax.tree.leaves(params)
    permutations = {}
    factored_layers = []
    kernels = {}
    for layer in task.layers:
        if permutation := backend.get_kernel_axes(layer):
            permutations[layer.leaf] = permutation
        if task.is_optimizer_linear and layer.kind == "dense" and len(layer.inputs) == 1:
            kernel = backend.factor_kernel(layer, leaves[layer.leaf], task.max_step_count, task.batch_size)
            if kernel is not None:
                factored_layers.append(layer)
                kernels[layer.leaf] = kernel
    return _ParameterLayout(params, permutations, factored_layers), kernels


def _compute_gradients(
    task: TrainingTask, layout: _ParameterLayout, state: _TrainState, kernels: Kernels, *, step: Array
) -> tuple[list[Array], PyTree, Kernels]:
    """Return the gradients of `state.leaves`, the new statistics, and `kernels` with the factors of `step`."""
    batch = task.load_batch(step)
    kernels = {index: kernel.flush_pending() for index, kernel in kernels.items()}

    def compute_loss(
        leaves: list[Array], perturbations: dict[int, Array]
    ) -> tuple[Array, tuple[PyTree, dict[int, Array]]]:
        layer_inputs = {}

        def apply_kernel(index: int, inputs: Array, outputs: Array) -> Array:
            layer_inputs[index] = inputs.astype(outputs.dtype)
            return kernels[index].apply(leaves[index], step, layer_inputs[index]) + perturbations[index]

        overrides = {layer: functools.partial(apply_kernel, layer.leaf) for layer in layout.factored_layers}
        loss, statistics = task.compute_loss(layout.decode(leaves), state.statistics, batch, overrides)
        return loss, (statistics, layer_inputs)

    # The gradient with respect to a zero that is added to a layer's output is that output's gradient.
    perturbations = {
        layer.leaf: jnp.zeros((task.batch_size, *layer.outputs), layer.dtype) for layer in layout.factored_layers
    }
    differentiate = jax.grad(compute_loss, argnums=(0, 1), has_aux=True)
    (gradients, output_gradients), (statistics, layer_inputs) = differentiate(state.leaves, perturbations)
    for index in kernels:
        gradients[index] = jax.nn.one_hot(step + 1, len(gradients[index]))
        kernels[index] = kernels[index].record(step, layer_inputs[index], output_gradients[index])
    return gradients, statistics, kernels
