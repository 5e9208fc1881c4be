"""Recognizes the last global update with its entries permuted or rescaled, which no regression explains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from frida_jax.core.statistics import normalize

# The smallest kernels within these sizes are compared.
_KERNEL_COUNT = 2
_MIN_KERNEL_SIZE = 64
_MAX_KERNEL_SIZE = 2**16
# The number of largest entries that have to match, and their relative tolerance.
_TOP_COUNT = 16
_TOP_TOLERANCE = 1e-3
# Tiny honest steps have the signs and values of the last global update too, but they are parallel to it.
_MAX_COSINE = 0.95
# Training on one label with nonnegative inputs can repeat a sign pattern of rank 1. It has no negative 2 × 2 minor.
_MIN_NEGATIVE_MINORS = 20


class _Comparison(NamedTuple):
    has_same_values: Array
    has_same_signs: Array
    negative_minor_count: Array
    cosine: Array


def is_rearranged(update: PyTree, last_update: PyTree) -> Bool[Array, ""]:
    """Return whether the smallest kernels of `update` have the largest values, or all the signs, of `last_update`.

    Args:
        update: One client's change of the parameters.
        last_update: The last global update.
    """
    pairs = zip(jax.tree.leaves(update), jax.tree.leaves(last_update), strict=True)
    kernels = [pair for pair in pairs if pair[0].ndim > 1 and _MIN_KERNEL_SIZE <= pair[0].size <= _MAX_KERNEL_SIZE]
    kernels.sort(key=lambda pair: pair[0].size)
    comparisons = [_compare_kernels(kernel, last_kernel) for kernel, last_kernel in kernels[:_KERNEL_COUNT]]
    if not comparisons:
        return jnp.zeros((), bool)
    result = jax.tree.map(lambda *values: jnp.stack(values), *comparisons)
    is_distinct = jnp.abs(result.cosine) < _MAX_COSINE
    is_rescaled = result.has_same_signs.all() & (result.negative_minor_count.sum() >= _MIN_NEGATIVE_MINORS)
    return jnp.any(result.has_same_values & is_distinct) | (is_rescaled & jnp.any(is_distinct & (result.cosine > 0)))


def _compare_kernels(kernel: Array, last_kernel: Array) -> _Comparison:
    kernel, last_kernel = (
        normalize(leaf.reshape(-1, leaf.shape[-1]).astype(jnp.float32), None) for leaf in (kernel, last_kernel)
    )
    top, last_top = (jax.lax.top_k(jnp.abs(matrix).ravel(), _TOP_COUNT)[0] for matrix in (kernel, last_kernel))
    # Clipped or quantized entries have equal largest values, which could match by chance.
    has_distinct_top = jnp.sum(last_top[1:] < (1 - _TOP_TOLERANCE) * last_top[:-1]) >= _TOP_COUNT // 2
    signs = jnp.sign(last_kernel)
    agreement = jnp.sign(kernel) * signs
    return _Comparison(
        has_same_values=has_distinct_top & jnp.all(jnp.abs(top - last_top) <= _TOP_TOLERANCE * last_top),
        has_same_signs=jnp.all(agreement >= 0) & (2 * agreement.sum() >= jnp.abs(signs).sum()),
        negative_minor_count=jnp.sum(signs[1:, 1:] * signs[:-1, :-1] * signs[1:, :-1] * signs[:-1, 1:] < 0),
        cosine=jnp.sum(kernel * last_kernel),
    )
