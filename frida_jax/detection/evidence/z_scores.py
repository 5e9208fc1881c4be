"""Pools each test of training over a client's blocks, and accumulates it over rounds."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from frida_jax.core.statistics import safe_divide
from frida_jax.detection.evidence.residuals import Measurements

# A round with this z needs no other round.
CLEAR_Z = 12.0
_DECAY = 0.8
# Each round's z is clipped to this magnitude before it is added.
_MAX_ACCUMULATED_Z = 6.0
# A round with a z below this is not combined with earlier rounds.
_MIN_ACCUMULATED_Z = 1.5

type PerClient = Float[Array, " clients"]


class ZScores(NamedTuple):
    """The tests of `BlockStatistics`, pooled over blocks. Each has mean 0 and variance 1 for independent noise.

    Attributes:
        public: The public residual along the peers' directions.
        novel: The novel residual along the peers' directions, less its leak.
        persistent: The novel residual along the client's earlier directions, less its leak.
        structure: The low-rank structure of the novel residual.
        leak: The signal that noisy regressors leave in the novel residual.
    """

    public: PerClient
    novel: PerClient
    persistent: PerClient
    structure: PerClient
    leak: PerClient

    @classmethod
    def from_measurements(cls, measurements: Measurements) -> Self:
        """Return each test's z-score over each client's tested blocks.

        Args:
            measurements: What `measure_clients` returned.
        """
        blocks = measurements.blocks
        amounts, variances = zip(
            (blocks.public.signal, blocks.public.mean_variance),
            (blocks.novel.signal - blocks.novel_leak, blocks.novel.mean_variance),
            (blocks.persistent.signal - blocks.persistent_leak, blocks.persistent.mean_variance),
            # In a block with a root mean square of 1, a variance under 1 is rounding error.
            (blocks.structure.amount, jnp.maximum(blocks.structure.variance, 1)),
            blocks.leak,
            strict=True,
        )
        return cls._make(pool_blocks(jnp.stack(amounts), jnp.stack(variances), measurements.is_tested))


class ZScoreAccumulator(NamedTuple):
    """Sums weak evidence over rounds, with weights that decay. The field names are paths in stored checkpoints.

    Attributes:
        total: The weighted sum of each test's z-scores.
        variance: The sum of the squared weights, which is the variance of `total` for independent noise.
    """

    total: Float[Array, "clients tests"]
    variance: Float[Array, "clients tests"]

    @classmethod
    def make_empty(cls, client_count: int) -> Self:
        """Return the sums before round 1.

        Args:
            client_count: The number of clients.
        """
        shape = client_count, len(ZScores._fields)
        return cls(total=jnp.zeros(shape), variance=jnp.zeros(shape))

    def add(self, scores: ZScores, resets_public: bool) -> tuple[Self, ZScores]:
        """Return the new sums, and for each test the larger of this round's z and the accumulated one.

        A z of `CLEAR_Z` resets the sums, so that honest rounds do not raise the scores of later forgeries.

        Args:
            scores: This round's z-scores.
            resets_public: Whether that also applies to the test `public`.
        """
        z = jnp.column_stack(scores)
        total = _DECAY * self.total + jnp.clip(z, -_MAX_ACCUMULATED_Z, _MAX_ACCUMULATED_Z)
        variance = _DECAY**2 * self.variance + 1
        max_z = jnp.where(z < _MIN_ACCUMULATED_Z, z, jnp.maximum(z, total / jnp.sqrt(variance)))
        is_novel = jnp.maximum(scores.novel, jnp.maximum(scores.persistent, scores.structure)) >= CLEAR_Z
        is_public = (scores.public >= CLEAR_Z) & resets_public
        resets = ZScores(public=is_public, novel=is_novel, persistent=is_novel, structure=is_novel, leak=is_novel)
        is_clear = jnp.column_stack(resets)
        return type(self)(jnp.where(is_clear, 0, total), jnp.where(is_clear, 0, variance)), ZScores._make(max_z.T)


def pool_blocks(amounts: Array, variances: Array, is_tested: Bool[Array, "clients blocks"]) -> Array:
    """Return the z-score of the sum over the tested blocks.

    Args:
        amounts: A statistic with mean 0 under the null hypothesis, with the blocks on the last axis.
        variances: Its variances.
        is_tested: The blocks that count for each client.
    """
    return safe_divide(
        jnp.sum(amounts, axis=-1, where=is_tested), jnp.sqrt(jnp.sum(variances, axis=-1, where=is_tested))
    )
