"""The clients' side of a round: who takes part, and each one's honest or forged update."""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PyTree

from frida_jax.attacks.attack import Broadcast, Coalition
from frida_jax.client.local_update import ClientDataset, LocalResult, postprocess_update, train_locally
from frida_jax.client.optimizers import TrainSettings
from frida_jax.client.postprocessing import UploadSettings
from frida_jax.client.scaffold import ControlVariates
from frida_jax.core import trees
from frida_jax.core.errors import InputError, error_context
from frida_jax.core.hook_results import check_state_types, check_update_shapes, unpack_hook_result
from frida_jax.core.keys import derive_key
from frida_jax.core.mapping import map_and_sum, map_blocks
from frida_jax.core.statistics import compute_masked_mean, safe_divide
from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.detection.pipeline import DetectorPipeline
from frida_jax.models.protocol import Model
from frida_jax.server.aggregators import CohortUpdates
from frida_jax.server.policy import Policy
from frida_jax.server.sampling import Cohort
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.state import State, make_canaries


class Participants(NamedTuple):
    """What each client of a cohort does in a round.

    Attributes:
        client_ids: The cohort's ids.
        present: Which clients send an update.
        free_rider: Which clients free-ride, by a forgery or by silence.
    """

    client_ids: Int[Array, " cohort"]
    present: Bool[Array, " cohort"]
    free_rider: Bool[Array, " cohort"]


class CohortResults(NamedTuple):
    """The per-client features of a cohort's updates, and their weighted mean.

    Attributes:
        updates: The input of the aggregator. Unlike `Participants.present`, its `present` leaves out invalid updates.
        statistics: The mean change of the model's running statistics.
        features: The input of the detectors.
        valid: False for an update that holds NaN or infinity, or whose norm overflows.
        attack_states: The clients' new states as free-riders.
        honest_norms: The new `State.honest_norms`.
        variates: The new `State.variates`.
        stored_updates: The stacked updates of the parameters if the federation `keeps_updates`, or else None.
    """

    updates: CohortUpdates
    statistics: PyTree
    features: list[PyTree]
    valid: Bool[Array, " cohort"]
    attack_states: PyTree
    honest_norms: PyTree
    variates: ControlVariates | None
    stored_updates: PyTree


class ClientInputs(NamedTuple):
    """What the clients of a round work with.

    Attributes:
        data: The training set.
        partition: Which samples each client holds.
        broadcast: What the server sent.
        key: The round's random key.
    """

    data: Samples
    partition: Partition
    broadcast: Broadcast
    key: Array


class _Role(enum.IntEnum):
    ABSENT = 0
    HONEST = 1
    FORGER = 2


class _ClientResult(NamedTuple):
    attack_state: PyTree
    valid: Array
    features: list[PyTree]
    norms: PyTree
    retained_update: PyTree
    variate: PyTree
    stored_update: PyTree


def get_evicted(policy: Policy, state: PyTree, cohort_size: int) -> Bool[Array, " cohort"]:
    """Return `policy.evicted(state)` as an array, and check its shape.

    Args:
        policy: Any policy, which may be user-defined.
        state: Its state for the cohort.
        cohort_size: The expected length.
    """
    with error_context("the policy"):
        evicted = jnp.asarray(policy.evicted(state), bool)
        if evicted.shape not in ((), (cohort_size,)):
            raise InputError(f"Policy.evicted must return shape {(cohort_size,)}, got {evicted.shape}")
    return jnp.broadcast_to(evicted, cohort_size)


def select_participants(federation: Federation, state: State, cohort: Cohort, key: Array) -> Participants:
    """Return which of the invited clients are admitted, and which of those free-ride.

    Args:
        federation: The run's components.
        state: The cohort's state after the last round.
        cohort: The sampler's choice.
        key: The round's random key.
    """
    is_admitted = cohort.is_invited & ~get_evicted(federation.policy, state.policy, len(cohort.client_ids))
    forgers = federation.schedule.sample_forgers(federation.free_riders, cohort.client_ids, state.round + 1, key)
    free_rider = is_admitted & forgers
    present = is_admitted & (federation.get_attack(cohort.client_ids).sends | ~free_rider)
    return Participants(client_ids=cohort.client_ids, present=present, free_rider=free_rider)


