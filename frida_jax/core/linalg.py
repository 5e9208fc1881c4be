"""Matrix decompositions that are safe under `vmap`.

On a CPU, JAX distributes a batch of LAPACK calls over its threads, each of which may start further BLAS threads. With
many cores that can corrupt the heap (jax-ml/jax#39292). So on a CPU these functions process a batch sequentially.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

_Square = Float[Array, "n n"]


def eigh(matrix: _Square) -> tuple[Float[Array, " n"], _Square]:
    """Return the eigenvalues in ascending order, and the eigenvectors as columns.

    Args:
        matrix: A symmetric matrix.
    """
    eigenvalues, eigenvectors = _call_sequentially(lambda matrix: tuple(jnp.linalg.eigh(matrix)), matrix)
    return eigenvalues, eigenvectors


def cholesky(matrix: _Square) -> _Square:
    """Return the lower triangular L with L·Lᵀ = `matrix`.

    Args:
        matrix: A symmetric positive definite matrix.
    """
    return _call_sequentially(lambda matrix: jnp.linalg.cholesky(matrix), matrix)


def cholesky_solve(factor: _Square, values: Float[Array, "n *columns"]) -> Float[Array, "n *columns"]:
    """Return the solution X of L·Lᵀ·X = `values`.

    Args:
        factor: L, as `cholesky` returns it.
        values: The right-hand side.
    """
    return _call_sequentially(lambda factor, values: jax.scipy.linalg.cho_solve((factor, True), values), factor, values)


def invert_cholesky(matrix: _Square) -> _Square:
    """Return L⁻¹ for the lower triangular L with L·Lᵀ = `matrix`.

    Args:
        matrix: A symmetric positive definite matrix.
    """

    def invert_factor(matrix: _Square) -> _Square:
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix), jnp.eye(len(matrix)), lower=True)

    return _call_sequentially(invert_factor, matrix)


def orthonormalize(columns: Float[Array, "m n"]) -> Float[Array, "m k"]:
    """Return Q of the reduced QR decomposition: k = min(m, n) orthonormal columns.

    Args:
        columns: The vectors to orthonormalize.
    """
    return _call_sequentially(lambda columns: jnp.linalg.qr(columns)[0], columns)


def compute_left_singular_vectors(matrix: Float[Array, "m n"]) -> Float[Array, "m k"]:
    """Return U of the reduced singular value decomposition: k = min(m, n) columns, by descending singular value.

    Args:
        matrix: The matrix to decompose.
    """
    return _call_sequentially(lambda matrix: jnp.linalg.svd(matrix, full_matrices=False)[0], matrix)


def _call_sequentially[Result](function: Callable[..., Result], *matrices: Array) -> Result:
    """Call `function` so that on a CPU an enclosing `vmap` becomes a loop."""
    return jax.lax.platform_dependent(*matrices, cpu=sequential_vmap(function), default=function)
