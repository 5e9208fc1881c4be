"""Statistics that mask absent clients, and stay finite for zero norms and variances."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.scipy.special import betainc
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from frida_jax.core import trees

# Scores that differ by less than this fraction of their magnitude differ by rounding alone.
_ROUNDING_TOLERANCE = 1e-6
# z-scores are multiples of this, so that a z of exactly 1, as with two clients, never rounds to above 1.
_Z_STEP = 2.0**-16


def safe_divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Return the elementwise quotient, or 0 where the denominator is 0. The gradient is finite there too.

    Args:
        numerator: The dividend.
        denominator: The divisor, which is broadcast against it.
    """
    is_zero = jnp.equal(denominator, 0)
    return jnp.where(is_zero, 0, jnp.divide(numerator, jnp.where(is_zero, 1, denominator)))


def normalize(values: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """Return `values` scaled to an L2 norm of 1. A vector of zeros stays zeros.

    Args:
        values: The vectors.
        axis: The axes of one vector, or None to treat the whole array as one.
    """
    squared_norms = jnp.sum(values**2, axis=axis, keepdims=True)
    return values * jax.lax.rsqrt(jnp.where(squared_norms > 0, squared_norms, 1))


def compute_masked_mean(
    values: Float[Array, "clients *rest"], present: Bool[Array, " clients"]
) -> Float[Array, "*rest"]:
    """Return the mean over the present clients, or 0 if there is none.

    Args:
        values: A row for each client. An absent client's may hold NaN.
        present: Which clients to include.
    """
    return safe_divide(trees.select(present, values, 0.0).sum(axis=0), present.sum())


def compute_z_scores(scores: Float[Array, " clients"], present: Bool[Array, " clients"]) -> Float[Array, " clients"]:
    """Return |score − mean| / std, with the population standard deviation. Equal scores give 0.

    Args:
        scores: Each client's score.
        present: Which clients the mean and the standard deviation include.
    """
    max_magnitude = jnp.max(jnp.abs(scores), where=present, initial=0)
    # Subtracting one of the scores is exact for close scores, whereas subtracting their rounded mean is not.
    shifted = safe_divide(scores - scores[jnp.argmax(present)], max_magnitude)
    distances = jnp.abs(shifted - compute_masked_mean(shifted, present))
    std = jnp.sqrt(compute_masked_mean(distances**2, present))
    return jnp.where(std > _ROUNDING_TOLERANCE, jnp.round(safe_divide(distances, std) / _Z_STEP) * _Z_STEP, 0)


def compute_student_p_value(
    first: Float[Array, "*batch n"], second: Float[Array, "*batch m"]
) -> Float[Array, "*batch"]:
    """Return the two-sided p-value of Student's t-test for equal means. Two equal constant samples give 1.

    With ν = n + m − 2 degrees of freedom, it is the regularized incomplete beta function I(ν / (ν + t²); ν/2, 1/2).

    Args:
        first: One sample, on the last axis.
        second: The other sample, which is assumed to have the same variance.
    """
    n, m = first.shape[-1], second.shape[-1]
    within_squares = n * first.var(axis=-1) + m * second.var(axis=-1)
    between_squares = (first.mean(axis=-1) - second.mean(axis=-1)) ** 2 / (1 / n + 1 / m)
    # ν / (ν + t²), without a division by a variance that may be 0.
    fraction = jnp.where(between_squares > 0, safe_divide(within_squares, within_squares + between_squares), 1)
    return betainc(max(n + m - 2, 1) / 2, 0.5, fraction)


class MovingMean(struct.PyTreeNode):
    """Each client's mean over the last rounds in which it was present, or over fewer at the start.

    Attributes:
        values: Each client's window, with the newest value last. Unfilled entries are zeros.
        counts: The number of filled entries in each client's window.
    """

    values: Float[Array, "clients window *rest"]
    counts: Int[Array, " clients"]

    @classmethod
    def make_empty(cls, client_count: int, window: int, shape: tuple[int, ...] = ()) -> Self:
        """Return the state before any value is pushed.

        Args:
            client_count: The number of clients.
            window: The maximum number of values in a mean.
            shape: The shape of one value.
        """
        return cls(values=jnp.zeros((client_count, window, *shape)), counts=jnp.zeros(client_count, jnp.int32))

    def push(self, values: Float[Array, "clients *rest"], present: Bool[Array, " clients"]) -> Self:
        """Return the state with a value appended to each present client's window, and its oldest value dropped.

        Args:
            values: Each client's new value.
            present: Which clients' windows advance.
        """
        shifted = jnp.concatenate([self.values[:, 1:], values[:, None]], axis=1)
        pushed = self.replace(values=shifted, counts=jnp.minimum(self.counts + 1, shifted.shape[1]))
        return trees.select(present, pushed, self)

    def mean(self) -> Float[Array, "clients *rest"]:
        """Return the mean of each client's window, or 0 if it is empty."""
        return safe_divide(self.values.sum(axis=1).T, self.counts).T
