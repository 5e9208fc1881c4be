"""What a client could send without any data: the regressors of an update, and least squares on them."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float

from frida_jax.core import linalg
from frida_jax.core.mapping import map_blocks
from frida_jax.core.statistics import safe_divide
from frida_jax.detection.evidence.sketch import Sketch, Sketcher, SketchLayout
from frida_jax.detection.view import ServerView

# A block needs this many cells for each regressor, or too little of any update would remain.
CELLS_PER_REGRESSOR = 4
# Besides the global updates: the weights, their change since the first round, a constant, and 4 entrywise functions.
FIXED_REGRESSOR_COUNT = 7
# The error of `Projector.remove`, relative to the norm of its input.
PROJECTION_ERROR = 2e-5
_FIRST_RIDGE = 1e-4
_SECOND_RIDGE = 2e-6


class _Variant(NamedTuple):
    """The coefficients of `weight · w + offset + x / (constant + linear · |x| + square · x² + root · √|x|)`.

    `w` is a global weight, and `x` its last update times `gain`, plus its standardized last update times `scaled_gain`.
    One formula serves all variants, so that it is compiled once.
    """

    weight: float = 0
    offset: float = 0
    gain: float = 0
    scaled_gain: float = 0
    constant: float = 1e-30
    linear: float = 0
    square: float = 0
    root: float = 0


# The weights, the last global update, a constant, and that update's signs, signed roots, and two saturating functions.
# With the update, the last four approximate any odd function of it, such as a threshold.
_VARIANTS = (
    _Variant(weight=1),
    _Variant(gain=1, constant=1),
    _Variant(offset=1),
    _Variant(scaled_gain=1, linear=1),
    _Variant(scaled_gain=1, root=1),
    _Variant(scaled_gain=1, constant=1, square=1),
    _Variant(scaled_gain=1, constant=9, square=1),
)


class Projector(NamedTuple):
    """Orthogonal projection on the span of one block's regressors.

    Attributes:
        basis: Nearly orthonormal rows with the same span.
        inverse_gram: The inverse of their Gram matrix plus a ridge.
    """

    basis: Float[Array, "regressors cells"]
    inverse_gram: Float[Array, "regressors regressors"]

    @classmethod
    def from_vectors(cls, vectors: Float[Array, "regressors cells"], is_used: Bool[Array, " regressors"]) -> Self:
        """Run two passes of shifted Cholesky QR, since one cannot resolve nearly parallel vectors in float32.

        Args:
            vectors: One regressor in each row.
            is_used: Which of them to include.
        """
        gram = vectors @ vectors.T
        identity = jnp.eye(len(vectors))
        scales = safe_divide(is_used, jnp.sqrt(gram.diagonal()))
        basis = (linalg.invert_cholesky(scales[:, None] * gram * scales + _FIRST_RIDGE * identity) * scales) @ vectors
        factor = linalg.invert_cholesky(basis @ basis.T + _SECOND_RIDGE * identity)
        return cls(basis, factor.T @ factor)

    @property
    def rank(self) -> Array:
        """The trace of the projection: the effective number of independent regressors."""
        return jnp.sum(1 - _SECOND_RIDGE * self.inverse_gram.diagonal())

    def project(self, blocks: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch rows columns"]:
        """Return the least-squares fit of each block.

        Args:
            blocks: Blocks with any batch axes.
        """
        coefficients = jax.lax.collapse(blocks, -2) @ self.basis.T @ self.inverse_gram
        return (coefficients @ self.basis).reshape(blocks.shape)

    def remove(self, blocks: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch rows columns"]:
        """Return the residual of each block. A second pass removes the rounding error of the first.

        Args:
            blocks: Blocks with any batch axes.
        """
        return jax.lax.fori_loop(0, 2, lambda _, residuals: residuals - self.project(residuals), blocks)


class GlobalHistory(NamedTuple):
    """The sketches of earlier broadcasts. The field names are paths in stored checkpoints.

    Attributes:
        first_weights: The first global model.
        updates: For each group of blocks, the last global updates from newest to oldest.
    """

    first_weights: Sketch
    updates: list[Float[Array, "blocks updates cells"]]

    @classmethod
    def make_empty(cls, layout: SketchLayout, length: int) -> Self:
        """Return the history before round 1.

        Args:
            layout: The layout of the sketches.
            length: The number of global updates to retain.
        """
        return cls(
            layout.make_zeros(),
            [jnp.zeros((blocks, length, rows * columns)) for blocks, rows, columns in layout.shapes],
        )

    def append(self, weights: Sketch, last_update: Sketch, is_first_round: ArrayLike) -> Self:
        """Return the history with `last_update` first, and without its oldest update.

        Args:
            weights: The sketch of the global model.
            last_update: The sketch of the last global update.
            is_first_round: Whether to store `weights` as `first_weights`.
        """
        return self._replace(
            first_weights=jax.tree.map(functools.partial(jnp.where, is_first_round), weights, self.first_weights),
            updates=jax.tree.map(
                lambda new, old: jnp.hstack([_as_rows(new[None]), old[:, :-1]]), last_update, self.updates
            ),
        )


def sketch_broadcast(sketcher: Sketcher, view: ServerView) -> tuple[Sketch, Sketch, Sketch]:
    """Return the sketches of the global weights, of the last global update, and of the other `_VARIANTS`, stacked.

    Args:
        sketcher: The run's sketcher.
        view: What the server knows in this round.
    """
    last_update = view.get_last_update()
    scales = jax.tree.map(lambda leaf: safe_divide(leaf.size**0.5, optax.tree.norm(leaf)), last_update)

    def sketch_variant(variant: _Variant) -> Sketch:
        def evaluate_formula(weights: Array, update: Array, scale: Array) -> Array:
            values = (variant.gain + variant.scaled_gain * scale) * update
            magnitudes = jnp.abs(values)
            divisor = (
                variant.constant
                + (variant.linear + variant.square * magnitudes) * magnitudes
                + variant.root * jnp.sqrt(magnitudes)
            )
            return variant.weight * weights + variant.offset + values / divisor

        return sketcher.apply(jax.tree.map(evaluate_formula, view.model.params, last_update, scales))

    variants = _Variant._make(jnp.array(_VARIANTS, jnp.float32).T)
    sketches = map_blocks(sketch_variant, variants, block_size=view.backend.get_block_size(len(_VARIANTS)))
    weights = [group[0] for group in sketches]
    update = [group[1] for group in sketches]
    functions = [group[2:] for group in sketches]
    return weights, update, functions


def make_public_projectors(
    layout: SketchLayout, history: GlobalHistory, weights: Sketch, functions: Sketch
) -> list[Projector]:
    """Return each group's projectors on all that the server has sent.

    Args:
        layout: The layout of the sketches.
        history: The earlier broadcasts, including this round's.
        weights: The sketch of the global model.
        functions: The last result of `sketch_broadcast`.
    """

    def make_group(cell_counts: np.ndarray, current: Array, first: Array, updates: Array, mapped: Array) -> Projector:
        fixed = _as_rows(jnp.concatenate([jnp.stack([current, first - current]), mapped]))
        # A small block has few regressors: the last update first, then `fixed`, then the older updates.
        fixed_count, update_count = fixed.shape[1], updates.shape[1]
        priorities = np.concatenate([[0], fixed_count + np.arange(1, update_count), 1 + np.arange(fixed_count)])
        is_used = priorities < cell_counts[:, None] // CELLS_PER_REGRESSOR
        return jax.vmap(Projector.from_vectors)(jnp.hstack([updates, fixed]), is_used)

    return list(
        map(make_group, layout.cell_counts, weights, history.first_weights, history.updates, functions, strict=True)
    )


def remove_public(projectors: list[Projector], sketch: Sketch) -> Sketch:
    """Return the public residual: what the public regressors do not explain.

    Args:
        projectors: What `make_public_projectors` returned.
        sketch: A sketch with any batch axes.
    """
    return [
        jax.vmap(Projector.remove, in_axes=(0, -3), out_axes=-3)(projector, group)
        for projector, group in zip(projectors, sketch, strict=True)
    ]


def _as_rows(group: Float[Array, "count blocks rows columns"]) -> Float[Array, "blocks count cells"]:
    return jax.lax.collapse(group, -2).swapaxes(0, 1)
