"""Replaces a traced model's layers with the GPU's."""

import dataclasses
import math
from typing import Any, override

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from frida_jax.backends.gpu.convolution import convolve_with_matmul
from frida_jax.backends.gpu.cudnn import convolve_with_cudnn
from frida_jax.backends.gpu.embedding import gather_rows, is_small_embedding
from frida_jax.backends.gpu.layout import align_mapped_axes
from frida_jax.backends.gpu.patches import slice_taps
from frida_jax.backends.gpu.pooling import apply_max_pool
from frida_jax.backends.interpreter import ELEMENTWISE_PRIMITIVES, LayerRewriter, bind_equation
from frida_jax.backends.windows import Shape, Window, get_equation_shapes

_CONVOLUTION_PARAMS = ("dimension_numbers", "feature_group_count", "precision", "preferred_element_type")


class MatmulRewriter(LayerRewriter):
    """Convolution as a batched matrix product. One with feature groups, or with its own result type, stays cuDNN's."""

    @override
    def convolve(self, equation: JaxprEqn, operands: list[Any], window: Window, pool: Window | None = None) -> Array:
        inputs, kernel = operands
        if pool:  # Skip the outputs that the pool discards.
            used_shape = pool.get_used_input_shape()
            window = dataclasses.replace(window, output_shape=used_shape)
            pool = dataclasses.replace(pool, input_shape=used_shape)
        params = equation.params
        if self.prefers_matmul(window) and params["feature_group_count"] == 1 and not params["preferred_element_type"]:
            return convolve_with_matmul(inputs, kernel, window, pool=pool, precision=params["precision"])
        outputs = _call_cudnn(equation, inputs, kernel, window)
        if pool is None:
            return outputs
        return self.apply_max_pool(outputs, dataclasses.replace(pool, input_shape=outputs.shape[1:-1]))

    def prefers_matmul(self, window: Window) -> bool:
        """Return whether a convolution should be a matrix product, if it can be one.

        Args:
            window: The geometry of the convolution.
        """
        return True

    @override
    def apply_max_pool(self, maps: Array, pool: Window) -> Array:
        return apply_max_pool(maps, pool)

    @override
    def apply_relu(self, maps: Array) -> Array:
        return jax.nn.relu(maps)

    @override
    def add_bias(self, maps: Array, bias: Array) -> Array:
        return maps + bias

    @override
    def contains_layer(self, equation: JaxprEqn) -> bool:
        return super().contains_layer(equation) or is_small_embedding(equation)

    @override
    def evaluate_other(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if is_small_embedding(equation):
            return [gather_rows(lambda table, indices: bind_equation(equation, [table, indices])[0], *operands)]
        return bind_equation(equation, operands)


class CudnnRewriter(MatmulRewriter):
    """Convolution through cuDNN. What lies between two convolutions stays in their layout."""

    @override
    def prefers_matmul(self, window: Window) -> bool:
        # With no more outputs than taps, XLA does not recognize the kernel's gradient, and transposes it.
        return math.prod(window.output_shape) <= window.tap_count

    @override
    def apply_max_pool(self, maps: Array, pool: Window) -> Array:
        return align_mapped_axes(apply_max_pool(align_mapped_axes(maps), pool))

    @override
    def apply_relu(self, maps: Array) -> Array:
        return align_mapped_axes(_apply_relu(align_mapped_axes(maps)))

    @override
    def add_bias(self, maps: Array, bias: Array) -> Array:
        return _align_operand(maps, maps.shape) + _align_operand(bias, maps.shape)

    @override
    def evaluate_other(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if equation.primitive.name in ELEMENTWISE_PRIMITIVES:
            shape = get_equation_shapes(equation)[-1]
            if shape in self.map_shapes:
                (result,) = bind_equation(equation, [_align_operand(operand, shape) for operand in operands])
                return [align_mapped_axes(result)]
        return super().evaluate_other(equation, operands)


def _call_cudnn(equation: JaxprEqn, inputs: Array, kernel: Array, window: Window) -> Array:
    """Return at least the outputs that `window` has. Trailing padding that only further outputs read is dropped."""
    params = {name: equation.params[name] for name in _CONVOLUTION_PARAMS}
    if window.tap_count == 1:  # With its stride left in, the gradient would be computed at the skipped positions too.
        (inputs,) = slice_taps(inputs, window)
        return convolve_with_cudnn(inputs, kernel, window_strides=window.size, padding="VALID", **params)
    full_output_shape = get_equation_shapes(equation)[-1][1:-1]
    unused_lengths = (np.array(full_output_shape) - window.output_shape) * window.strides
    padding = [
        (low, max(high - unused_length, min(high, 0)))
        for (low, high), unused_length in zip(equation.params["padding"], unused_lengths.tolist(), strict=True)
    ]
    return convolve_with_cudnn(
        inputs,
        kernel,
        window_strides=window.strides,
        padding=padding,
        lhs_dilation=window.input_dilation,
        rhs_dilation=window.dilation,
        **params,
    )


def _align_operand(operand: Any, shape: Shape) -> Any:
    return align_mapped_axes(jnp.broadcast_to(operand, shape)) if jnp.ndim(operand) else operand


@jax.custom_jvp
def _apply_relu(maps: Array) -> Array:
    """Replace `jax.nn.relu`, whose derivative selects from unmapped zeros, and so moves the mapped axes."""
    return jnp.maximum(maps, 0)


_apply_relu.defjvps(lambda tangent, outputs, _: tangent * (outputs > 0).astype(tangent.dtype))
