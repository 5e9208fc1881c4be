"""One client's residuals in each block of its sketch, and the statistics of training in them.

The *public* residual is what the global models and updates do not explain. The *novel* residual is what the client's
own earlier updates and its nearest peer's update do not explain either.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from frida_jax.core.statistics import normalize, safe_divide
from frida_jax.detection.evidence import statistics
from frida_jax.detection.evidence.kernel_blocks import Block
from frida_jax.detection.evidence.kronecker import Covariances, KroneckerProbe, ProbeValue
from frida_jax.detection.evidence.regressors import PROJECTION_ERROR, Projector
from frida_jax.detection.evidence.sketch import MAX_NARROW_COLUMNS
from frida_jax.detection.evidence.uniformity import EntrySpread


class ClientBlock(NamedTuple):
    """One client's inputs for one block.

    Attributes:
        residual: The public residual of its update.
        tolerance: The norm of the update's rounding error.
        regressors: The public residuals of its earlier updates, then of its nearest peer's, each divided by the norm of
            that update.
        peer_covariances: The covariances of the other clients, and of the server's gradients.
        client_covariances: The covariances of this client's earlier rounds.
    """

    residual: Block
    tolerance: Array
    regressors: Float[Array, "regressors rows columns"]
    peer_covariances: Covariances
    client_covariances: Covariances


class BlockStatistics(NamedTuple):
    """The statistics of one block. Probe values are those of the residuals scaled to a norm of 1.

    Attributes:
        public: The probe of the public residual along the peers' directions.
        novel: The probe of the novel residual along the peers' directions.
        persistent: The probe of the novel residual along the client's earlier directions.
        structure: `measure_structure` of the novel residual.
        sides: Its rows and its columns separately, along the peers' directions and then the client's. Zeros if narrow.
        public_energy: The squared norm of the public residual.
        unrepeated_energy: The same after the client's earlier updates are regressed out, and before its peer's is.
        novel_energy: The squared norm of the novel residual.
        novel_leak: The part of `novel` that is a leak: signal that noisy regressors leave in the novel residual.
        persistent_leak: The part of `persistent` that is a leak.
        leak: The test of whether there is a leak.
    """

    public: ProbeValue
    novel: ProbeValue
    persistent: ProbeValue
    structure: statistics.Excess
    sides: statistics.Excess
    public_energy: Array
    unrepeated_energy: Array
    novel_energy: Array
    novel_leak: Array
    persistent_leak: Array
    leak: statistics.Excess


class Measurements(NamedTuple):
    """A round's measurements of all clients. Unless stated, arrays have the axes (clients,) or (clients, blocks).

    Attributes:
        blocks: The statistics of each block.
        is_tested: The blocks that count for each client.
        update_energies: The squared norm of each block of the update.
        tolerances: The norm of each block's rounding error.
        drift: The norm of the last global update divided by that of the weights. A scalar.
        spread: The distribution of each update's entries.
        is_rearranged: Whether the update is the last global update, permuted or rescaled.
        is_old_replay: Whether the replay buffer explains the update to within its precision.
        peer: The index of the client whose update is nearest.
        has_history: Whether the client has an earlier nonzero update.
        distances: The squared sines between the update and the client's earlier ones, from newest to oldest, with the
            axes (clients, updates, blocks).
    """

    blocks: BlockStatistics
    is_tested: Array
    update_energies: Array
    tolerances: Array
    drift: Array
    spread: EntrySpread
    is_rearranged: Array
    is_old_replay: Array
    peer: Array
    has_history: Array
    distances: Array

    def sum_tested(self, values: Float[Array, "clients blocks"]) -> Float[Array, " clients"]:
        """Return each client's sum over its tested blocks.

        Args:
            values: One value for each client and block.
        """
        return jnp.sum(values, axis=1, where=self.is_tested)

    def exceeds_rounding(self, energies: Float[Array, "clients blocks"], ratio: float) -> Bool[Array, " clients"]:
        """Return whether the norm is above a multiple of the rounding error in any of each client's tested blocks.

        Args:
            energies: One squared norm for each client and block.
            ratio: The multiple.
        """
        return jnp.any(self.is_tested & (energies > (ratio * self.tolerances) ** 2), axis=1)


def measure_block(client: ClientBlock, projector: Projector, cell_count: Array, flips: Block) -> BlockStatistics:
    """Return the statistics of one block of one client's sketch.

    Args:
        client: The client's residual, regressors and covariances.
        projector: The projector on the block's public regressors.
        cell_count: The number of cells in the block, without its padding.
        flips: Random signs for the wild bootstrap.
    """
    directions = _orthonormalize_blocks(client.regressors)
    public = client.residual
    unrepeated = zero_if_negligible(public - _project_block(directions[:-1], public), client.tolerance)
    novel = zero_if_negligible(unrepeated - _project_block(directions[-1:], unrepeated), client.tolerance)
    public_energy, unrepeated_energy, novel_energy = (jnp.sum(block**2) for block in (public, unrepeated, novel))

    # Regression also takes noise out of the directions in which training lies, and so would bias the probe downwards,
    # against a noisy honest client. A wild bootstrap puts as much noise back.
    noise = flips * normalize(unrepeated, None) * jax.lax.rsqrt(1 - projector.rank / cell_count)
    public_noise = projector.project(noise)
    refilled_public = normalize(public, None) + jnp.sqrt(safe_divide(unrepeated_energy, public_energy)) * public_noise
    refilled_novel = jnp.where(
        novel_energy > 0, normalize(novel, None) + public_noise + _project_block(directions, noise), 0
    )

    peer_probe = KroneckerProbe.from_covariances(client.peer_covariances)
    client_probe = KroneckerProbe.from_covariances(client.client_covariances)
    fit = safe_divide(public - novel, jnp.sqrt(novel_energy))
    peer_fit, client_fit = peer_probe.apply(fit), client_probe.apply(fit)
    leak_terms = normalize(peer_fit, None) * refilled_novel
    return BlockStatistics(
        public=peer_probe.measure(refilled_public),
        novel=peer_probe.measure(refilled_novel),
        persistent=client_probe.measure(refilled_novel),
        structure=statistics.measure_structure(novel),
        sides=_measure_sides(novel, peer_probe, client_probe),
        public_energy=public_energy,
        unrepeated_energy=unrepeated_energy,
        novel_energy=novel_energy,
        novel_leak=_estimate_leak(refilled_novel, fit, peer_fit),
        persistent_leak=_estimate_leak(refilled_novel, fit, client_fit),
        leak=statistics.Excess(leak_terms.sum(), jnp.sum(leak_terms**2)),
    )


def zero_if_negligible(blocks: Float[Array, "*batch rows columns"], tolerances: Float[Array, "*batch"]) -> Array:
    """Return the blocks, with zeros for each whose norm is at most its tolerance.

    Args:
        blocks: Blocks with any batch axes.
        tolerances: One norm for each block.
    """
    return jnp.where(jnp.sum(blocks**2, axis=(-2, -1), keepdims=True) > tolerances[..., None, None] ** 2, blocks, 0)


def _project_block(directions: Array, block: Block) -> Block:
    return jnp.tensordot(jnp.tensordot(directions, block, 2), directions, 1)


def _orthonormalize_blocks(blocks: Array) -> Array:
    """Run Gram-Schmidt on residuals of unit vectors. A block that depends on the earlier ones becomes zero."""

    def append_direction(directions: Array, item: tuple[Array, Block]) -> tuple[Array, None]:
        index, block = item
        block = jax.lax.fori_loop(0, 2, lambda _, residual: residual - _project_block(directions, residual), block)
        direction = normalize(zero_if_negligible(block, jnp.float32(PROJECTION_ERROR)), None)
        return directions.at[index].set(direction), None

    return jax.lax.scan(append_direction, jnp.zeros_like(blocks), (jnp.arange(len(blocks)), blocks))[0]


def _measure_sides(residual: Block, *probes: KroneckerProbe) -> statistics.Excess:
    if residual.shape[1] <= MAX_NARROW_COLUMNS:
        zeros = jnp.zeros(2 * len(probes))
        return statistics.Excess(amount=zeros, variance=zeros)
    covariances = Covariances.from_blocks(residual)
    return jax.tree.map(lambda *sides: jnp.concatenate(sides), *(probe.measure_sides(covariances) for probe in probes))


def _estimate_leak(residual: Block, fit: Block, weighted_fit: Block) -> Array:
    """Return how far the probe of `residual` falls when `fit` is regressed out again, in the probe's own metric."""
    product, fit_signal = jnp.sum(weighted_fit * residual), jnp.sum(weighted_fit * fit)
    return jnp.abs(product) * jnp.clip(safe_divide(jnp.abs(product), fit_signal), 0, 1)