def run_clients(
    federation: Federation, state: State, participants: Participants, inputs: ClientInputs, pipeline: DetectorPipeline
) -> CohortResults:
    """Compute each client's update, measure it, and add it to the weighted mean.

    The updates are processed as a stream, so memory does not grow with the cohort unless the policy retains them.
    Under secure aggregation no update reaches the detectors or the policy: each client is measured on the mean.

    Args:
        federation: The run's components.
        state: The cohort's state after the last round.
        participants: What each client does.
        inputs: The clients' data and the broadcast.
        pipeline: Measures an update for the detectors.
    """
    clients = _Clients(federation, state, participants, inputs)
    client_ids, present, free_rider = participants
    positions, sizes = jnp.arange(len(client_ids)), jnp.asarray(inputs.partition.sizes)[client_ids]
    roles = jnp.where(present, jnp.where(free_rider, _Role.FORGER.value, _Role.HONEST.value), _Role.ABSENT.value)
    block_size = pipeline.view.get_client_block_size(len(client_ids))

    def measure_update(update: PyTree, position: Array, size: Array) -> list[PyTree]:
        return pipeline.measure(update, size, clients.get_canaries(position))

    def run_client(position: Array, role: Array, size: Array, attack_state: PyTree) -> tuple[_ClientResult, Model]:
        attack_state, (update, variate) = clients.compute_update(position, role, attack_state)
        valid = jnp.isfinite(optax.tree.norm(update))
        # A weight of 0 would not keep a NaN out of the sum.
        finite_update = trees.select(valid, update, optax.tree.zeros_like(update))
        with error_context("the policy"):
            retained_update = federation.policy.retain_update(finite_update.params)
            if federation.secure_aggregation and retained_update is not None:
                raise InputError("it needs each client's update, which secure_aggregation hides")
        result = _ClientResult(
            attack_state=attack_state,
            valid=valid,
            features=[] if federation.secure_aggregation else measure_update(update.params, position, size),
            norms=federation.get_attack().measure_norms(finite_update.params),
            retained_update=retained_update,
            variate=variate,
            stored_update=finite_update.params if federation.keeps_updates else None,
        )
        return result, trees.scale(size, finite_update)

    device_count = federation.blocks.client_device_count
    results, weighted_sum = map_and_sum(
        run_client, positions, roles, sizes, state.attacks, block_size=block_size, device_count=device_count
    )
    is_counted = present & results.valid
    is_honest = is_counted & ~free_rider
    mean = trees.scale(safe_divide(1, jnp.sum(sizes, where=is_counted)), weighted_sum)
    mean_norms = jax.tree.map(lambda leaf: compute_masked_mean(leaf, is_honest), results.norms)
    features = results.features
    if federation.secure_aggregation:
        measure_mean = functools.partial(measure_update, mean.params)
        features = map_blocks(measure_mean, positions, sizes, block_size=block_size, device_count=device_count)
    variates = None if state.variates is None else state.variates.update(client_ids, results.variate, is_honest)
    return CohortResults(
        updates=CohortUpdates(results.retained_update, mean.params, sizes, is_counted),
        statistics=mean.statistics,
        features=features,
        valid=results.valid,
        attack_states=results.attack_state,
        honest_norms=trees.select(is_honest.any(), mean_norms, state.honest_norms),
        variates=variates,
        stored_updates=results.stored_update,
    )


