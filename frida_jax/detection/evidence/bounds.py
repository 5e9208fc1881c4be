"""Confidence bounds on the training in a client's residual, as a fraction of its peers'.

The reference is the *quorum clients*: those that clearly show training. The docs and the config call them witnesses.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from frida_jax.core import trees
from frida_jax.core.statistics import safe_divide
from frida_jax.detection.evidence.kronecker import ProbeValue
from frida_jax.detection.rules import ClientMask

# A client is flagged only if its training is shown to be under this fraction of its peers', in norm.
MAX_FORGED_FRACTION = 0.2
# For one round, and for the sums over rounds, which are tested again in every round.
_CONFIDENCE_Z = 3.0
_ACCUMULATED_CONFIDENCE_Z = 5.0
# Evidence of training vetoes a bound: in one round, whose null distribution has a long upper tail, or over the rounds.
VETO_Z = 5.0
_ACCUMULATED_VETO_Z = 4.0
# Weaker evidence over the rounds vetoes it too, if it reaches both this z and this ratio of signals.
_WEAK_VETO_Z = 2.0
_WEAK_VETO_RATIO = MAX_FORGED_FRACTION**2 / 4
# A round with this z resets the sums.
_RESET_Z = 7.5
# A client whose residual is smaller than its peers' is compared with them at no more than this many times its energy.
_MAX_ENERGY_RATIO = 10.0
_REFERENCE_QUANTILE = 0.25
# An absent client remains a quorum client for this many rounds.
_MAX_ABSENT_ROUND_COUNT = 2
# Sums decay only above this precision, which is 4 times what a flag needs. Strong noise takes many rounds to reach it.
_MAX_UNDECAYED_PRECISION = 4 * (_ACCUMULATED_CONFIDENCE_Z / MAX_FORGED_FRACTION**2) ** 2
_DECAY = 0.9


class Residuals(NamedTuple):
    """The statistics of one kind of residual, public or novel, for all clients.

    Attributes:
        probe: The probe of each block, scaled to a norm of 1.
        energies: The squared norm of each block.
        z: The probe's z-score, pooled over the blocks.
        is_quorum_client: Which clients show training, and so serve as the reference.
        is_bounded: The blocks that count towards each client's bound.
    """

    probe: ProbeValue
    energies: Float[Array, "clients blocks"]
    z: Float[Array, " clients"]
    is_quorum_client: ClientMask
    is_bounded: Bool[Array, "clients blocks"]


class RatioEstimate(NamedTuple):
    """A signal divided by its reference, as sums that can be accumulated over rounds.

    Attributes:
        weighted_ratio: The ratio times `precision`.
        precision: The inverse of the ratio's variance. 0 means no estimate.
    """

    weighted_ratio: Array
    precision: Array

    @property
    def z(self) -> Array:
        """The ratio in standard errors."""
        return safe_divide(self.weighted_ratio, jnp.sqrt(self.precision))

    @property
    def ratio(self) -> Array:
        """The estimated ratio of signals, or 0 without an estimate."""
        return safe_divide(self.weighted_ratio, self.precision)

    def get_upper_bound(self, confidence_z: float) -> Array:
        """Return the confidence bound on the ratio of norms, which is the square root of the ratio of signals.

        Args:
            confidence_z: The number of standard errors to add.
        """
        return jnp.sqrt((jnp.maximum(self.z, 0) + confidence_z) / jnp.sqrt(self.precision))

    def add(self, other: Self) -> Self:
        """Return the precision-weighted combination of both estimates. This one decays if it is precise enough.

        Args:
            other: The estimate of a new round.
        """
        decay = jnp.where(self.precision > _MAX_UNDECAYED_PRECISION, _DECAY, 1)
        return jax.tree.map(lambda total, term: decay * total + term, self, other)


class Bound(NamedTuple):
    """A round's upper confidence bounds.

    Attributes:
        value: The bound on each client's training, as a fraction of its peers' norm. Infinite where there is none.
        signal_ratio: This round's estimate of the ratio of signals.
        has_quorum: Whether there are enough quorum clients for any bound.
    """

    value: Float[Array, " clients"]
    signal_ratio: Float[Array, " clients"]
    has_quorum: Bool[Array, ""]


class BoundState(NamedTuple):
    """What the bounds carry from round to round. The field names are paths in stored checkpoints.

    Attributes:
        estimate: Each client's accumulated estimate.
        references: Each client's unnormalized probe values, and its energies, in its last round.
        quorum_round_counts: For how many more rounds each client is a quorum client.
    """

    estimate: RatioEstimate
    references: Float[Array, "clients 2 blocks"]
    quorum_round_counts: Int[Array, " clients"]

    @classmethod
    def make_empty(cls, client_count: int, block_count: int) -> Self:
        """Return the state before round 1.

        Args:
            client_count: The number of clients.
            block_count: The number of blocks in a sketch.
        """
        zeros = jnp.zeros(client_count)
        return cls(RatioEstimate(zeros, zeros), jnp.zeros((client_count, 2, block_count)), zeros.astype(int))

    def update(
        self,
        residuals: Residuals,
        present: ClientMask,
        densities: Array,
        quorum_size: ArrayLike,
        cell_counts: np.ndarray,
    ) -> tuple[Self, Bound]:
        """Return the new state, and the tighter of this round's bound and the accumulated one.

        Args:
            residuals: This round's statistics.
            present: Which clients sent a valid update.
            densities: Each client's fraction of nonzero entries, divided by its peers'.
            quorum_size: The number of quorum clients that a bound needs.
            cell_counts: The number of cells in each block.
        """
        current_references = jnp.stack([residuals.probe.signal * residuals.energies, residuals.energies], axis=1)
        references = trees.select(present, current_references, self.references)
        remaining_rounds = jnp.maximum(self.quorum_round_counts - 1, 0)
        renewed_rounds = jnp.where(residuals.is_quorum_client, _MAX_ABSENT_ROUND_COUNT + 1, 0)
        quorum_round_counts = jnp.where(present, renewed_rounds, remaining_rounds)
        has_quorum = jnp.count_nonzero(quorum_round_counts) >= quorum_size
        reference = jnp.where(has_quorum, select_reference(references, quorum_round_counts > 0), 0)
        estimate = _estimate_ratio(residuals, reference, densities, cell_counts)
        accumulated = self.estimate.add(estimate)
        has_signal = (residuals.z >= VETO_Z) | (accumulated.z >= _ACCUMULATED_VETO_Z)
        has_signal |= (accumulated.z >= _WEAK_VETO_Z) & (accumulated.ratio >= _WEAK_VETO_RATIO)
        bound = jnp.minimum(
            estimate.get_upper_bound(_CONFIDENCE_Z), accumulated.get_upper_bound(_ACCUMULATED_CONFIDENCE_Z)
        )
        accumulated = trees.select(residuals.z >= _RESET_Z, optax.tree.zeros_like(accumulated), accumulated)
        state = type(self)(trees.select(present, accumulated, self.estimate), references, quorum_round_counts)
        return state, Bound(
            value=jnp.where((estimate.precision > 0) & ~has_signal, bound, jnp.inf),
            signal_ratio=estimate.ratio,
            has_quorum=has_quorum,
        )


def select_reference(values: Float[Array, "clients *rest"], is_quorum_client: ClientMask) -> Float[Array, "*rest"]:
    """Return the lower quartile among the quorum clients, which no single one can raise; or 0 if there are none.

    Args:
        values: The clients' values, each entry of which is ranked separately.
        is_quorum_client: Which clients are quorum clients.
    """
    index = (jnp.maximum(is_quorum_client.sum() - 1, 0) * _REFERENCE_QUANTILE).astype(int)
    quartile = jnp.sort(trees.select(is_quorum_client, values, jnp.inf), axis=0)[index]
    return jnp.where(is_quorum_client.any(), jnp.maximum(quartile, 0), 0)


def _estimate_ratio(residuals: Residuals, reference: Array, densities: Array, cell_counts: np.ndarray) -> RatioEstimate:
    """Pool the blocks, with weights from their noise levels.

    The probe's variances grow with the signal, and as weights they would bias the ratio downwards. `densities` are the
    clients' fractions of nonzero entries, over their peers'. A mask, as from sparsification or from rounding to
    16 bits, turns signal into noise in that proportion.
    """
    signals, energies = reference
    max_ratios = _MAX_ENERGY_RATIO * jnp.minimum(densities, 1)[:, None]
    scales = jnp.minimum(safe_divide(1, residuals.energies), safe_divide(max_ratios, energies))
    expected_by_block = jnp.where(residuals.is_bounded, signals * scales, 0)
    weights = expected_by_block * cell_counts.astype(np.float32) ** 2
    weights = safe_divide(weights, weights.max(axis=1, keepdims=True))
    observed = jnp.sum(weights * residuals.probe.signal, axis=1)
    expected = jnp.sum(weights * expected_by_block, axis=1)
    variance = jnp.sum(weights**2 * residuals.probe.max_variance, axis=1)
    return RatioEstimate(safe_divide(observed * expected, variance), safe_divide(expected**2, variance))
