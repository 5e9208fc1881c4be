"""Convolution as one matrix product with gathered patches."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from frida_jax.backends.cpu.forms import MatmulForm
from frida_jax.backends.cpu.patches import count_padding_outputs, extract_patches, to_channels_last
from frida_jax.backends.cpu.pooling import apply_max_pool, select_maximum
from frida_jax.backends.cpu.products import multiply_matrices
from frida_jax.backends.cpu.winograd import choose_tile_size, make_tiled_form
from frida_jax.backends.windows import Kernel, Maps, Window
from frida_jax.core.fusion import call_unfused

# Up to this many rows, a product is bound by reading the patches, and multiplying by padded kernels costs little.
_MAX_SHIFTED_ROW_COUNT = 128


def convolve(inputs: Maps, kernel: Kernel, window: Window) -> Maps:
    """Return the convolution of `inputs` with `kernel`.

    Args:
        inputs: Feature maps in Flax's layout.
        kernel: The kernel. With fewer channels than `inputs`, the convolution is grouped.
        window: The geometry of the convolution.
    """
    channel_count, feature_count = kernel.shape[-2:]
    group_count = inputs.shape[-1] // channel_count
    if group_count == 1:
        return choose_form(window, inputs, feature_count).apply(inputs, kernel)
    outputs = jnp.einsum(
        "tcgf,tgcn->gfn",
        kernel.reshape(window.tap_count, channel_count, group_count, -1),
        extract_patches(inputs, window).reshape(window.tap_count, group_count, channel_count, -1),
    )
    return to_channels_last(outputs.reshape(feature_count, -1), window.output_shape)


def choose_form(window: Window, template: Maps, feature_count: int) -> MatmulForm:
    """Return the cheaper form of an ungrouped convolution: Winograd's, or the direct product with the patches.

    Args:
        window: The geometry of the convolution.
        template: An array with the shape and dtype of its inputs.
        feature_count: The number of output channels.
    """
    batch_size, *_, channel_count = template.shape
    # Tiles would round too coarsely in half precision.
    if template.dtype.itemsize >= 4 and (tile := choose_tile_size(window, batch_size, channel_count, feature_count)):
        return make_tiled_form(
            window, tile, batch_size=batch_size, channel_count=channel_count, feature_count=feature_count
        )
    padding_output_count = count_padding_outputs(window, batch_size)

    def transform_inputs(inputs: Maps) -> Array:
        patches = extract_patches(inputs, window, padding_output_count=padding_output_count)
        return patches.reshape(window.tap_count * channel_count, -1)

    def transform_kernel(kernel: Kernel) -> Array:
        return kernel.reshape(-1, feature_count)

    def transform_outputs(products: Array) -> Maps:
        if padding_output_count:
            products = call_unfused(lambda padded: padded[:, : -padding_output_count * batch_size], products)
        return to_channels_last(products, window.output_shape)

    return MatmulForm(transform_inputs, transform_kernel, transform_outputs)


def convolve_and_pool(inputs: Maps, kernel: Kernel, window: Window, pool: Window) -> Maps:
    """Return `apply_max_pool(convolve(...))`, without computing the outputs that the pool discards.

    Args:
        inputs: Feature maps in Flax's layout.
        kernel: The kernel. With fewer channels than `inputs`, the convolution is grouped.
        window: The geometry of the convolution.
        pool: The geometry of the max pool.
    """
    is_narrow = pool.tap_count * kernel.shape[-1] <= _MAX_SHIFTED_ROW_COUNT
    is_grouped = inputs.shape[-1] != kernel.shape[-2]
    if window.is_undilated and pool.is_tiling and is_narrow and not is_grouped:
        return _pool_shifted_kernels(inputs, kernel, window, pool)
    used_shape = pool.get_used_input_shape()
    outputs = convolve(inputs, kernel, dataclasses.replace(window, output_shape=used_shape))
    return apply_max_pool(outputs, dataclasses.replace(pool, input_shape=used_shape))


def _pool_shifted_kernels(inputs: Maps, kernel: Kernel, window: Window, pool: Window) -> Maps:
    """Gather one larger patch for each position of `pool`, and multiply it by one shifted kernel for each tap."""
    strides = np.array(window.strides)
    max_shift = (np.array(pool.size) - 1) * strides
    shifts = np.array(list(np.ndindex(pool.size))) * strides
    shifted_kernels = jnp.stack(
        [jnp.pad(kernel, [*zip(shift, max_shift - shift, strict=True), (0, 0), (0, 0)]) for shift in shifts]
    )
    tile_window = dataclasses.replace(
        window,
        output_shape=pool.output_shape,
        size=shifted_kernels.shape[1:-2],
        strides=tuple((strides * pool.strides).tolist()),
    )
    feature_count = kernel.shape[-1]
    matrix = jnp.moveaxis(shifted_kernels, -1, 1).reshape(pool.tap_count * feature_count, -1)
    candidates = multiply_matrices(matrix, extract_patches(inputs, tile_window).reshape(matrix.shape[1], -1))
    return to_channels_last(select_maximum(candidates.reshape(pool.tap_count, feature_count, -1)), pool.output_shape)
