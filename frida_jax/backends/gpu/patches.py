"""The values under a sliding window, as strided slices. Their gradient is a sum of pads, with no scatter."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from frida_jax.backends.windows import Maps, Shape, Window


def pad_maps(maps: Maps, window: Window, padded_shape: Shape, padding_value: float = 0.0) -> Maps:
    """Return `maps` with the window's input dilation and leading padding, then padded or cropped at the end.

    Args:
        maps: Feature maps in Flax's layout.
        window: Supplies the input dilation and the leading padding.
        padded_shape: The spatial shape of the result.
        padding_value: The value of the new positions.
    """
    padding = []
    for axis, length in enumerate(window.input_shape):
        leading = window.leading_padding[axis]
        dilated_length = (length - 1) * window.input_dilation[axis] + 1
        padding.append((leading, padded_shape[axis] - leading - dilated_length, window.input_dilation[axis] - 1))
    if not np.any(padding):
        return maps
    return jax.lax.pad(maps, jnp.asarray(padding_value, maps.dtype), [(0, 0, 0), *padding, (0, 0, 0)])


def slice_taps(maps: Maps, window: Window, padding_value: float = 0.0) -> list[Maps]:
    """Return what each tap of `window` reads at every output position, with the taps in row-major order.

    Args:
        maps: Feature maps in Flax's layout.
        window: The geometry of the patches.
        padding_value: The value of positions outside `maps`.
    """
    spans = (np.array(window.output_shape) - 1) * window.strides + 1
    padded_shape = spans + (np.array(window.size) - 1) * window.dilation
    padded = pad_maps(maps, window, tuple(padded_shape.tolist()), padding_value)
    starts = np.array(list(np.ndindex(window.size))) * window.dilation
    strides = (1, *window.strides, 1)
    return [
        jax.lax.slice(padded, (0, *start, 0), (len(maps), *end, maps.shape[-1]), strides)
        for start, end in zip(starts.tolist(), (starts + spans).tolist(), strict=True)
    ]


def extract_patches(maps: Maps, window: Window) -> Float[Array, "batch *space patch"]:
    """Return the flattened patch under each position of `window`, with zeros for padding.

    Args:
        maps: Feature maps in Flax's layout.
        window: The geometry of the patches.
    """
    return jnp.concatenate(slice_taps(maps, window), axis=-1)
