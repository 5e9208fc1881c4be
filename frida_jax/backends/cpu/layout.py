"""The CPU's layout of feature maps, which has the batch last."""

from typing import Any

import jax.numpy as jnp


def swap_batch_and_channels(value: Any) -> Any:
    """Return `value` with its first and last axes exchanged. XLA cancels two consecutive swaps.

    Args:
        value: An array, or a scalar, which is returned unchanged.
    """
    return jnp.swapaxes(value, 0, -1) if jnp.ndim(value) else value
