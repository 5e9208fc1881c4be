"""Measures a round's sketched updates against the public regressors, each client's history, and each other."""

import functools
import operator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool

from frida_jax.core import trees
from frida_jax.core.mapping import map_blocks
from frida_jax.core.statistics import normalize
from frida_jax.detection.evidence.kronecker import Covariances
from frida_jax.detection.evidence.regressors import PROJECTION_ERROR, Projector, remove_public
from frida_jax.detection.evidence.replay_buffer import ReplayBuffer
from frida_jax.detection.evidence.residuals import (
    BlockStatistics,
    ClientBlock,
    Measurements,
    measure_block,
    zero_if_negligible,
)
from frida_jax.detection.evidence.sketch import (
    Sketch,
    SketchLayout,
    compute_energies,
    flatten_sketch,
    project_blockwise,
)
from frida_jax.detection.evidence.uniformity import EntrySpread
from frida_jax.detection.rules import ClientMask

COVARIANCE_DECAY = 0.8
# A client's last update, and the last two originals before it.
_CLIENT_UPDATE_COUNT = 3
# The error of a float32 update, relative to the norm of the weights.
_ROUNDING_ERROR = 2.0**-22


class Upload(NamedTuple):
    """All that is retained of one client's update.

    Attributes:
        sketch: Its count sketch.
        spread: The distribution of its entries.
        is_rearranged: Whether it is the last global update, permuted or rescaled.
    """

    sketch: Sketch
    spread: EntrySpread
    is_rearranged: Array


class PublicContext(struct.PyTreeNode):
    """What all clients of a round are measurements against.

    Attributes:
        weights: The sketch of the global model.
        projectors: For each group of blocks, the projectors on the public regressors.
        drift: The norm of the last global update divided by that of the weights, at most 1.
        server_covariances: The covariances of the server's gradients, or zeros without server samples.
        replay_buffer: The older global updates.
        old_update_count: How many updates in the replay buffer are not among the regressors.
        flips: A random sign for each cell.
        layout: The layout of all sketches.
        block_size: The maximum number of clients under one `vmap`.
    """

    weights: Sketch
    projectors: list[Projector]
    drift: Array
    server_covariances: list[Covariances]
    replay_buffer: ReplayBuffer
    old_update_count: Array
    flips: Sketch
    layout: SketchLayout = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)


class ClientHistory(NamedTuple):
    """The clients' earlier rounds, with the clients on the first axis. The field names are paths in stored checkpoints.

    Attributes:
        updates: The sketches of each client's earlier updates, from newest to oldest.
        is_last_original: Whether the newest is an original: one that showed training, or the client's first.
        covariances: The sum of the covariances of its public residuals, with weights that decay.
    """

    updates: Sketch
    is_last_original: Bool[Array, " clients"]
    covariances: list[Covariances]

    @classmethod
    def make_empty(cls, layout: SketchLayout, client_count: int) -> Self:
        """Return the history before round 1.

        Args:
            layout: The layout of the sketches.
            client_count: The number of clients.
        """
        updates = layout.make_zeros(client_count, _CLIENT_UPDATE_COUNT)
        return cls(updates, jnp.zeros(client_count, bool), make_empty_covariances(layout, client_count))

    def append(self, updates: Sketch, is_original: ClientMask, present: ClientMask) -> Self:
        """Return the history with `updates` first. A client's previous update is retained only if it was an original.

        Args:
            updates: The sketches of this round's updates.
            is_original: Which of them are originals.
            present: Which clients sent a valid update. The others' history is unchanged.
        """

        def push_update(update: Array, earlier: Array) -> Array:
            retained = trees.select(self.is_last_original, earlier[:, :-1], earlier[:, 1:])
            return trees.select(present, jnp.concatenate([update[:, None], retained], axis=1), earlier)

        is_last_original = jnp.where(present, is_original, self.is_last_original)
        return self._replace(
            updates=jax.tree.map(push_update, updates, self.updates), is_last_original=is_last_original
        )


class _Residuals(NamedTuple):
    current: Sketch
    tolerances: list[Array]
    recent: Sketch  # Of each client's update, then of its earlier ones, each scaled to a norm of 1 beforehand.


def make_empty_covariances(layout: SketchLayout, *batch_shape: int) -> list[Covariances]:
    """Return zeros with the shapes of each group's covariances.

    Args:
        layout: The layout of the sketches.
        *batch_shape: The sizes of any leading axes.
    """
    shapes = jax.eval_shape(lambda: [Covariances.from_blocks(group) for group in layout.make_zeros(*batch_shape)])
    return optax.tree.zeros_like(shapes)


