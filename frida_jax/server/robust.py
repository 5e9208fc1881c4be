"""Aggregators that limit the influence of single clients. A round holds all of its updates at once."""

from typing import override

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from frida_jax.client.local_update import ClientDataset, train_locally
from frida_jax.core.keys import derive_key, make_key
from frida_jax.core.options import option
from frida_jax.core.statistics import normalize, safe_divide
from frida_jax.detection.rules import ClientMask, Scores
from frida_jax.detection.view import ServerView
from frida_jax.server.aggregators import Aggregator, CohortUpdates, UpdateMatrix

# Up to this many clients, comparing all pairs in one fused pass is faster than sorting.
_MAX_PAIRWISE_CLIENT_COUNT = 32
# Keeps a product such as 0.35 * 20 from being rounded down to 6 in float32.
_ROUNDING_MARGIN = 1e-3

_Vector = Float[Array, " parameters"]


class _VectorAggregator(Aggregator):
    """A stateless aggregator of flattened updates."""

    @override
    def retain_update(self, update: PyTree) -> _Vector:
        return ravel_pytree(update)[0]

    @override
    def aggregate(self, state: None, updates: CohortUpdates, view: ServerView) -> tuple[None, PyTree]:
        _, unflatten = ravel_pytree(updates.mean)
        return state, unflatten(self._combine_vectors(updates, view))

    def _combine_vectors(self, updates: CohortUpdates, view: ServerView) -> _Vector:
        raise NotImplementedError


class Median(_VectorAggregator):
    """Each parameter's median over the clients, without weights (Yin et al., 2018)."""

    @override
    def _combine_vectors(self, updates: CohortUpdates, view: ServerView) -> _Vector:
        return _compute_trimmed_mean(updates.stacked, updates.present, (updates.present.sum() - 1) // 2)


class TrimmedMean(_VectorAggregator):
    """Each parameter's unweighted mean over the clients, without its extreme values (Yin et al., 2018)."""

    fraction: float = option(0.2, "fraction of the clients cut from each end, rounded down", at_least=0, below=0.5)

    @override
    def _combine_vectors(self, updates: CohortUpdates, view: ServerView) -> _Vector:
        present_count = updates.present.sum()
        cut_count = jnp.floor(self.fraction * present_count + _ROUNDING_MARGIN).astype(int)
        return _compute_trimmed_mean(updates.stacked, updates.present, jnp.minimum(cut_count, (present_count - 1) // 2))


class Krum(_VectorAggregator):
    """The update with the least squared distance to its n - f - 2 nearest others (Blanchard et al., 2017).

    With `selected` above 1 it is Multi-Krum: the mean of that many updates, weighted by sample count.
    """

    byzantine: int | None = option(
        None, "f, the number of faulty clients to tolerate; null is the most for which n > 2f + 2", at_least=0
    )
    selected: int = option(1, "the number of updates that are averaged", at_least=1)

    @override
    def _combine_vectors(self, updates: CohortUpdates, view: ServerView) -> _Vector:
        present = updates.present
        present_count = present.sum()
        byzantine_count = jnp.maximum((present_count - 3) // 2, 0) if self.byzantine is None else self.byzantine
        neighbor_count = jnp.maximum(present_count - byzantine_count - 2, 1)
        ranks = jnp.argsort(jnp.argsort(_sum_nearest_distances(updates.stacked, present, neighbor_count)))
        weights = updates.sizes * (present & (ranks < self.selected))
        return safe_divide(weights, weights.sum()) @ updates.stacked


class FLTrust(_VectorAggregator):
    """Weights each update by its positive cosine with the server's own, and scales it to that norm (Cao et al., 2021).

    The server trains on its samples as a client would. If no cosine is positive, the model does not change.
    """

    @override
    def _combine_vectors(self, updates: CohortUpdates, view: ServerView) -> _Vector:
        key = derive_key(make_key(view.secret), "fltrust", view.round)
        samples = view.get_samples()
        server_data = ClientDataset(samples, jnp.arange(len(samples)), len(samples))
        result = train_locally(
            view.get_learner(), view.model, server_data, view.round, canaries=None, canary_epochs=0, key=key
        )
        server_update, _ = ravel_pytree(result.update.params)
        directions = normalize(updates.stacked)
        trust = updates.present * jax.nn.relu(directions @ normalize(server_update))
        return jnp.linalg.norm(server_update) * safe_divide(trust, trust.sum()) @ directions


def _compute_trimmed_mean(vectors: UpdateMatrix, present: ClientMask, cut_count: Int[Array, ""]) -> _Vector:
    """Return each column's mean over the present rows, without its `cut_count` lowest and highest values."""
    vectors = jnp.where(present[:, None], vectors, jnp.inf)
    rows = jnp.arange(len(vectors))[:, None]
    if len(vectors) > _MAX_PAIRWISE_CLIENT_COUNT:
        vectors, ranks = jnp.sort(vectors, axis=0), rows
    else:  # The row index breaks ties.
        ranks = sum(  # type: ignore[assignment]
            jnp.where(index < rows, row <= vectors, row < vectors).astype(int) for index, row in enumerate(vectors)
        )
    is_retained = (ranks >= cut_count) & (ranks < present.sum() - cut_count)
    return jnp.sum(jnp.where(is_retained, vectors, 0), axis=0) / (present.sum() - 2 * cut_count)


def _sum_nearest_distances(vectors: UpdateMatrix, present: ClientMask, neighbor_count: Int[Array, ""]) -> Scores:
    """Return each row's squared distance to its nearest present rows, summed; or infinity for an absent row."""
    products = vectors @ vectors.T
    energies = jnp.diag(products)
    distances = energies[:, None] + energies - 2 * products
    is_neighbor = present & ~jnp.eye(len(present), dtype=bool)
    nearest = jnp.sort(jnp.where(is_neighbor, distances, jnp.inf), axis=1)
    is_counted = jnp.arange(len(present)) < jnp.minimum(neighbor_count, present.sum() - 1)
    return jnp.where(present, jnp.sum(nearest, axis=1, where=is_counted), jnp.inf)
