"""Gathers the z-scores of each client's own canaries over rounds, and flags only on positive evidence.

A round's z-score is standard normal for a client that ignores its canaries. The test is Page's CUSUM of the log
likelihood ratio between that and a mean of m, where m is a fraction of a lower bound on the peers' mean. While no
peer shows training, m is 0 and nobody comes closer to a flag.
"""

from typing import NamedTuple, override

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from frida_jax.core import trees
from frida_jax.core.statistics import safe_divide
from frida_jax.detection.evidence.memorization import Memorisation
from frida_jax.detection.rules import ClientMask, Scores
from frida_jax.detection.view import ServerView

THRESHOLD = 2.33
_PASS_Z = 3.09
# The likelihood ratio drifts towards a flag for a client with less than half of this fraction of the peers' mean.
_ALTERNATIVE_FRACTION = 0.6
_FLAG_LOG_RATIO = 7.0
# It bounds how many rounds of training it takes to clear a flagged client.
_MAX_LOG_RATIO = 3 * _FLAG_LOG_RATIO
_CLIENT_DECAY = 0.98
_PEER_DECAY = 0.8
_BOUND_Z = 2.0
# The peers' earlier rounds are discarded if their signal falls below this fraction, as with misrouted canaries.
_COLLAPSE_FRACTION = 0.5


class _DecayedSum(NamedTuple):
    """A weighted sum of values of variance 1, with the sum of the weights and of their squares."""

    total: Array
    weight: Array
    variance: Array

    def add(self, total: Array, count: Array, decay: Array | float) -> _DecayedSum:
        return _DecayedSum(decay * self.total + total, decay * self.weight + count, decay**2 * self.variance + count)

    @property
    def z_score(self) -> Array:
        return safe_divide(self.total, jnp.sqrt(self.variance))

    def bound_mean(self, z: float) -> Array:
        return safe_divide(self.total + z * jnp.sqrt(self.variance), self.weight)


class SequentialState(NamedTuple):
    """The field names are paths in stored checkpoints.

    Attributes:
        overall: Each client's z-scores.
        recent: Those since its `log_ratio` was last 0.
        log_ratio: Its CUSUM statistic.
        peers: The z-scores of the clients whose earlier rounds showed training.
    """

    overall: _DecayedSum
    recent: _DecayedSum
    log_ratio: Scores
    peers: _DecayedSum


class SequentialMemorization(Memorisation):
    """Each client's accumulated z-score: at most `THRESHOLD` for a flag, above it for a pass, and otherwise NaN."""

    accepts_aggregate = True

    @override
    def init_memory(self, view: ServerView, clients: int) -> SequentialState:
        return init_test(clients)

    @override
    def measure(self, prepared: PyTree, update: PyTree, size: Array | None) -> Float[Array, " 2"]:
        # Only in an aggregate does a client's signal depend on its weight.
        weight = size if size is not None and prepared.view.secure_aggregation else 1
        return jnp.array([super().measure(prepared, update, size), weight])

    @override
    def review(self, prepared: PyTree, features: Array, present: ClientMask) -> tuple[SequentialState, Scores]:
        z_scores, weights = features.T
        return update_test(prepared.view.memory, z_scores, weights, present & jnp.isfinite(z_scores))


def init_test(client_count: int) -> SequentialState:
    """Return the state before round 1.

    Args:
        client_count: The number of clients.
    """
    zeros, zero = jnp.zeros(client_count), jnp.zeros(())
    client_sum = _DecayedSum(zeros, zeros, zeros)
    return SequentialState(client_sum, client_sum, zeros, _DecayedSum(zero, zero, zero))


def update_test(
    state: SequentialState, z_scores: Scores, weights: Scores, present: ClientMask
) -> tuple[SequentialState, Scores]:
    """Return the state after a round, and the clients' scores.

    Args:
        state: The state before it.
        z_scores: Each client's z-score in this round.
        weights: Each client's weight in the update that was measured.
        present: Which clients have a z-score.
    """
    z_scores = jnp.where(present, z_scores, 0)
    # Selecting by earlier rounds alone leaves this round's z-scores unbiased.
    is_peer = present & (state.overall.z_score > THRESHOLD) & (state.log_ratio < _FLAG_LOG_RATIO / 2)
    peer_total, peer_count = jnp.sum(z_scores, where=is_peer), jnp.sum(is_peer, dtype=float)
    # This round's upper bound takes over if the peers' signal drops suddenly.
    round_bound = _DecayedSum(peer_total, peer_count, peer_count).bound_mean(_BOUND_Z)
    has_collapsed = (peer_count > 0) & (round_bound < _COLLAPSE_FRACTION * state.peers.bound_mean(-_BOUND_Z))
    peers = state.peers.add(peer_total, peer_count, jnp.where(has_collapsed, 0, _PEER_DECAY))
    peer_mean = jnp.maximum(jnp.minimum(peers.bound_mean(-_BOUND_Z), round_bound), 0)
    relative_weights = jnp.minimum(1, safe_divide(weights * peer_count, jnp.sum(weights, where=is_peer)))
    alternative = _ALTERNATIVE_FRACTION * peer_mean * relative_weights

    log_ratio = jnp.clip(state.log_ratio + alternative * (alternative / 2 - z_scores), 0, _MAX_LOG_RATIO)
    ones = jnp.ones_like(z_scores)
    overall = state.overall.add(z_scores, ones, _CLIENT_DECAY)
    recent = state.recent.add(z_scores, ones, _CLIENT_DECAY * (state.log_ratio > 0))

    # A client that trains, however faintly beside its peers, shows it in the end.
    is_flagged = (log_ratio >= _FLAG_LOG_RATIO) & (recent.z_score < _PASS_Z)
    pass_z = jnp.where(log_ratio < _FLAG_LOG_RATIO / 2, overall.z_score, recent.z_score)
    scores = jnp.where(
        is_flagged, jnp.minimum(recent.z_score, THRESHOLD), jnp.where(pass_z >= _PASS_Z, pass_z, jnp.nan)
    )
    overall, recent, log_ratio = trees.select(
        present, (overall, recent, log_ratio), (state.overall, state.recent, state.log_ratio)
    )
    return SequentialState(overall, recent, log_ratio, peers), scores
