"""Convolution as a matrix product, which `vmap` turns into a batched one.

With few channels, the patches are many times the size of the maps, and the product is too narrow for tensor cores. So
one larger patch serves a tile of outputs, and is multiplied by a shifted copy of the kernel for each of them.
"""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from frida_jax.backends.gpu.patches import extract_patches, pad_maps
from frida_jax.backends.gpu.pooling import apply_max_pool
from frida_jax.backends.windows import Kernel, Maps, Shape, Window

ConvolutionForm = Literal["cudnn", "matmul"]

_TILE_SIZES = (1, 2, 4)
# Passes over memory in a training step: over the patches, the outputs of tiles, and the shifted kernels.
_PATCH_PASS_COUNT = 5
_OUTPUT_PASS_COUNT = 4
_KERNEL_PASS_COUNT = 6
# Multiplications of a forward pass whose three products take as long as moving one float32.
_MULTIPLICATIONS_PER_MOVE = 40


def convolve_with_matmul(
    inputs: Maps, kernel: Kernel, window: Window, pool: Window | None = None, precision: jax.lax.PrecisionLike = None
) -> Maps:
    """Return the ungrouped convolution of `inputs` with `kernel`, and then the max pool if there is one.

    Args:
        inputs: Feature maps in Flax's layout.
        kernel: The kernel in Flax's layout.
        window: The geometry of the convolution.
        pool: The geometry of the max pool, or None.
        precision: The precision of the matrix product.
    """
    batch_size = len(inputs)
    channel_count, feature_count = kernel.shape[-2:]
    tile_size = choose_tile_size(window, batch_size, channel_count, feature_count)
    if tile_size == 1:
        outputs = jnp.matmul(extract_patches(inputs, window), kernel.reshape(-1, feature_count), precision=precision)
        return apply_max_pool(outputs, pool) if pool else outputs
    tile_window = _get_tile_window(window, tile_size)
    padded_shape = tuple(block_count * tile_size for block_count in tile_window.input_shape)
    blocks = _fold_space(pad_maps(inputs, window, padded_shape), tile_size)
    patches = extract_patches(blocks, tile_window)
    outputs = jnp.matmul(patches, _shift_kernel(kernel, tile_window, tile_size), precision=precision)
    tile_shape = (tile_size,) * len(window.size)
    if pool and pool.is_tiling and all(tile_size % size == 0 for size in pool.size):
        # No position of the pool crosses a tile's border, so pooling first leaves less to transpose.
        pooled_shape = tuple(tile_size // size for size in pool.size)
        tile_pool = dataclasses.replace(pool, input_shape=tile_shape, output_shape=pooled_shape)
        outputs = apply_max_pool(outputs.reshape(-1, *tile_shape, feature_count), tile_pool)
        tiles = outputs.reshape(batch_size, *tile_window.output_shape, *pooled_shape, feature_count)
        return _unfold_space(tiles, pool.output_shape)
    tiles = outputs.reshape(batch_size, *tile_window.output_shape, *tile_shape, feature_count)
    outputs = _unfold_space(tiles, window.output_shape)
    return apply_max_pool(outputs, pool) if pool else outputs


def choose_tile_size(window: Window, batch_size: int, channel_count: int, feature_count: int) -> int:
    """Return the number of outputs along each axis of a tile that minimizes a training step's estimated time.

    Args:
        window: The geometry of the convolution.
        batch_size: The number of samples.
        channel_count: The number of input channels.
        feature_count: The number of output channels.
    """
    if not window.is_dense:
        return 1

    def estimate_moves(tile_size: int) -> float:
        tile_window = _get_tile_window(window, tile_size)
        tile_volume = tile_size ** len(window.size)
        row_count = batch_size * math.prod(tile_window.output_shape)
        inner_count = tile_window.tap_count * tile_volume * channel_count
        column_count = tile_volume * feature_count
        multiplication_count = row_count * inner_count * column_count
        move_count = _PATCH_PASS_COUNT * row_count * inner_count + multiplication_count / _MULTIPLICATIONS_PER_MOVE
        if tile_size == 1:
            return move_count
        return move_count + (_OUTPUT_PASS_COUNT * row_count + _KERNEL_PASS_COUNT * inner_count) * column_count

    return min(_TILE_SIZES, key=estimate_moves)


def _get_tile_window(window: Window, tile_size: int) -> Window:
    """Return the window that slides over blocks of `tile_size` inputs, with a position for each tile of outputs."""
    output_shape = tuple(math.ceil(length / tile_size) for length in window.output_shape)
    size = tuple(math.ceil((length + tile_size - 1) / tile_size) for length in window.size)
    input_shape = tuple(count + length - 1 for count, length in zip(output_shape, size, strict=True))
    return dataclasses.replace(
        window, input_shape=input_shape, output_shape=output_shape, size=size, leading_padding=(0,) * len(size)
    )


def _fold_space(maps: Maps, block_size: int) -> Float[Array, "batch *blocks folded_channels"]:
    """Move each block of `block_size` positions along every spatial axis into the channels."""
    block_counts = [length // block_size for length in maps.shape[1:-1]]
    split_shape = [length for count in block_counts for length in (count, block_size)]
    blocks = maps.reshape(len(maps), *split_shape, -1)
    last_axis = blocks.ndim - 1
    blocks = blocks.transpose(0, *range(1, last_axis, 2), *range(2, last_axis, 2), last_axis)
    return blocks.reshape(len(maps), *block_counts, -1)


def _unfold_space(tiles: Float[Array, "batch *counts_then_tile features"], spatial_shape: Shape) -> Maps:
    """Lay the tiles side by side, and crop the maps to `spatial_shape`."""
    rank = len(spatial_shape)
    order = [axis + offset for axis in range(1, rank + 1) for offset in (0, rank)]
    lengths = np.multiply(tiles.shape[1 : rank + 1], tiles.shape[rank + 1 : -1]).tolist()
    maps = tiles.transpose(0, *order, tiles.ndim - 1).reshape(len(tiles), *lengths, -1)
    return maps[:, *map(slice, spatial_shape)]


def _shift_kernel(kernel: Kernel, tile_window: Window, tile_size: int) -> Float[Array, "patch tile_features"]:
    """Return the matrix from a tile's patch to its outputs: a zero-padded copy of `kernel` for each output."""
    total_padding = np.array(tile_window.size) * tile_size - kernel.shape[:-2]
    copies = [
        jnp.pad(kernel, [*zip(shift, total_padding - shift, strict=True), (0, 0), (0, 0)])
        for shift in np.ndindex((tile_size,) * len(total_padding))
    ]
    shifted = jnp.concatenate(copies, axis=-1)
    return _fold_space(shifted.reshape(1, *shifted.shape[:-2], -1), tile_size).reshape(-1, shifted.shape[-1])
