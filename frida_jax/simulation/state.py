"""What a run carries from round to round."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, Int, PyTree

from frida_jax.attacks.attack import Broadcast
from frida_jax.client.scaffold import ControlVariates, init_variates
from frida_jax.core import trees
from frida_jax.core.errors import error_context
from frida_jax.core.hook_results import check_state_types
from frida_jax.core.keys import check_storable, derive_key, make_key
from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.detection.pipeline import DetectorState, init_detector_states
from frida_jax.detection.view import ServerView
from frida_jax.models.protocol import Model
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.label_counts import make_empty_label_counts
from frida_jax.simulation.population import ClientFields, Population, Slots


class State(struct.PyTreeNode):
    """A run's state. The field names are paths in stored checkpoints.

    `attacks`, `detectors` and `policy` may have client axes. All other fields are shared.

    Attributes:
        seed: The run's seed, from which every key is derived.
        round: The number of finished rounds.
        model: The global model.
        last_update: The last change of its parameters, or zeros before round 1.
        attacks: Each client's state as a free-rider.
        detectors: Each detector's state, by label.
        policy: The policy's state.
        attack_memory: What the attack remembers for all free-riders.
        honest_norms: Each tensor's mean norm in the last honest updates, for an attack that `knows_norms`.
        server_optimizer: The server optimizer's state.
        slots: Whose entries the large per-client states hold, or None if they hold every client's.
        variates: SCAFFOLD's control variates, if the clients use them.
    """

    seed: Array
    round: Array
    model: Model
    last_update: PyTree
    attacks: PyTree = None
    detectors: dict[str, DetectorState] = struct.field(default_factory=dict)
    policy: PyTree = None
    attack_memory: PyTree = None
    honest_norms: PyTree = None
    server_optimizer: optax.OptState = None
    slots: Slots | None = None
    variates: ControlVariates | None = None

    def gather_cohort(self, federation: Federation, view: ServerView, client_ids: Int[Array, " cohort"]) -> Self:
        """Return the state with only the cohort on its client axes.

        Args:
            federation: The run's components.
            view: The round's view, which gives the shapes of the detectors' states.
            client_ids: The cohort's ids, in increasing order.
        """
        if len(client_ids) == federation.client_count:
            return self
        population = _make_population(federation, view)
        return self.replace(**population.gather(self._client_fields, self.slots, client_ids, self.round + 1)._asdict())

    def advance(self, **changes: PyTree) -> Self:
        """Return the state after one more round, and check that the components' states have kept their types.

        Args:
            **changes: The fields that the round changed, apart from `round`.
        """
        new_state = self.replace(round=self.round + 1, **changes)
        with error_context("the attack's memory"):
            check_state_types(self.attack_memory, new_state.attack_memory)
        with error_context("the policy"):
            check_state_types(self.policy, new_state.policy)
        for label, old in self.detectors.items():
            new = new_state.detectors[label]
            with error_context(f"detector {label!r}"):
                if old.scores is not None:  # A `FeatureRecorder` returns its features in place of None.
                    check_state_types(old.scores, new.scores)
                check_state_types(old.rule, new.rule)
                check_state_types(old.memories, new.memories)
        return new_state

    def scatter_cohort(
        self, federation: Federation, view: ServerView, client_ids: Int[Array, " cohort"], cohort_state: Self
    ) -> Self:
        """Return the state with the cohort's entries and all shared fields replaced.

        Args:
            federation: The run's components.
            view: The round's view, which gives the shapes of the detectors' states.
            client_ids: The cohort's ids, in increasing order.
            cohort_state: The new values, with the shapes that `gather_cohort` returns.
        """
        if len(client_ids) == federation.client_count:
            return cohort_state
        fields, slots = _make_population(federation, view).scatter(
            self._client_fields, self.slots, client_ids, self.round + 1, cohort_state._client_fields
        )
        return cohort_state.replace(**fields._asdict(), slots=slots)

    @property
    def _client_fields(self) -> ClientFields:
        return ClientFields(self.attacks, self.detectors, self.policy)


@jax.jit
def init_state(federation: Federation, data: Samples, partition: Partition, seed: ArrayLike) -> State:
    """Return the state before round 1.

    Args:
        federation: The run's components.
        data: The training set.
        partition: Which samples each client, and the server, holds.
        seed: The run's seed.
    """
    attack, model = federation.get_attack(), federation.learner.network.init(derive_key(make_key(seed), "model"))
    zeros = optax.tree.zeros_like(model.params)
    state = State(
        seed=jnp.asarray(seed),
        round=jnp.zeros((), jnp.int32),
        model=model,
        last_update=zeros,
        honest_norms=attack.measure_norms(zeros),
        server_optimizer=federation.server_optimizer.init(model.params),
        variates=init_variates(model.params, federation.client_count) if federation.learner.settings.scaffold else None,
    )
    view = make_server_view(federation, data, partition, state)
    with error_context("the attack"):
        state = state.replace(attack_memory=attack.init_memory(make_broadcast(view, state, federation.cohort_size)))
        check_storable(state.attack_memory)
    if federation.cohort_size == federation.client_count:
        fields, slots = _init_client_fields(federation, view, federation.client_count), None
    else:
        fields, slots = _make_population(federation, view).init()
    return trees.remove_weak_types(state.replace(**fields._asdict(), slots=slots))


def make_server_view(federation: Federation, data: Samples, partition: Partition, state: State) -> ServerView:
    """Return what the server knows in the next round.

    Args:
        federation: The run's components.
        data: The training set.
        partition: Which samples the server holds.
        state: The state after the last round.
    """
    canary, learner = federation.canary, federation.learner
    return ServerView(
        model=state.model,
        last_update=state.last_update,
        round=state.round + 1,
        learner=learner.replace(settings=learner.settings.apply_schedule(state.round + 1)),
        samples=_get_server_samples(data, partition),
        canaries=make_canaries(federation, data, partition, state),
        # That count would show a detector which clients always forge.
        blocks=dataclasses.replace(federation.blocks, training_client_count=None),
        canary_epochs=canary.epochs,
        random_labels=canary.kind == "noise",
        secret=jax.random.key_data(_make_server_key(state))[0],
        secure_aggregation=federation.secure_aggregation,
        has_mixed_training=bool(federation.groups.train.values),
        has_cohorts=federation.cohort_size < federation.client_count,
        has_blended_canaries=canary.is_blended(len(partition.canaries), _get_canary_set_index(federation, state)),
        label_counts=make_empty_label_counts(federation),
    )


def make_canaries(
    federation: Federation, data: Samples, partition: Partition, state: State, position: ArrayLike = 0
) -> Samples | None:
    """Return the canaries of the next round, or None if there are none.

    Args:
        federation: The run's components.
        data: The training set.
        partition: Which samples the server holds.
        state: The state after the last round.
        position: With `canary.per_client`, the index in the cohort of the client that gets them.
    """
    canary, key = federation.canary, _make_server_key(state)
    if not canary.size:
        return None
    if canary.kind == "noise":
        key = derive_key(key, "client", position) if canary.per_client else key
        return canary.make_noise(federation.learner.network, _get_server_samples(data, partition), key, state.round)
    return canary.select_from_pool(data, partition.canaries, key, _get_canary_set_index(federation, state, position))


def make_broadcast(view: ServerView, state: State, cohort_size: int) -> Broadcast:
    """Return what every client sees in the next round: the view without the server's samples and secret.

    Args:
        view: The server's view of that round.
        state: The state after the last round.
        cohort_size: The number of clients in the round.
    """
    return Broadcast(
        model=view.model,
        last_update=view.last_update,
        round=view.round,
        clients=cohort_size,
        learner=view.learner,
        canaries=view.canaries,
        canary_epochs=view.canary_epochs,
        memory=state.attack_memory,
        honest_norms=state.honest_norms,
    )


def _get_canary_set_index(federation: Federation, state: State, position: ArrayLike = 0) -> Array:
    return state.round * federation.cohort_size + position if federation.canary.per_client else state.round


def _make_server_key(state: State) -> Array:
    return derive_key(make_key(state.seed), "server")


def _get_server_samples(data: Samples, partition: Partition) -> Samples | None:
    return data.take(partition.server) if len(partition.server) else None


def _init_client_fields(federation: Federation, view: ServerView, client_count: int) -> ClientFields:
    params = view.model.params
    with error_context("the attack"):
        attacks = jax.vmap(lambda: federation.get_attack().init(params), axis_size=client_count)()
        check_storable(attacks)
    with error_context("the policy"):
        policy = federation.policy.init(optax.tree.size(params), client_count)
    return ClientFields(attacks, init_detector_states(federation.detectors, view, client_count), policy)


def _make_population(federation: Federation, view: ServerView) -> Population:
    init = functools.partial(_init_client_fields, federation, view)
    return Population(init, federation.client_count, max(federation.tracked_clients, federation.cohort_size))
