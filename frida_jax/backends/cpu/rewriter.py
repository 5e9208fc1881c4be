"""Replaces a traced model's layers with the CPU's."""

from collections.abc import Mapping
from typing import Any, override

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array

from frida_jax.backends.cpu.convolution import convolve, convolve_and_pool
from frida_jax.backends.cpu.layout import swap_batch_and_channels
from frida_jax.backends.cpu.pooling import apply_max_pool, apply_sum_pool
from frida_jax.backends.cpu.products import multiply_matrices
from frida_jax.backends.interpreter import (
    ELEMENTWISE_PRIMITIVES,
    MAX_POOL_TAP_COUNT,
    LayerRewriter,
    Override,
    bind_equation,
)
from frida_jax.backends.windows import Shape, Window, get_equation_shapes


class CpuRewriter(LayerRewriter):
    """What lies between two convolutions, such as BatchNorm, runs with the batch last, so nothing is transposed.

    Args:
        overrides: The caller's replacements, by the variable whose value they replace.
    """

    def __init__(self, overrides: Mapping[Var, Override]) -> None:
        super().__init__(overrides)
        self._grouped_shapes: set[Shape] = set()  # Of feature maps whose channels are on two axes, as in GroupNorm.

    @override
    def convolve(self, equation: JaxprEqn, operands: list[Any], window: Window, pool: Window | None = None) -> Array:
        inputs, kernel = operands
        return convolve_and_pool(inputs, kernel, window, pool) if pool else convolve(inputs, kernel, window)

    @override
    def apply_max_pool(self, maps: Array, pool: Window) -> Array:
        return apply_max_pool(maps, pool)

    @override
    def apply_relu(self, maps: Array) -> Array:
        return swap_batch_and_channels(jax.nn.relu(swap_batch_and_channels(maps)))

    @override
    def add_bias(self, maps: Array, bias: Array) -> Array:
        return swap_batch_and_channels(swap_batch_and_channels(maps) + swap_batch_and_channels(bias))

    @override
    def evaluate_other(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        pool = Window.from_pooling(equation)
        if name == "reduce_window_sum" and pool and pool.tap_count <= MAX_POOL_TAP_COUNT:
            return [apply_sum_pool(operands[0], pool)]
        if _is_matrix_product(equation):
            return [multiply_matrices(*operands)]
        shapes = get_equation_shapes(equation)
        if name == "reshape" and shapes[0] in self.map_shapes and _splits_channels(equation):
            self._grouped_shapes.add(shapes[-1])
            return [_group_channels(operands[0], shapes[-1])]
        if name in ELEMENTWISE_PRIMITIVES and (order := self._get_axis_order(shapes[-1])):
            operands = [jnp.transpose(operand, order) if jnp.ndim(operand) else operand for operand in operands]
            return [_restore_axis_order(bind_equation(equation, operands)[0], order)]
        if name == "reduce_sum" and (order := self._get_axis_order(shapes[0])):
            return [_sum_in_order(operands[0], equation.params["axes"], order)]
        return bind_equation(equation, operands)

    def _get_axis_order(self, shape: Shape) -> tuple[int, ...] | None:
        """Return the axes of feature maps in the CPU's order, or None if `shape` is not that of any."""
        if shape in self.map_shapes:
            return _get_batch_last_order(len(shape), channel_axis_count=1)
        if shape in self._grouped_shapes:
            return _get_batch_last_order(len(shape), channel_axis_count=2)
        return None


def _get_batch_last_order(axis_count: int, channel_axis_count: int) -> tuple[int, ...]:
    first_channel_axis = axis_count - channel_axis_count
    return *range(first_channel_axis, axis_count), *range(1, first_channel_axis), 0


def _restore_axis_order(maps: Array, order: tuple[int, ...]) -> Array:
    return jnp.transpose(maps, np.argsort(order).tolist())


def _sum_in_order(maps: Array, axes: tuple[int, ...], order: tuple[int, ...]) -> Array:
    """Return `maps.sum(axes)`, computed with the axes in `order`."""
    sums = jnp.transpose(maps, order).sum(tuple(map(order.index, axes)), keepdims=True)
    return _restore_axis_order(sums, order).squeeze(axes)


def _splits_channels(reshape: JaxprEqn) -> bool:
    input_shape, output_shape = get_equation_shapes(reshape)
    return input_shape[:-1] == output_shape[:-2] and not reshape.params["dimensions"]


def _group_channels(maps: Array, shape: Shape) -> Array:
    """Return `maps.reshape(shape)`, which splits the last axis in two, computed in the CPU's layout."""
    order = _get_batch_last_order(len(shape), channel_axis_count=2)
    return _restore_axis_order(swap_batch_and_channels(maps).reshape([shape[axis] for axis in order]), order)


def _is_matrix_product(equation: JaxprEqn) -> bool:
    """Return whether `equation` is `left @ right` on matrices of float32."""
    types = {
        (getattr(variable.aval, "ndim", 0), getattr(variable.aval, "dtype", None))
        for variable in (*equation.invars, *equation.outvars)
    }
    return equation.params.get("dimension_numbers") == (((1,), (0,)), ((), ())) and types == {(2, np.dtype("float32"))}
