"""The values under a sliding window, gathered with the batch as the last axis.

With the batch last, every copy moves whole vectors, however few channels a layer has. Layers still take and return
channels-last arrays: XLA cancels the transposes between one layer and the next.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from frida_jax.backends.cpu.layout import swap_batch_and_channels
from frida_jax.backends.windows import Maps, Shape, Window
from frida_jax.core.fusion import call_unfused

# Rows that lie a multiple of 4 KiB apart compete for one cache set, which slows a product threefold.
_ALIASING_FLOAT_COUNT = 1024
_MIN_PADDED_OUTPUT_COUNT = 32


def extract_patches(
    inputs: Maps, window: Window, padding_value: float = 0.0, padding_output_count: int = 0
) -> Float[Array, "taps channels columns"]:
    """Return what each tap of `window` reads at every output position.

    Args:
        inputs: Feature maps in Flax's layout.
        window: The geometry of the patches.
        padding_value: The value of positions outside `inputs`.
        padding_output_count: The number of unused output positions to append; see `count_padding_outputs`.
    """
    batch_size, *_, channel_count = inputs.shape
    rows = swap_batch_and_channels(inputs).reshape(-1, batch_size)
    positions = np.pad(window.get_input_positions(), ((0, 0), (0, padding_output_count)), mode="edge")[:, None]
    channel_starts = math.prod(window.input_shape) * np.arange(channel_count)[:, None]
    indices = np.where(positions < 0, len(rows), positions + channel_starts)
    if positions.min() < 0:
        rows = jnp.concatenate([rows, jnp.full((1, batch_size), padding_value, rows.dtype)])
    return gather_unchecked(rows, indices.ravel()).reshape(window.tap_count, channel_count, -1)


def count_padding_outputs(window: Window, batch_size: int) -> int:
    """Return the number of output positions, 0 or 1, to append so that the rows of patches do not alias in the cache.

    Args:
        window: The geometry of the patches.
        batch_size: The number of samples.
    """
    output_count = math.prod(window.output_shape)
    return int(output_count >= _MIN_PADDED_OUTPUT_COUNT and output_count * batch_size % _ALIASING_FLOAT_COUNT == 0)


def gather_unchecked(array: Array, indices: np.ndarray) -> Array:
    """Return `array[indices]` with no bounds checks, as a separate kernel.

    Args:
        array: The source.
        indices: Indices into its first axis, all non-negative and in bounds.
    """
    return call_unfused(
        lambda array: array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False), array
    )


def to_channels_last(outputs: Float[Array, "channels columns"], spatial_shape: Shape) -> Maps:
    """Return a matrix with the batch last as feature maps in Flax's layout.

    Args:
        outputs: One row for each channel.
        spatial_shape: The shape of one feature map.
    """
    return swap_batch_and_channels(outputs.reshape(len(outputs), *spatial_shape, -1))
