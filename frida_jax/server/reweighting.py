"""Policies that choose each update's weight, and the published defenses of that kind."""

from typing import ClassVar, NamedTuple, override

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from frida_jax.core import trees
from frida_jax.core.errors import InputError
from frida_jax.core.options import option
from frida_jax.core.statistics import normalize, safe_divide
from frida_jax.detection.pipeline import Verdict
from frida_jax.detection.rules import ClientMask, Scores
from frida_jax.detection.view import ServerView
from frida_jax.server.aggregators import CohortUpdates, UpdateMatrix
from frida_jax.server.policy import Aggregate, Policy


class Weighing(NamedTuple):
    """What a `Reweighting` policy decides in a round.

    Attributes:
        weights: The global update is the sum of the updates, weighted by these.
        trust: Stored as the score of a detector with the policy's name. A low value indicates a free-rider.
        flagged: Stored as that detector's flags.
    """

    weights: Scores
    trust: Scores
    flagged: Bool[Array, " clients"]


class Reweighting(Policy):
    """A policy that chooses the weights from the flattened updates, which a round then holds all at once."""

    has_verdict: ClassVar[bool] = True

    def weigh(
        self, state: PyTree, updates: UpdateMatrix, sizes: Int[Array, " clients"], present: ClientMask
    ) -> tuple[PyTree, Weighing]:
        """Return the new state and the round's weights.

        Args:
            state: What `review` returned.
            updates: A row for each client. An absent client's is zeros.
            sizes: Each client's sample count.
            present: Which clients sent a valid update.
        """
        raise NotImplementedError(f"{type(self).__name__} must define weigh(self, state, updates, sizes, present)")

    @override
    def retain_update(self, update: PyTree) -> Float[Array, " parameters"]:
        return ravel_pytree(update)[0]

    @override
    def aggregate(self, state: PyTree, updates: CohortUpdates, view: ServerView) -> Aggregate:
        present = updates.present
        state, (weights, trust, flagged) = self.weigh(state, updates.stacked, updates.sizes, present)
        for name, values in {"weights": weights, "trust": trust, "flagged": flagged}.items():
            if jnp.shape(values) != present.shape:
                raise InputError(f"Weighing.{name} must have shape {present.shape}, got {jnp.shape(values)}")
        _, unflatten = ravel_pytree(updates.mean)
        trust = jnp.where(present, trust, jnp.nan)
        return Aggregate(state, unflatten(weights @ updates.stacked), Verdict(trust, -trust, flagged & present))


class _RFFLState(NamedTuple):
    reputation: Scores
    removed: Bool[Array, " clients"]
    rounds: Array  # The number of finished rounds.


class RFFL(Reweighting):
    """Weights clipped updates by a reputation: a moving average of their cosine with the aggregate (Xu and Lyu, 2021).

    A client whose reputation is under a third of the mean is flagged, and after the warm-up it is evicted.
    """

    clip: float = option(0.15, "maximum norm of an update; the authors use 0.5 for MNIST", above=0)
    inertia: float = option(0.95, "decay factor of the reputation in each round", at_least=0, below=1)
    warm_up: int = option(10, "number of rounds before any client is evicted", at_least=0)

    @override
    def init(self, parameters: int, clients: int) -> _RFFLState:
        return _RFFLState(
            reputation=jnp.zeros(clients), removed=jnp.zeros(clients, bool), rounds=jnp.zeros((), jnp.int32)
        )

    @override
    def evicted(self, state: _RFFLState) -> Bool[Array, " clients"]:
        return state.removed

    @override
    def weigh(
        self, state: _RFFLState, updates: UpdateMatrix, sizes: Array, present: ClientMask
    ) -> tuple[_RFFLState, Weighing]:
        present_reputation = present * state.reputation
        # Sample counts are the weights until the present clients have a reputation.
        fractions = _normalize_sum(jnp.where(present_reputation.sum() > 0, present_reputation, present * sizes))
        weights = fractions * jnp.minimum(1, self.clip / jnp.linalg.norm(updates, axis=1))
        cosines = normalize(updates) @ normalize(weights @ updates)
        moving_average = self.inertia * state.reputation + (1 - self.inertia) * cosines
        reputation = _normalize_sum(jnp.where(present, moving_average, state.reputation))
        active_count = jnp.sum(~state.removed)
        flagged = present & (reputation < 1 / (3 * active_count))
        removed = state.removed | (flagged & (state.rounds >= self.warm_up))
        state = _RFFLState(reputation=_normalize_sum(reputation * ~removed), removed=removed, rounds=state.rounds + 1)
        return state, Weighing(weights=weights, trust=reputation, flagged=flagged)


