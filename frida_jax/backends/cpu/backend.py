"""Selects the CPU's formulations."""

from collections.abc import Callable, Mapping
from typing import override

import jax
from jax.extend.core import Var
from jaxtyping import Array, PyTree

from frida_jax.backends.backend import Backend, FactoredKernel, GradientFactors, Kernels, TrainStep
from frida_jax.backends.cpu.factored import BlockedKernel, is_worth_factoring
from frida_jax.backends.cpu.gradients import BatchLastFactors
from frida_jax.backends.cpu.layout import swap_batch_and_channels
from frida_jax.backends.cpu.rewriter import CpuRewriter
from frida_jax.backends.interpreter import Interpreter, Override
from frida_jax.backends.layer import Layer
from frida_jax.core.fusion import call_unfused

# A small model is fastest on batches that stay in the cache, and a large one on few passes over its weights.
_SMALL_MODEL_BATCH_SIZE = 64
_LARGE_MODEL_BATCH_SIZE = 256


class CpuBackend(Backend):
    """Works on one item at a time, which stays in the cache."""

    vmaps_items = False
    matmul_width = 1_024

    @override
    def get_evaluation_batch_size(self, is_small_model: bool) -> int:
        return _SMALL_MODEL_BATCH_SIZE if is_small_model else _LARGE_MODEL_BATCH_SIZE

    @override
    def load_batch[Batch](self, function: Callable[..., Batch], *arguments: PyTree) -> Batch:
        return call_unfused(function, *arguments)

    @override
    def make_interpreter(self, overrides: Mapping[Var, Override]) -> Interpreter:
        return CpuRewriter(overrides)

    @override
    def swap_layout(self, activations: Array) -> Array:
        return swap_batch_and_channels(activations)

    @override
    def make_gradient_factors(self, layer: Layer, inputs: Array, gradients: Array) -> GradientFactors:
        return BatchLastFactors(layer, inputs, gradients)

    @override
    def get_kernel_axes(self, layer: Layer) -> None:
        return None

    @override
    def factor_kernel(self, layer: Layer, kernel: Array, step_count: int, batch_size: int) -> FactoredKernel | None:
        if not is_worth_factoring(layer, step_count * batch_size):
            return None
        return BlockedKernel.from_matrix(kernel, step_count, batch_size)

    @override
    def run_steps(
        self, train_step: TrainStep, state: PyTree, kernels: Kernels, step_count: Array | int, max_step_count: int
    ) -> tuple[PyTree, Kernels]:
        return jax.lax.fori_loop(0, step_count, lambda step, carry: train_step(step, *carry), (state, kernels))
