"""Winograd's convolution (Lavin and Gray, 2016): a tile of 4×4 outputs takes 36 products in place of 144.

Input tiles and the kernel are taken as polynomials and evaluated at a few points. There, a convolution is one product
of channels by features for each point, and the outputs follow by interpolation.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from frida_jax.backends.cpu.forms import MatmulForm
from frida_jax.backends.cpu.patches import count_padding_outputs, extract_patches, gather_unchecked, to_channels_last
from frida_jax.backends.cpu.products import multiply_matrices
from frida_jax.backends.windows import Kernel, Maps, Shape, Window

# Infinity is always the last point. More points than these would round too coarsely.
_FINITE_POINTS = (0, 1, -1, 0.5, -2)
_MAX_POINT_COUNT = len(_FINITE_POINTS) + 1
# Writing a number to memory and reading it again takes about as long as this many multiplications.
_MOVE_COST = 24


def choose_tile_size(window: Window, batch_size: int, channel_count: int, feature_count: int) -> Shape | None:
    """Return the cheapest tile's number of outputs along each axis, or None if the direct product is cheaper.

    Args:
        window: The geometry of the convolution.
        batch_size: The number of samples.
        channel_count: The number of input channels.
        feature_count: The number of output channels.
    """
    if not window.is_dense:
        return None

    def estimate_cost(tile: Shape) -> int:
        tile_window = _get_tile_window(window, tile)
        point_count = tile_window.tap_count
        column_count = math.prod(tile_window.output_shape) * batch_size
        transform_cost = point_count * (point_count * channel_count + math.prod(tile) * feature_count)
        move_cost = _MOVE_COST * point_count * (channel_count + feature_count)
        kernel_entry_count = point_count * channel_count * feature_count
        product_cost = kernel_entry_count * (column_count + window.tap_count + _MOVE_COST)
        return column_count * (transform_cost + move_cost) + product_cost

    patch_entry_count = math.prod(window.output_shape) * batch_size * window.tap_count * channel_count
    direct_cost = patch_entry_count * (feature_count + _MOVE_COST)
    # Along one axis, a tile of n outputs needs n + size − 1 points.
    tile_lengths = [range(1, _MAX_POINT_COUNT - size + 2) for size in window.size]
    best_tile = min(itertools.product(*tile_lengths), key=estimate_cost, default=None)
    return best_tile if best_tile and estimate_cost(best_tile) < direct_cost else None


def make_tiled_form(
    window: Window, tile: Shape, *, batch_size: int, channel_count: int, feature_count: int
) -> MatmulForm:
    """Return Winograd's form of a convolution, with one matrix product for each evaluation point.

    Args:
        window: The geometry of the convolution, with a stride of 1 and no dilation.
        tile: The number of outputs along each axis of a tile.
        batch_size: The number of samples.
        channel_count: The number of input channels.
        feature_count: The number of output channels.
    """
    tile_window = _get_tile_window(window, tile)
    point_count = tile_window.tap_count
    padding_tile_count = count_padding_outputs(tile_window, batch_size)
    matrices_by_axis = map(_make_transform_matrices, tile, window.size, strict=True)
    input_matrices, kernel_matrices, output_matrices = zip(*matrices_by_axis, strict=True)

    def transform_inputs(inputs: Maps) -> Array:
        patches = extract_patches(inputs, tile_window, padding_output_count=padding_tile_count)
        return _apply_transform(input_matrices, patches).reshape(point_count, channel_count, -1)

    def transform_kernel(kernel: Kernel) -> Array:
        return _apply_transform(kernel_matrices, kernel).reshape(point_count, channel_count, feature_count)

    def transform_outputs(products: Array) -> Maps:
        rows = _apply_transform(output_matrices, products).reshape(-1, batch_size)
        rows = gather_unchecked(rows, _get_output_rows(window, tile, feature_count, padding_tile_count))
        return to_channels_last(rows.reshape(feature_count, -1), window.output_shape)

    return MatmulForm(transform_inputs, transform_kernel, transform_outputs)


def _apply_transform(matrices_by_axis: Sequence[np.ndarray], values: Array) -> Array:
    """Multiply the leading axes of `values` by the Kronecker product of `matrices_by_axis`."""
    matrix = functools.reduce(np.kron, matrices_by_axis)
    return multiply_matrices(jnp.asarray(matrix, values.dtype), values.reshape(matrix.shape[1], -1))


def _get_tile_window(window: Window, tile: Shape) -> Window:
    """Return the window with one position for each tile, and one tap for each input that the tile reads."""
    tile_counts = tuple(math.ceil(total / length) for total, length in zip(window.output_shape, tile, strict=True))
    size = tuple(length + tap_count - 1 for length, tap_count in zip(tile, window.size, strict=True))
    return dataclasses.replace(window, output_shape=tile_counts, size=size, strides=tile)


def _make_transform_matrices(output_count: int, tap_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the matrices for the inputs, for the kernel, and for the outputs, along one axis."""
    point_count = output_count + tap_count - 1

    def make_vandermonde(coefficient_count: int) -> np.ndarray:
        finite_rows = np.vander(_FINITE_POINTS[: point_count - 1], coefficient_count, increasing=True)
        return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])

    return np.linalg.inv(make_vandermonde(point_count)).T, make_vandermonde(tap_count), make_vandermonde(output_count).T


def _get_output_rows(window: Window, tile: Shape, feature_count: int, padding_tile_count: int) -> np.ndarray:
    """Return the row of each feature and output position, among rows ordered by offset in the tile, feature, tile."""
    positions = np.indices(window.output_shape).reshape(len(tile), -1)
    tile_indices, offsets = np.divmod(positions, np.array(tile)[:, None])
    tile_counts = _get_tile_window(window, tile).output_shape
    rows_per_group = math.prod(tile_counts) + padding_tile_count
    group_indices = np.ravel_multi_index(offsets, tile) * feature_count + np.arange(feature_count)[:, None]
    return (group_indices * rows_per_group + np.ravel_multi_index(tile_indices, tile_counts)).ravel()
