"""Selects the GPU's formulations."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, override

import jax
from jax.extend.core import Var
from jaxtyping import Array, PyTree

from frida_jax.backends.backend import Backend, FactoredKernel, GradientFactors, Kernels, TrainStep
from frida_jax.backends.gpu.convolution import ConvolutionForm
from frida_jax.backends.gpu.factored import GrowingKernel, is_worth_factoring
from frida_jax.backends.gpu.gradients import BatchFirstFactors
from frida_jax.backends.gpu.rewriter import CudnnRewriter, MatmulRewriter
from frida_jax.backends.interpreter import Interpreter, Override
from frida_jax.backends.layer import Layer
from frida_jax.core import trees

_EVALUATION_BATCH_SIZE = 256
# Factored kernels grow between loops. Each loop is compiled separately, so there are few.
_MIN_STEPS_PER_LOOP = 16
_MAX_LOOP_COUNT = 6


@dataclasses.dataclass(frozen=True)
class GpuBackend(Backend):
    """Works on all items at once, in loops of fixed length, so that the device never waits for the host.

    Attributes:
        convolution: Whether convolutions run through cuDNN or as batched matrix products.
    """

    vmaps_items = True
    matmul_width = 8_192

    convolution: ConvolutionForm

    @override
    def get_evaluation_batch_size(self, is_small_model: bool) -> int:
        return _EVALUATION_BATCH_SIZE

    @override
    def load_batch[Batch](self, function: Callable[..., Batch], *arguments: PyTree) -> Batch:
        return function(*arguments)

    @override
    def make_interpreter(self, overrides: Mapping[Var, Override]) -> Interpreter:
        return CudnnRewriter(overrides) if self.convolution == "cudnn" else MatmulRewriter(overrides)

    @override
    def swap_layout(self, activations: Array) -> Array:
        return activations

    @override
    def make_gradient_factors(self, layer: Layer, inputs: Array, gradients: Array) -> GradientFactors:
        return BatchFirstFactors(layer, inputs, gradients)

    @override
    def get_kernel_axes(self, layer: Layer) -> tuple[int, ...] | None:
        if self.convolution != "cudnn" or not layer.window:
            return None
        last_axis = len(layer.window.size) + 1
        return last_axis, *range(last_axis)  # cuDNN reads and writes kernels with the output features first.

    @override
    def factor_kernel(self, layer: Layer, kernel: Array, step_count: int, batch_size: int) -> FactoredKernel | None:
        if not is_worth_factoring(layer, step_count * batch_size):
            return None
        return GrowingKernel.from_matrix(kernel, batch_size, layer.dtype)

    @override
    def run_steps(
        self, train_step: TrainStep, state: PyTree, kernels: Any, step_count: Array | int, max_step_count: int
    ) -> tuple[PyTree, Kernels]:
        def run_masked_step(step: Array, carry: tuple[PyTree, Kernels]) -> tuple[PyTree, Kernels]:
            state, kernels = train_step(step, *carry)
            if isinstance(step_count, int) and step_count == max_step_count:
                return state, kernels
            # The factors of a discarded step keep a coefficient of 0.
            return trees.select(step < step_count, state, carry[0]), kernels

        loop_count = min(math.ceil(max_step_count / _MIN_STEPS_PER_LOOP), _MAX_LOOP_COUNT) if kernels else 1
        for loop_index in range(loop_count):
            start = max_step_count * loop_index // loop_count
            end = max_step_count * (loop_index + 1) // loop_count
            kernels = {leaf_index: kernel.grow(end) for leaf_index, kernel in kernels.items()}
            state, kernels = jax.lax.fori_loop(start, end, run_masked_step, (state, kernels))
        return state, kernels
