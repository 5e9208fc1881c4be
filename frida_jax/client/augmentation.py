"""Random shifts and horizontal flips: the standard augmentation of small images."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from frida_jax.core.errors import InputError
from frida_jax.core.keys import to_unrolled_key
from frida_jax.data.samples import Samples


def augment_batch(batch: Samples, probability: ArrayLike, key: Array) -> Samples:
    """Shift randomly selected images by up to an eighth of each side, repeating the edge, and mirror half of them.

    Args:
        batch: Images of shape (height, width, channels).
        probability: The probability that an image is selected.
        key: The random key.

    Raises:
        InputError: If the samples are not images.
    """
    if batch.values.ndim != 4:
        raise InputError(
            f"train.augment needs images of shape (height, width, channels), got shape {batch.values.shape[1:]}"
        )
    image_count, height, width, _ = batch.values.shape
    draws = jax.random.uniform(to_unrolled_key(key), (4, image_count, 1))
    selection_draws, mirror_draws, row_draws, column_draws = draws

    def shift_indices(indices: Array, shift_draws: Array, length: int) -> Array:
        max_shift = length // 8
        shifts = jnp.floor(shift_draws * (2 * max_shift + 1)).astype(jnp.int32) - max_shift
        return jnp.where(selection_draws < probability, jnp.clip(indices + shifts, 0, length - 1), jnp.arange(length))

    rows = shift_indices(jnp.arange(height), row_draws, height)
    columns = jnp.where(mirror_draws < 0.5, jnp.arange(width)[::-1], jnp.arange(width))
    columns = shift_indices(columns, column_draws, width)
    images = jnp.arange(image_count)
    return batch.replace(values=batch.values[images[:, None, None], rows[:, :, None], columns[:, None]])