class FoolsGold(Reweighting):
    """Lowers the weights of clients whose summed updates resemble each other (Fung et al., 2020).

    The authors define no flags, and a weight of 0 is common among honest clients. So the score is the distance that
    the weight comes from: 1 minus the largest cosine with another client. The state is each client's summed updates.
    """

    confidence: float = option(1.0, "κ, the slope of the logit", above=0)
    threshold: float = option(0.15, "maximum distance that is flagged", at_least=0)

    @override
    def init(self, parameters: int, clients: int) -> UpdateMatrix:
        return jnp.zeros((clients, parameters))

    @override
    def weigh(
        self, state: UpdateMatrix, updates: UpdateMatrix, sizes: Array, present: ClientMask
    ) -> tuple[UpdateMatrix, Weighing]:
        sums = state + updates
        weights, distances = _compute_fools_gold(sums, present, self.confidence)
        return sums, _make_weighing(weights, distances, self.threshold)


class _ViceroyState(NamedTuple):
    sums: UpdateMatrix
    reputation: Scores


class Viceroy(Reweighting):
    """Interpolates FoolsGold on a decaying sum and on the update, by how well the two agreed (Lewis et al., 2023).

    A client's reputation, in [0, 1], is the coefficient of the sum's result. It rises in a round in which the weights
    from the earlier sum and from the update differ by less than 1/2, and falls if they differ by more.
    """

    confidence: float = option(1.0, "κ, the slope of the logit", above=0)
    threshold: float = option(0.02, "maximum distance that is flagged", at_least=0)
    fading: float = option(0.525, "ω, the decay factor of the sum in each round", at_least=0, at_most=1)
    reputation_step: float = option(0.2, "β, the maximum change of the reputation in two rounds", at_least=0)

    @override
    def init(self, parameters: int, clients: int) -> _ViceroyState:
        return _ViceroyState(sums=jnp.zeros((clients, parameters)), reputation=jnp.ones(clients))

    @override
    def weigh(
        self, state: _ViceroyState, updates: UpdateMatrix, sizes: Array, present: ClientMask
    ) -> tuple[_ViceroyState, Weighing]:
        sums = trees.select(present, self.fading * state.sums + updates, state.sums)
        from_old_sums = _compute_fools_gold(state.sums, present, self.confidence)
        from_updates = _compute_fools_gold(updates, present, self.confidence)
        from_new_sums = _compute_fools_gold(sums, present, self.confidence)
        step = self.reputation_step / 2 * (1 - 2 * jnp.abs(from_old_sums[0] - from_updates[0]))
        reputation = jnp.clip(state.reputation + step * (present & state.sums.any(axis=1)), 0, 1)
        weights, distances = reputation * from_new_sums + (1 - reputation) * from_updates
        return _ViceroyState(sums, reputation), _make_weighing(weights, distances, self.threshold)


def _compute_fools_gold(vectors: UpdateMatrix, present: ClientMask, confidence: ArrayLike) -> Float[Array, "2 clients"]:
    """Return FoolsGold's unnormalized weights in row 0, and the distances that they come from in row 1."""
    directions = normalize(trees.select(present, vectors, 0.0))
    cosines = jnp.where(jnp.eye(len(present), dtype=bool), 0, directions @ directions.T)
    max_cosines = cosines.max(axis=1) + 1e-5
    # The paper's "pardoning": scale down a client's cosine with a client that has a higher maximum cosine.
    cosines *= jnp.minimum(1, max_cosines[:, None] / max_cosines)
    distances = present * jnp.clip(1 - cosines.max(axis=1), 0, 1)
    relative_distances = safe_divide(distances, distances.max())
    relative_distances = jnp.where(relative_distances >= 1, 0.99, relative_distances)
    logits = jnp.log(relative_distances / (1 - relative_distances) + 1e-5)
    return jnp.stack([jnp.clip(confidence * (logits + 0.5), 0, 1), distances])


def _make_weighing(weights: Scores, distances: Scores, threshold: ArrayLike) -> Weighing:
    return Weighing(weights=_normalize_sum(weights), trust=distances, flagged=distances <= threshold)


def _normalize_sum(values: Scores) -> Scores:
    return safe_divide(values, jnp.abs(values.sum()))