class _Clients:
    """Computes the update of the client at a position in the cohort."""

    def __init__(self, federation: Federation, state: State, participants: Participants, inputs: ClientInputs) -> None:
        self._federation = federation
        self._state = state
        self._participants = participants
        self._inputs = inputs
        self._honest_results = None
        if count := federation.blocks.training_client_count:
            # Under vmap a switch takes every branch, so the free-riders would train too.
            self._honest_results = jax.vmap(self._train)(jnp.arange(count))

    def get_canaries(self, position: Array) -> Samples | None:
        if not self._federation.canary.per_client:
            return self._inputs.broadcast.canaries
        return make_canaries(self._federation, self._inputs.data, self._inputs.partition, self._state, position)

    def compute_update(self, position: Array, role: Array, attack_state: PyTree) -> tuple[PyTree, LocalResult]:
        """Return the client's new attack state, and what it sends."""
        zeros = optax.tree.zeros_like(self._state.model)
        empty_result = LocalResult(zeros, zeros.params if self._state.variates else None)

        def forge() -> tuple[PyTree, LocalResult]:
            new_state, update = self._forge(position, attack_state)
            return new_state, empty_result._replace(update=zeros.replace(params=update))

        branches = {
            _Role.ABSENT: lambda: (attack_state, empty_result),
            _Role.HONEST: lambda: (attack_state, self._get_honest_result(position)),
            _Role.FORGER: forge,
        }
        return self._federation.learner.network.switch(role, [branches[member] for member in _Role])

    def _get_honest_result(self, position: Array) -> LocalResult:
        if self._honest_results is None:
            return self._train(position)
        return jax.tree.map(lambda leaf: leaf.at[position].get(mode="clip"), self._honest_results)

    def _train(self, position: Array) -> LocalResult:
        learner, groups = self._federation.learner, self._federation.groups
        broadcast, variates = self._inputs.broadcast, self._state.variates
        client_id = self._participants.client_ids[position]
        key = derive_key(self._inputs.key, "training", client_id)

        def train_with(settings: TrainSettings) -> LocalResult:
            return train_locally(
                learner=learner.replace(settings=settings.apply_schedule(broadcast.round)),
                global_model=broadcast.model,
                client_data=_get_client_dataset(self._federation, self._inputs, client_id),
                round_number=broadcast.round,
                canaries=self.get_canaries(position),
                canary_epochs=broadcast.canary_epochs,
                key=key,
                correction=None if variates is None else variates.get_correction(client_id),
            )

        update, variate = groups.train.apply(train_with, learner.settings, client_id, learner.network.switch)
        postprocess = functools.partial(postprocess_update, update=update, key=key)
        return LocalResult(groups.upload.apply(postprocess, learner.upload, client_id), variate)

    def _forge(self, position: Array, attack_state: PyTree) -> tuple[PyTree, PyTree]:
        """Return the attack's new state, and its update of the parameters."""
        client_ids, present, free_rider = self._participants
        client_id = client_ids[position]
        attack = self._federation.get_attack(client_id)
        attack_indices = self._federation.groups.attack.get_indices(client_ids)
        is_member = free_rider & (attack_indices == attack_indices[position])
        broadcast = self._inputs.broadcast.replace(
            own=_get_client_dataset(self._federation, self._inputs, client_id),
            canaries=self.get_canaries(position),
            coalition=Coalition(
                rank=jnp.sum(is_member & (client_ids < client_id)),
                size=jnp.sum(is_member),
                key=derive_key(self._inputs.key, "coalition", attack_indices[position]),
            ),
        )
        if attack.knows_peer:
            peer_position = jnp.argmax(present & ~free_rider)
            broadcast = broadcast.replace(
                compute_peer_update=lambda: self._get_honest_result(peer_position).update.params
            )
        learner, groups = self._federation.learner, self._federation.groups
        key = derive_key(self._inputs.key, "forgery", client_id)

        def forge_with(settings: TrainSettings, upload: UploadSettings) -> tuple[PyTree, PyTree]:
            client_learner = learner.replace(settings=settings.apply_schedule(broadcast.round), upload=upload)
            with error_context("the attack"):
                result = attack.forge(attack_state, broadcast.replace(learner=client_learner), key)
                new_state, update = unpack_hook_result("Attack.forge", result, "update")
                check_state_types(attack_state, new_state)
                check_update_shapes("Attack.forge", update, broadcast.model.params)
            return new_state, update

        def select_upload(settings: TrainSettings) -> tuple[PyTree, PyTree]:
            forge = functools.partial(forge_with, settings)
            return groups.upload.apply(forge, learner.upload, client_id, learner.network.switch)

        return groups.train.apply(select_upload, learner.settings, client_id, learner.network.switch)


def _get_client_dataset(federation: Federation, inputs: ClientInputs, client_id: Array) -> ClientDataset:
    indices = inputs.partition.clients[client_id]
    size = len(indices) if federation.blocks.equal_sizes else inputs.partition.sizes[client_id]
    return ClientDataset(inputs.data, indices, size)
