"""Recognizes uniform noise, which can be too strong for the probe to bound what it hides.

Privacy noise has tails, and hides a small update well. Uniform noise has edges, which any update under it would blur.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from frida_jax.core.statistics import safe_divide

_MAX_ENTRIES_PER_TENSOR = 2**15
_MAX_ENTRY_COUNT = 2**19
_MIN_ENTRY_COUNT = 2**10
_UNIFORM_KURTOSIS = 1.8
# For n uniform entries, times √n: the standard errors of their kurtosis, and of the logarithm of their std.
_KURTOSIS_ERROR = 1.15
_STD_ERROR = 0.45
_CONFIDENCE_Z = 4.0
# An update whose entries have the std s takes the largest entries at least this many s past the edges.
_EDGE_SHIFT = 2.0


class EntrySpread(NamedTuple):
    """The distribution of an update's entries.

    Attributes:
        std: Their standard deviation.
        density: The fraction of them that are not 0.
        hidden_std: An upper bound on the std of an update under the noise. Infinite unless the entries are uniform.
    """

    std: Array
    density: Array
    hidden_std: Array


def measure_entry_spread(update: PyTree) -> EntrySpread:
    """Return the distribution of the leading entries of each tensor.

    Args:
        update: One client's change of the parameters.
    """
    leaves = jax.tree.leaves(update)
    limit = min(_MAX_ENTRIES_PER_TENSOR, _MAX_ENTRY_COUNT // len(leaves) + 1)
    entries = jnp.concatenate([leaf.ravel()[:limit].astype(jnp.float32) for leaf in leaves])
    std = entries.std()
    root_count = len(entries) ** 0.5
    standardized = safe_divide(entries - entries.mean(), std)
    # The half width of the entries' range, over that of a uniform distribution with their std, less 1.
    excess = jnp.ptp(standardized) / 12**0.5 - 1
    tolerance = _CONFIDENCE_Z * _STD_ERROR / root_count
    has_uniform_shape = (
        jnp.abs(jnp.mean(standardized**4) - _UNIFORM_KURTOSIS) < _CONFIDENCE_Z * _KURTOSIS_ERROR / root_count
    )
    is_uniform = has_uniform_shape & (jnp.abs(excess) < tolerance) & (len(entries) >= _MIN_ENTRY_COUNT)
    hidden_std = jnp.where(is_uniform, (excess + tolerance) * 3**0.5 * std / _EDGE_SHIFT, jnp.inf)
    return EntrySpread(std, jnp.mean(entries != 0), hidden_std)
