"""Clipping, noise, sparsification and quantization, which an honest client may apply to its update."""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, PyTree

from frida_jax.core import trees
from frida_jax.core.options import option
from frida_jax.core.statistics import safe_divide

_MAGNITUDE_BIT_COUNT = 31  # Of a float32.


class UploadSettings(struct.PyTreeNode):
    """Privacy and compression, applied to the parameters' update in this order. null omits a step."""

    clip: float | None = option(None, "the maximum norm of an update", traced=True, above=0)
    noise_std: float | None = option(None, "std of the Gaussian noise on each entry", traced=True, at_least=0)
    noise_ratio: float | None = option(None, "norm of Gaussian noise, in norms of the update", traced=True, at_least=0)
    top_k: float | None = option(None, "fraction of the entries that are sent", traced=True, above=0, at_most=1)
    bits: int | None = option(
        None, "bits per entry, scaled to each tensor's largest", traced=True, at_least=2, at_most=32
    )

    def apply(self, update: PyTree, key: Array) -> PyTree:
        """Return `update` as the server receives it.

        Args:
            update: The change of the parameters.
            key: The random key for the noise.
        """
        if self.clip is not None:
            update = trees.scale(jnp.minimum(1, self.clip / optax.tree.norm(update)), update)
        if self.noise_std is not None or self.noise_ratio is not None:
            update = self._add_noise(update, key)
        if self.top_k is not None:
            update = keep_largest_entries(update, self.top_k)
        if self.bits is not None:
            update = jax.tree.map(self._quantize_leaf, update)
        return update

    def _add_noise(self, update: PyTree, key: Array) -> PyTree:
        absolute_std = 0 if self.noise_std is None else self.noise_std
        ratio = 0 if self.noise_ratio is None else self.noise_ratio
        std = jnp.hypot(absolute_std, ratio * optax.tree.norm(update) / optax.tree.size(update) ** 0.5)
        return optax.tree.add(update, trees.scale(std, trees.random_like(key, update)))

    def _quantize_leaf(self, leaf: Array) -> Array:
        step_size = jnp.abs(leaf).max() / (jnp.exp2(jnp.float32(self.bits) - 1) - 1)
        return step_size * jnp.round(safe_divide(leaf, step_size))


def keep_largest_entries(tree: PyTree, fraction: ArrayLike) -> PyTree:
    """Return `tree` with zeros in place of all but its entries of largest magnitude, over all leaves together.

    Args:
        tree: Arrays of float32.
        fraction: The fraction of entries to retain. At least one is retained, and so are ties with the smallest.
    """
    # Positive floats are ordered as their bit patterns are, so the threshold can be found bit by bit, with no sort.
    magnitudes = jax.tree.map(lambda leaf: jax.lax.bitcast_convert_type(jnp.abs(leaf), jnp.int32), tree)
    target_count = jnp.maximum(jnp.round(jnp.multiply(fraction, float(optax.tree.size(tree)))), 1)

    def refine_threshold(step: Array, threshold: Array) -> Array:
        candidate = threshold | (1 << (_MAGNITUDE_BIT_COUNT - 1 - step))
        retained_count = trees.sum_entries(lambda leaf: leaf >= candidate, magnitudes)
        return jnp.where(retained_count >= target_count, candidate, threshold)

    step_count = jnp.where(jnp.less(fraction, 1), _MAGNITUDE_BIT_COUNT, 0)
    threshold = jax.lax.fori_loop(0, step_count, refine_threshold, jnp.int32(0))
    return jax.tree.map(lambda leaf, magnitude: jnp.where(magnitude >= threshold, leaf, 0), tree, magnitudes)
