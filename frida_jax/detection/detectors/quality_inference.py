"""Quality inference (Pejó and Biczók, 2023): credits a round's participants with the global model's improvement."""

from typing import Literal, NamedTuple, override

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from frida_jax.core import trees
from frida_jax.core.options import option
from frida_jax.core.statistics import safe_divide
from frida_jax.detection.detector import Detector
from frida_jax.detection.rules import AtMost, ClientMask, Rule, Scores
from frida_jax.detection.view import ServerView

# A client that does not return within this many rounds loses the rewards of its last two rounds.
_HISTORY_LENGTH = 4_096
_MIN_VARIANCE = 1e-6  # Scores are integers, so a smaller variance is rounding error.


class _RoundHistory(NamedTuple):
    """The shared memory. Here and below, the field names are paths in stored checkpoints."""

    round_count: Int[Array, ""]  # The current round's number, counted from the first one observed.
    quality: Float[Array, ""]  # Of the model that the current round started from.
    improvement: Float[Array, ""]  # In the round before it.
    rewards: Int[Array, " history"]  # What each participant of a round earned, at its number modulo the length.


class _Accounts(NamedTuple):
    """Each client's memory.

    A round's reward is final two rounds later, when its participants may be outside the cohort. Each client therefore
    collects its rewards when it returns.
    """

    settled: Int[Array, " clients"]  # The sum of the rewards of all its rounds but the last two.
    open_rounds: Int[Array, "clients 2"]  # The numbers of those two, the later one last, or 0.
    scores: Float[Array, " clients"]  # Its score in its last round.


class _Moments(NamedTuple):
    """The moments of `_Accounts.scores` over all clients seen so far, including those outside the cohort."""

    client_count: Float[Array, ""]
    mean: Float[Array, ""]
    squared_deviation_sum: Float[Array, ""]


class _Memory(NamedTuple):
    history: _RoundHistory
    accounts: _Accounts
    moments: _Moments


class _QualityScores(NamedTuple):
    scores: Scores
    z_scores: Scores


class QualityInference(Detector):
    """The sum of ±1 rewards for the global model's improvement in a client's rounds (Pejó and Biczók, 2023).

    It reads no update. If a round improves the model more than the round before it, its participants get +1 and those
    of the round before get −1. If it makes the model worse, its participants get −1. The threshold is on the signed
    z-score among all clients' latest scores.
    """

    needs = ("learner", "samples")
    accepts_aggregate = True
    rule: Rule = struct.field(default=AtMost(-1.0), kw_only=True)
    metric: Literal["accuracy", "loss"] = option("accuracy", "what must improve on the server's samples")

    @override
    def init_memory(self, view: ServerView, clients: int) -> _Memory:
        zero = jnp.zeros(())
        return _Memory(
            _RoundHistory(jnp.zeros((), jnp.int32), zero, zero, jnp.zeros(_HISTORY_LENGTH, jnp.int32)),
            _Accounts(jnp.zeros(clients, jnp.int32), jnp.zeros((clients, 2), jnp.int32), jnp.zeros(clients)),
            _Moments(zero, zero, zero),
        )

    @override
    def prepare(self, view: ServerView, key: Array) -> _Memory:
        learner, samples = view.get_learner(), view.get_samples()
        if self.metric == "accuracy":  # A count, so that rounding breaks no tie between two improvements.
            quality = jnp.sum(learner.logits(view.model, samples).argmax(axis=1) == samples.labels, dtype=jnp.float32)
        else:
            quality = -learner.losses(view.model, samples).sum()
        return view.memory._replace(history=_reward_last_round(view.memory.history, quality))

    @override
    def measure(self, prepared: _Memory, update: PyTree, size: Array | None) -> None:
        return None

    @override
    def review(self, prepared: _Memory, features: None, present: ClientMask) -> tuple[_Memory, _QualityScores]:
        history, accounts, moments = prepared
        is_stored = (accounts.open_rounds > 0) & (history.round_count - accounts.open_rounds <= _HISTORY_LENGTH)
        rewards = jnp.where(is_stored, history.rewards[accounts.open_rounds % _HISTORY_LENGTH], 0)
        scores = (accounts.settled + rewards.sum(axis=1)).astype(jnp.float32)
        open_rounds = jnp.column_stack([accounts.open_rounds[:, 1], jnp.full(len(present), history.round_count)])

        moments = _replace_scores(moments, accounts, scores, present)
        variance = safe_divide(moments.squared_deviation_sum, moments.client_count)
        z_scores = (scores - moments.mean) / jnp.sqrt(jnp.maximum(variance, _MIN_VARIANCE))
        accounts = trees.select(present, _Accounts(accounts.settled + rewards[:, 0], open_rounds, scores), accounts)
        return _Memory(history, accounts, moments), _QualityScores(scores, z_scores)

    @override
    def score(self, state: None, features: _QualityScores, present: ClientMask, key: Array) -> tuple[None, Scores]:
        return state, features.scores

    @override
    def statistic(self, scores: Scores, features: _QualityScores, view: ServerView) -> Scores:
        return features.z_scores


def _reward_last_round(history: _RoundHistory, quality: Array) -> _RoundHistory:
    """Return the history for a new round, given the quality of the model that the last round produced."""
    last_round, improvement = history.round_count, quality - history.quality
    has_accelerated = ((last_round > 1) & (improvement > history.improvement)).astype(jnp.int32)
    has_worsened = (last_round > 0) & (improvement < 0)
    rewards = history.rewards.at[last_round % _HISTORY_LENGTH].set(has_accelerated - has_worsened)
    rewards = rewards.at[(last_round - 1) % _HISTORY_LENGTH].add(-has_accelerated)
    return _RoundHistory(last_round + 1, quality, improvement, rewards)


def _replace_scores(moments: _Moments, accounts: _Accounts, scores: Scores, present: ClientMask) -> _Moments:
    """Return the moments with the present clients' stored scores replaced by `scores`."""
    is_known = accounts.open_rounds[:, 1] > 0
    client_count = moments.client_count + jnp.sum(present & ~is_known)
    old_deviations = jnp.where(present & is_known, accounts.scores - moments.mean, 0)
    new_deviations = jnp.where(present, scores - moments.mean, 0)
    shift = safe_divide(jnp.sum(new_deviations - old_deviations), client_count)
    change = jnp.sum(new_deviations**2 - old_deviations**2) - client_count * shift**2
    return _Moments(client_count, moments.mean + shift, moments.squared_deviation_sum + change)
