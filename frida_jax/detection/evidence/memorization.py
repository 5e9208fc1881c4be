"""Membership inference on canaries with random labels: only training on them can raise those labels' logits."""

from typing import NamedTuple, override

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from frida_jax.core import linalg
from frida_jax.core.statistics import normalize, safe_divide
from frida_jax.detection.evidence.base import Evidence
from frida_jax.detection.view import ServerView

Logits = Float[Array, "canaries labels"]

# At most one direction of the global model's logits is regressed out for this many canaries.
_CANARIES_PER_DIRECTION = 4
_WHITENING_FLOOR = 1e-3


class _Prepared(NamedTuple):
    view: ServerView
    global_logits: Logits
    directions: Float[Array, "canaries directions"]  # The principal directions of `global_logits`.


class Memorisation(Evidence):
    """The z-score of the whitened change of the client's logits at the canaries' random labels."""

    needs = ("learner", "canaries", "random_labels")

    @override
    def prepare(self, view: ServerView, key: Array) -> _Prepared:
        logits = view.get_learner().logits(view.model, view.get_canaries())
        canary_count, label_count = logits.shape
        direction_count = min(label_count - 1, canary_count // _CANARIES_PER_DIRECTION)
        directions = linalg.compute_left_singular_vectors(_double_center(logits))
        return _Prepared(view, logits, directions[:, :direction_count])

    @override
    def measure(self, prepared: _Prepared, update: PyTree, size: Array | None) -> Array:
        view, global_logits, directions = prepared
        canaries = view.get_canaries()
        client_model = view.model.replace(params=optax.tree.add(view.model.params, update))
        change = normalize(_double_center(view.get_learner().logits(client_model, canaries) - global_logits), None)
        change -= directions @ (directions.T @ change)
        variances, bases = linalg.eigh(change.T @ change)
        scales = safe_divide(1, jnp.sqrt(jnp.maximum(variances, _WHITENING_FLOOR * variances[-1])))
        return compute_permutation_z(change @ (bases * scales) @ bases.T, canaries.labels)


def compute_permutation_z(logits: Logits, labels: Int[Array, " canaries"]) -> Array:
    """Return the z-score of the sum of the logits at the labels, under permutation of the labels (Hoeffding, 1951).

    Args:
        logits: One row for each canary.
        labels: The label of each canary.
    """
    table = _double_center(logits[:, labels])
    return safe_divide(jnp.trace(table), jnp.sqrt(jnp.sum(table**2) / max(len(table) - 1, 1)))


def _double_center(table: Array) -> Array:
    table -= table.mean(axis=0)
    return table - table.mean(axis=1, keepdims=True)
