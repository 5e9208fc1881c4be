"""Shuffled, padded batches for a number of samples that is known only at run time."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from frida_jax.core.keys import derive_key, to_unrolled_key


def draw_permutation(key: Array, size: Array | int, capacity: int) -> Int[Array, " capacity"]:
    """Return the indices below `size` in a random order, followed by the other indices below `capacity`.

    Args:
        key: The random key.
        size: The number of samples. It may be traced.
        capacity: A static upper bound on `size`. The order does not depend on it.
    """
    draws = jax.random.uniform(to_unrolled_key(key), (capacity,))
    return jnp.argsort(jnp.where(jnp.arange(capacity) < size, draws, 2))


class Batches(struct.PyTreeNode):
    """The batches of all epochs. No step is all padding: such a step would still move the momentum.

    Attributes:
        order: Each epoch's permutation of the samples, padded with index 0.
        size: The number of samples.
        key: The random key from which each step's key is derived.
    """

    order: Int[Array, "epochs max_steps_per_epoch batch"]
    size: Array | int
    key: Array

    @classmethod
    def shuffle(cls, key: Array, size: Array | int, capacity: int, batch_size: int, epochs: int) -> Self:
        """Return batches of the indices below `size`, in a new random order for each epoch.

        Args:
            key: The random key.
            size: The number of samples. It may be traced.
            capacity: A static upper bound on `size`.
            batch_size: The number of indices in a batch, with padding.
            epochs: The number of passes over the samples.
        """
        indices = jnp.arange(math.ceil(capacity / batch_size) * batch_size)

        def shuffle_epoch(epoch: Array) -> Array:
            order = draw_permutation(derive_key(key, "order", epoch), size, len(indices))
            return jnp.where(indices < size, order, 0).reshape(-1, batch_size)

        return cls(order=jax.vmap(shuffle_epoch)(jnp.arange(epochs)), size=size, key=key)

    @property
    def batch_size(self) -> int:
        """The number of indices in a batch, with padding."""
        return self.order.shape[2]

    @property
    def step_count(self) -> Array | int:
        """The number of batches in all epochs. It is traced if `size` is."""
        return len(self.order) * self._steps_per_epoch

    @property
    def max_step_count(self) -> int:
        """A static upper bound on `step_count`."""
        return self.order.shape[0] * self.order.shape[1]

    @property
    def _steps_per_epoch(self) -> Array | int:
        return (self.size + self.batch_size - 1) // self.batch_size

    def get_batch(self, step: Array) -> tuple[Int[Array, " batch"], Bool[Array, " batch"], Array]:
        """Return a step's sample indices, a mask that is false for padding, and its random key.

        Args:
            step: The index of the step, from 0 and across epochs.
        """
        epoch, batch_index = jnp.divmod(step, self._steps_per_epoch)
        sample_mask = batch_index * self.batch_size + jnp.arange(self.batch_size) < self.size
        return self.order[epoch, batch_index], sample_mask, derive_key(self.key, "step", step)
