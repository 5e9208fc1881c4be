"""Matrix products that take XLA's fast CPU kernel, as do their gradients.

That kernel takes no transposed left operand, and is slowed by a transposed right one. Left alone, XLA folds transposes
into its products, which then run several times slower. Here each takes the order that transposes the fewest entries.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from frida_jax.core.fusion import call_unfused

Product = Float[Array, "*stack rows columns"]

# The kernel transposes its right operand about this many times as fast as XLA transposes anything else.
_PACKING_SPEEDUP = 3


@jax.custom_vjp
def multiply_matrices(left: Float[Array, "*stack rows inner"], right: Float[Array, "*stack inner columns"]) -> Product:
    """Return `left @ right`.

    Args:
        left: A matrix, or a stack of them.
        right: As many matrices, with a row for each column of `left`.
    """
    return call_unfused(jnp.matmul, left, right)


@jax.custom_vjp
def compute_column_products(
    left: Float[Array, "*stack inner rows"], right: Float[Array, "*stack inner columns"]
) -> Product:
    """Return `leftᵀ @ right`: the inner products of their columns.

    Args:
        left: A matrix, or a stack of them.
        right: As many matrices, with the same number of rows.
    """
    inner_count, row_count = left.shape[-2:]
    column_count = right.shape[-1]
    if (inner_count + row_count) * column_count < inner_count * row_count:
        return multiply_matrices(right.mT, left).mT
    return multiply_matrices(left.mT, right)


@jax.custom_vjp
def compute_row_products(
    left: Float[Array, "*stack rows inner"], right: Float[Array, "*stack columns inner"]
) -> Product:
    """Return `left @ rightᵀ`: the inner products of their rows.

    Args:
        left: A matrix, or a stack of them.
        right: As many matrices, with the same number of columns.
    """
    row_count, inner_count = left.shape[-2:]
    column_count = right.shape[-2]
    if (inner_count + _PACKING_SPEEDUP * column_count) * row_count < inner_count * column_count:
        return compute_row_products(right, left).mT
    return call_unfused(_multiply_by_transpose, left, right)


def _multiply_by_transpose(left: Array, right: Array) -> Array:
    return left @ right.mT


def _multiply_matrices_bwd(operands: tuple[Array, Array], gradient: Product) -> tuple[Array, Array]:
    left, right = operands
    return compute_row_products(gradient, right), compute_column_products(left, gradient)


def _compute_column_products_bwd(operands: tuple[Array, Array], gradient: Product) -> tuple[Array, Array]:
    left, right = operands
    return compute_row_products(right, gradient), multiply_matrices(left, gradient)


def _compute_row_products_bwd(operands: tuple[Array, Array], gradient: Product) -> tuple[Array, Array]:
    left, right = operands
    return multiply_matrices(gradient, right), compute_column_products(gradient, left)


multiply_matrices.defvjp(lambda *operands: (multiply_matrices(*operands), operands), _multiply_matrices_bwd)
compute_column_products.defvjp(
    lambda *operands: (compute_column_products(*operands), operands), _compute_column_products_bwd
)
compute_row_products.defvjp(lambda *operands: (compute_row_products(*operands), operands), _compute_row_products_bwd)
