"""Tests for signs of training in a kernel's update.

A gradient is a sum of outer products of a layer's inputs and output gradients. Its entries are therefore correlated
along rows and columns, in the directions of the training samples. Each statistic here has mean 0 and a known variance
when the entries' signs are flipped at random, which leaves the distribution of independent noise unchanged.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from frida_jax.core.statistics import safe_divide
from frida_jax.detection.evidence.kernel_blocks import Block
from frida_jax.detection.evidence.subspace import normalize_rms

# Blocks have a root mean square of 1, so this is far below any true variance, and far above rounding error.
_VARIANCE_FLOOR = 1.0
_NORM_FLOOR = 0.1


class Directions(NamedTuple):
    """Orthonormal columns that span most of the variance of a layer's gradient factors.

    Attributes:
        inputs: The directions of the layer's inputs.
        outputs: The directions of its output gradients.
    """

    inputs: Float[Array, "inputs top"]
    outputs: Float[Array, "outputs top"]

    @property
    def transposed(self) -> Directions:
        """The directions of the transposed block."""
        return Directions(self.outputs, self.inputs)


class Excess(NamedTuple):
    """A test statistic whose mean under the null hypothesis is 0. Both fields add up over independent blocks.

    Attributes:
        amount: The statistic's value.
        variance: Its variance under the null hypothesis.
    """

    amount: Array
    variance: Array


def pool_z_score(excesses: Iterable[Excess]) -> Array:
    """Return the z-score of the sum of some statistics, or 0 if there are none.

    Args:
        excesses: One statistic for each kernel.
    """
    sums = (jnp.array([excess.amount.sum(), excess.variance.sum()]) for excess in excesses)
    amount, variance = sum(sums, jnp.zeros(2))
    return amount / jnp.sqrt(jnp.maximum(variance, _VARIANCE_FLOOR))


def measure_structure(block: Block) -> Excess:
    """Return `Σ R_ik R_il R_jk R_jl` over `i ≠ j` and `k ≠ l`, which is large for a block of low rank.

    Args:
        block: `R`, before its rows and columns are scaled towards equal norms.
    """
    block = block.T if block.shape[0] < block.shape[1] else block
    block = normalize_rms(_equilibrate_block(block))
    return Excess(_sum_rectangle_products(block), 4 * _sum_rectangle_products(block**2))


def measure_probe(block: Block, directions: Directions) -> Excess:
    """Return `Σ P_ab r_a r_b` over `a ≠ b`: the block's energy along the directions, without the diagonal terms.

    Args:
        block: `r` as a matrix, with a root mean square of 1.
        directions: `P` projects on the outer products of these input and output directions.
    """
    left, right = (basis @ basis.T for basis in directions)
    squares = block**2
    diagonal = jnp.outer(left.diagonal(), right.diagonal()) * squares
    energy = jnp.sum((directions.inputs.T @ block @ directions.outputs) ** 2)
    return Excess(energy - diagonal.sum(), 2 * jnp.sum(squares * (left**2 @ squares @ right**2) - diagonal**2))


def measure_alignment(blocks: list[Block], directions: list[Directions]) -> Array:
    """Return the smaller of two z-scores: that rows correlate as the inputs do, and columns as the output gradients do.

    Args:
        blocks: One block of each kernel, with a root mean square of 1.
        directions: The directions of each block.
    """
    row_z = pool_z_score(map(_measure_row_alignment, blocks, directions, strict=True))
    column_z = pool_z_score(map(_measure_column_alignment, blocks, directions, strict=True))
    return jnp.minimum(row_z, column_z)


def zero_diagonal(matrix: Array) -> Array:
    """Return the matrix with zeros on its diagonal.

    Args:
        matrix: A square matrix.
    """
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix)


def _equilibrate_block(block: Block) -> Block:
    """Scale the rows and columns towards equal norms, so that a few large ones do not decide a test."""
    for axis in (0, 1):
        squares = jnp.sum(block**2, axis=axis, keepdims=True)
        # Without a floor, the regression's fit in a row that the client left at zero would count as structure.
        block = safe_divide(block, jnp.sqrt(squares + _NORM_FLOOR * squares.mean()))
    return block


def _sum_rectangle_products(block: Block) -> Array:
    products, squares = block.T @ block, block**2
    return jnp.sum(zero_diagonal(products) ** 2) - jnp.sum(squares * (squares.sum(axis=1, keepdims=True) - squares))


def _measure_row_alignment(block: Block, directions: Directions) -> Excess:
    rows = block @ directions.outputs
    terms = zero_diagonal((rows @ rows.T) * (directions.inputs @ directions.inputs.T))
    return Excess(terms.sum(), 2 * jnp.sum(terms**2))


def _measure_column_alignment(block: Block, directions: Directions) -> Excess:
    return _measure_row_alignment(block.T, directions.transposed)