def measure_clients(
    public: PublicContext, history: ClientHistory, uploads: Upload, present: ClientMask
) -> tuple[Measurements, list[Covariances]]:
    """Return the measurements, and the clients' covariances with this round's added.

    Args:
        public: What all clients are measurements against.
        history: The clients' earlier rounds.
        uploads: This round's uploads, with the clients on the first axis.
        present: Which clients sent a valid update.
    """
    updates = uploads.sketch
    norms = [_compute_norms(group) for group in updates]
    pairs = zip(public.weights, norms, strict=True)
    tolerances = [_ROUNDING_ERROR * _compute_norms(weights) + PROJECTION_ERROR * norm for weights, norm in pairs]
    recent = jax.tree.map(
        lambda new, old: normalize(jnp.hstack([new[:, None], old]), (-2, -1)), updates, history.updates
    )
    cosines = jnp.concatenate([jnp.sum(group[:, :1] * group[:, 1:], axis=(-2, -1)) for group in recent], axis=-1)
    recent = remove_public(public.projectors, recent)
    current = jax.tree.map(lambda group, norm: group[:, 0] * norm[..., None, None], recent, norms)
    current, is_old_replay = _remove_old_updates(public, updates, jax.tree.map(zero_if_negligible, current, tolerances))
    decayed = trees.scale(COVARIANCE_DECAY, history.covariances)
    covariances = optax.tree.add(decayed, [Covariances.from_blocks(group) for group in current])
    blocks, peers = _measure_blocks(public, history, _Residuals(current, tolerances, recent), covariances, present)
    measurements = Measurements(
        blocks=blocks,
        is_tested=_select_tested_blocks(updates, public.weights, tolerances),
        update_energies=jnp.concatenate(norms, axis=1) ** 2,
        tolerances=jnp.concatenate(tolerances, axis=1),
        drift=public.drift,
        spread=uploads.spread,
        is_rearranged=uploads.is_rearranged,
        is_old_replay=is_old_replay,
        peer=peers,
        has_history=compute_energies(history.updates).any(axis=(1, 2)),
        distances=1 - cosines**2,
    )
    return measurements, covariances


def _compute_norms(blocks: Array) -> Array:
    return jnp.linalg.norm(blocks, axis=(-2, -1))


def _remove_old_updates(public: PublicContext, updates: Sketch, residuals: Sketch) -> tuple[Sketch, Array]:
    unchanged = residuals, jnp.zeros(len(updates[0]), bool)
    if not len(public.replay_buffer.bits):
        return unchanged

    def remove_fit() -> tuple[Sketch, Array]:
        return public.replay_buffer.remove(
            public.layout, public.projectors, updates, residuals, public.old_update_count
        )

    return jax.lax.cond(public.old_update_count > 0, remove_fit, lambda: unchanged)


def _select_tested_blocks(updates: Sketch, weights: Sketch, tolerances: list[Array]) -> Bool[Array, "clients blocks"]:
    """Select the kernels that a client changed by more than weight decay, or if there are none, the remainder."""
    changes = optax.tree.sub(updates, jax.tree.map(project_blockwise, weights, updates))
    is_changed = compute_energies(jax.tree.map(zero_if_negligible, changes, tolerances)) > 0
    return is_changed.at[:, 0].set(~is_changed[:, 1:].any(axis=1))


def _find_nearest_peers(recent: Sketch) -> tuple[Array, Array]:
    """Return the peer whose update has the nearest residual, and 1 if that is its previous update, or else 0.

    A client that has no such peer gets its own index.
    """
    candidates = normalize(flatten_sketch([group[:, :2] for group in recent]))
    cosines = jnp.abs(jnp.einsum("ic,jac->ija", candidates[:, 0], candidates))
    cosines = jnp.where(jnp.eye(len(cosines), dtype=bool)[..., None], jnp.finfo(jnp.float32).tiny, cosines)
    return jnp.divmod(cosines.reshape(len(cosines), -1).argmax(axis=1), 2)


def _measure_blocks(
    public: PublicContext,
    history: ClientHistory,
    residuals: _Residuals,
    covariances: list[Covariances],
    present: ClientMask,
) -> tuple[BlockStatistics, Array]:
    """Return each client's statistics, and its nearest peer. `covariances` include this round."""
    totals = jax.tree.map(lambda terms, server: terms.sum(axis=0) + server, covariances, public.server_covariances)
    peers, ages = _find_nearest_peers(residuals.recent)

    def measure_group(client: Array, index: int) -> BlockStatistics:
        select_client = functools.partial(jax.tree.map, operator.itemgetter(client))
        recent = residuals.recent[index]
        peer_residual = jnp.where(peers[client] == client, 0, recent[peers[client], ages[client]])
        blocks = ClientBlock(
            residual=residuals.current[index][client],
            tolerance=residuals.tolerances[index][client],
            regressors=jnp.concatenate([recent[client, 1:], peer_residual[None]]).swapaxes(0, 1),
            # The client's covariances are excluded, since they would favor a clean client over a noisy one.
            peer_covariances=optax.tree.sub(totals[index], select_client(covariances[index])),
            client_covariances=select_client(history.covariances[index]),
        )
        cell_counts = jnp.asarray(public.layout.cell_counts[index])
        return jax.vmap(measure_block)(blocks, public.projectors[index], cell_counts, public.flips[index])

    @jax.jit  # So that finding the shapes shares its trace.
    def measure_client(client: Array) -> BlockStatistics:
        groups = [measure_group(client, index) for index in range(len(covariances))]
        return jax.tree.map(lambda *values: jnp.concatenate(values), *groups)

    def measure_if_present(client: Array, is_present: Array) -> BlockStatistics:
        shapes = measure_client.eval_shape(client)
        return jax.lax.cond(is_present, measure_client, lambda _: optax.tree.zeros_like(shapes), client)

    return map_blocks(measure_if_present, jnp.arange(len(present)), present, block_size=public.block_size), peers
