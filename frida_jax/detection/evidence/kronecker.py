"""The probe: a residual's energy along the directions in which other updates vary.

With `A` and `B` the row and column covariances of those updates, the probe is `Σ A_ij B_kl R_ik R_jl` over `i ≠ j`,
and in a wide block also over `k ≠ l`. Its mean is 0 for independent noise, and for noise of low rank. So noise that is
added to an update leaves the update's own value unbiased, and only widens its confidence interval.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from frida_jax.core.statistics import normalize, safe_divide
from frida_jax.detection.evidence.kernel_blocks import Block
from frida_jax.detection.evidence.sketch import MAX_NARROW_COLUMNS
from frida_jax.detection.evidence.statistics import Excess, zero_diagonal

# Covariances become correlations, with this fraction of the mean variance added to each variance.
_VARIANCE_FLOOR = 0.1


class Covariances(NamedTuple):
    """The uncentered covariances of a block `R`, or sums of them.

    Attributes:
        rows: `R · Rᵀ`.
        columns: `Rᵀ · R`.
    """

    rows: Float[Array, "*batch rows rows"]
    columns: Float[Array, "*batch columns columns"]

    @classmethod
    def from_blocks(cls, blocks: Float[Array, "*batch rows columns"]) -> Self:
        """Return the covariances of each block, scaled to a norm of 1 so that no client outweighs the others.

        Args:
            blocks: Blocks with any batch axes.
        """
        blocks = normalize(jax.lax.collapse(blocks, -2)).reshape(blocks.shape)
        return cls(blocks @ blocks.mT, blocks.mT @ blocks)


class ProbeValue(NamedTuple):
    """The probe of a block, and its variances under the null hypothesis.

    Attributes:
        signal: The probe's value.
        row_variance: Its variance when the signs of the rows are flipped at random.
        column_variance: The same for the columns. In a narrow block it equals `row_variance`.
    """

    signal: Array
    row_variance: Array
    column_variance: Array

    @property
    def mean_variance(self) -> Array:
        """The mean of both variances, which the z-scores use."""
        return (self.row_variance + self.column_variance) / 2

    @property
    def max_variance(self) -> Array:
        """The larger of both variances, which the confidence bounds use."""
        return jnp.maximum(self.row_variance, self.column_variance)


class KroneckerProbe(NamedTuple):
    """The weights of the probe for one block, each with a norm of 1.

    Attributes:
        rows: `A`, with a zero diagonal.
        columns: `B`, with a zero diagonal in a wide block.
    """

    rows: Float[Array, "rows rows"]
    columns: Float[Array, "columns columns"]

    @classmethod
    def from_covariances(cls, covariances: Covariances) -> Self:
        """Return the probe whose weights are the correlations of some updates.

        Args:
            covariances: The sum of those updates' covariances.
        """
        rows, columns = map(_to_correlations, covariances)
        # A few columns have too few pairs to carry evidence without their diagonal.
        columns = columns if len(columns) <= MAX_NARROW_COLUMNS else zero_diagonal(columns)
        return cls(normalize(zero_diagonal(rows), None), normalize(columns, None))

    def apply(self, block: Block) -> Block:
        """Return `A · R · B`, whose inner product with `R` is the probe.

        Args:
            block: `R`.
        """
        return self.rows @ block @ self.columns

    def measure(self, block: Block) -> ProbeValue:
        """Return the probe of a block, with its variances.

        Args:
            block: A residual `R`.
        """
        row_terms = self.rows * (block @ self.columns @ block.T)
        row_variance = 2 * jnp.sum(row_terms**2)
        if len(self.columns) <= MAX_NARROW_COLUMNS:
            return ProbeValue(row_terms.sum(), row_variance, row_variance)
        column_terms = self.columns * (block.T @ self.rows @ block)
        return ProbeValue(row_terms.sum(), row_variance, 2 * jnp.sum(column_terms**2))

    def measure_sides(self, covariances: Covariances) -> Excess:
        """Return how far a block agrees with the weights: one entry for its rows, and one for its columns.

        Args:
            covariances: The covariances of that block.
        """
        terms = [zero_diagonal(weights) * side for weights, side in zip(self, covariances, strict=True)]
        return Excess(jnp.stack([side.sum() for side in terms]), jnp.stack([2 * jnp.sum(side**2) for side in terms]))


def _to_correlations(covariance: Array) -> Array:
    variances = jnp.maximum(covariance.diagonal(), 0)
    scales = safe_divide(1, jnp.sqrt(variances + _VARIANCE_FLOOR * variances.mean()))
    return covariance * jnp.outer(scales, scales)
