"""The evidence behind `combined`: sketches each update, regresses out what is not new, and assesses the rest."""

import math
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from frida_jax.core import trees
from frida_jax.core.keys import derive_key, make_key
from frida_jax.core.mapping import map_blocks
from frida_jax.core.options import option
from frida_jax.core.statistics import safe_divide
from frida_jax.detection.evidence.assessment import Assessment, AssessmentState, Cause, assess_clients
from frida_jax.detection.evidence.base import Evidence
from frida_jax.detection.evidence.client_measurements import (
    COVARIANCE_DECAY,
    ClientHistory,
    PublicContext,
    Upload,
    make_empty_covariances,
    measure_clients,
)
from frida_jax.detection.evidence.kronecker import Covariances
from frida_jax.detection.evidence.rearrangement import is_rearranged
from frida_jax.detection.evidence.regressors import (
    CELLS_PER_REGRESSOR,
    FIXED_REGRESSOR_COUNT,
    GlobalHistory,
    make_public_projectors,
    remove_public,
    sketch_broadcast,
)
from frida_jax.detection.evidence.replay_buffer import ReplayBuffer
from frida_jax.detection.evidence.sketch import Sketch, Sketcher, SketchLayout, flatten_sketch
from frida_jax.detection.evidence.uniformity import measure_entry_spread
from frida_jax.detection.rules import ClientMask
from frida_jax.detection.view import ServerView

_SERVER_GRADIENT_COUNT = 2
_MAX_CLIENTS_PER_BLOCK = 32


class _SharedMemory(NamedTuple):
    """The field names here and in `_Memory` are paths in stored checkpoints."""

    round_count: Int[Array, ""]
    history: GlobalHistory
    replay_buffer: ReplayBuffer
    server_covariances: list[Covariances]


class _Memory(NamedTuple):
    shared: _SharedMemory
    clients: ClientHistory
    assessment: AssessmentState


class _Prepared(NamedTuple):
    memory: _Memory  # Its shared part includes this round.
    sketcher: Sketcher
    last_update: PyTree
    public: PublicContext


class TrainingEvidence(Evidence):
    """An `Assessment` of each client: whether its update shows training, shows a forgery, or is inconclusive."""

    history: int = option(40, "global updates that are regressed out")
    horizon: int = option(200, "global updates in the replay buffer")
    samples: int = option(128, "server samples for the probe's directions; 0 uses the clients' alone")
    witnesses: int | None = option(None, "clients with evidence of training that a bound needs")

    @override
    def init_memory(self, view: ServerView, clients: int) -> _Memory:
        layout = self._get_layout(view)
        slot_count = self.horizon if self.horizon > self.history else 0
        replay_buffer = ReplayBuffer.make_empty(slot_count, layout.padded_cell_count)
        history = GlobalHistory.make_empty(layout, self.history)
        return _Memory(
            _SharedMemory(jnp.zeros((), int), history, replay_buffer, make_empty_covariances(layout)),
            ClientHistory.make_empty(layout, clients),
            AssessmentState.make_empty(clients, len(layout.is_wide)),
        )

    @override
    def prepare(self, view: ServerView, key: Array) -> _Prepared:
        layout = self._get_layout(view)
        secret = make_key(view.secret)
        shared: _SharedMemory = view.memory.shared
        sketcher = Sketcher.from_key(layout, derive_key(secret, "sketch"))
        weights, last_update, functions = sketch_broadcast(sketcher, view)
        history = shared.history.append(weights, last_update, shared.round_count == 0)
        projectors = make_public_projectors(layout, history, weights, functions)
        replay_buffer = shared.replay_buffer
        if self.horizon > self.history:
            replay_buffer = replay_buffer.push(shared.round_count, flatten_sketch(last_update))
        covariances = shared.server_covariances
        if self.samples:
            gradients = remove_public(projectors, _sketch_server_gradients(view, sketcher, self.samples, key))
            new_covariances = [
                jax.tree.map(lambda terms: terms.sum(axis=0), Covariances.from_blocks(group)) for group in gradients
            ]
            covariances = optax.tree.add(trees.scale(COVARIANCE_DECAY, covariances), new_covariances)
        # From the secret and not from `key`, so that an audit of a simulated run gives the run's own scores.
        flips = trees.random_like(derive_key(secret, "flips", shared.round_count), weights, jax.random.rademacher)
        shared = _SharedMemory(shared.round_count + 1, history, replay_buffer, covariances)
        public = PublicContext(
            layout=layout,
            weights=weights,
            projectors=projectors,
            drift=jnp.minimum(1, safe_divide(optax.tree.norm(last_update), optax.tree.norm(weights))),
            server_covariances=covariances,
            replay_buffer=replay_buffer,
            old_update_count=jnp.minimum(shared.round_count - 1, self.horizon) - self.history,
            flips=flips,
            block_size=view.backend.get_block_size(_MAX_CLIENTS_PER_BLOCK),
        )
        return _Prepared(view.memory._replace(shared=shared), sketcher, view.get_last_update(), public)

    @override
    def measure(self, prepared: _Prepared, update: PyTree, size: Array | None) -> Upload:
        return Upload(
            sketch=prepared.sketcher.apply(update),
            spread=measure_entry_spread(update),
            is_rearranged=is_rearranged(update, prepared.last_update),
        )

    @override
    def review(self, prepared: _Prepared, features: Upload, present: ClientMask) -> tuple[_Memory, Assessment]:
        shared, clients, state = prepared.memory
        measurements, covariances = measure_clients(prepared.public, clients, features, present)
        quorum = self.witnesses or (1 if self.samples else None)
        state, assessment = assess_clients(state, measurements, present, prepared.sketcher.layout, quorum)

        # A replay must not overwrite the update that it replays.
        is_original = (assessment.cause == Cause.TRAINING) | ~measurements.has_history
        clients = clients.append(features.sketch, is_original, present)._replace(covariances=covariances)
        return _Memory(shared, clients, state), assessment

    def _get_layout(self, view: ServerView) -> SketchLayout:
        return SketchLayout.from_params(view.model.params, CELLS_PER_REGRESSOR * (self.history + FIXED_REGRESSOR_COUNT))


def _sketch_server_gradients(view: ServerView, sketcher: Sketcher, sample_count: int, key: Array) -> Sketch:
    """Return the stacked sketches of the gradients on batches of the server's samples."""
    learner = view.get_learner()
    samples = view.get_samples().draw(derive_key(key, "samples"), sample_count)
    # Each batch has few labels, so that the gradients have the directions of skewed clients too.
    batch_size = math.ceil(len(samples) / _SERVER_GRADIENT_COUNT)
    batches = jnp.resize(jnp.argsort(samples.labels), (_SERVER_GRADIENT_COUNT, batch_size))

    # As matrix products, the batches share each read of the weights.
    network = learner.network.with_convolution("matmul")

    def compute_loss(params: PyTree, indices: Array) -> Array:
        batch = samples.take(indices)
        logits, _ = network.apply(view.model.replace(params=params), batch.inputs)
        return learner.loss(logits, batch.labels).mean()

    def sketch_gradient(indices: Array) -> Sketch:
        return jax.tree.map(jnp.nan_to_num, sketcher.apply(jax.grad(compute_loss)(view.model.params, indices)))

    return map_blocks(sketch_gradient, batches, block_size=view.backend.get_block_size(len(batches)))
