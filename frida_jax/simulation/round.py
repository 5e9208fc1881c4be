"""One round of federated learning, as a pure function."""

from typing import NamedTuple

import jax
import optax
from jaxtyping import Array, Bool, Int, PyTree

from frida_jax.attacks.attack import Broadcast
from frida_jax.core import trees
from frida_jax.core.errors import error_context
from frida_jax.core.keys import derive_key, make_key
from frida_jax.core.precision import highest_matmul_precision
from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.detection.pipeline import DetectorPipeline, Verdict
from frida_jax.detection.view import ServerView
from frida_jax.models.protocol import Model
from frida_jax.simulation.clients import ClientInputs, Participants, get_evicted, run_clients, select_participants
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.label_counts import declare_label_counts
from frida_jax.simulation.state import State, make_broadcast, make_canaries, make_server_view


class RoundInfo(NamedTuple):
    """What happened in a round. Each array has an entry for each client of the cohort.

    Attributes:
        client_ids: The cohort's ids.
        present: Whether the client sent an update.
        free_rider: Whether it free-rode.
        valid: False for an update that holds NaN or infinity, or whose norm overflows.
        evicted: Whether it was evicted, in this round or an earlier one.
        verdicts: Each detector's verdict, by label.
        policy_verdict: The policy's own verdict, if it has one.
        stored_updates: The stacked updates of the parameters if the federation `keeps_updates`, or else None.
    """

    client_ids: Int[Array, " cohort"]
    present: Bool[Array, " cohort"]
    free_rider: Bool[Array, " cohort"]
    valid: Bool[Array, " cohort"]
    evicted: Bool[Array, " cohort"]
    verdicts: dict[str, Verdict]
    policy_verdict: Verdict | None
    stored_updates: PyTree = None


def make_round_key(state: State) -> Array:
    """Return the random key of the next round.

    Args:
        state: The state after the last round.
    """
    return derive_key(make_key(state.seed), "round", state.round + 1)


@jax.jit
def run_round(federation: Federation, data: Samples, partition: Partition, state: State) -> tuple[State, RoundInfo]:
    """Return the state after one more round, and what happened in it.

    Args:
        federation: The run's components.
        data: The training set.
        partition: Which samples each client, and the server, holds.
        state: What `init_state`, or the last round, returned.
    """
    view = make_server_view(federation, data, partition, state)
    key = make_round_key(state)

    # Sample a cohort, and decide who takes part.
    cohort = federation.sampler.sample_cohort(federation.client_count, key)
    cohort_state = state.gather_cohort(federation, view, cohort.client_ids)
    participants = select_participants(federation, cohort_state, cohort, key)
    view = declare_label_counts(view, data, partition, participants.client_ids, participants.free_rider, key)

    # Broadcast the model. Each client trains or forges, and the detectors measure its update.
    broadcast = _prepare_broadcast(federation, data, partition, state, view, participants)
    pipeline = DetectorPipeline(federation.detectors, cohort_state.detectors, view, key)
    inputs = ClientInputs(data, partition, broadcast, key)
    results = run_clients(federation, cohort_state, participants, inputs, pipeline)

    # Detect free-riders, then aggregate.
    detector_states, verdicts = pipeline.evaluate(results.features, results.updates.present)
    with error_context("the policy"), highest_matmul_precision():
        policy_state = federation.policy.review(cohort_state.policy, verdicts)
        aggregate = federation.policy.aggregate(policy_state, results.updates, view)

    # Apply the aggregate, and store the cohort's new state.
    optimizer = federation.server_optimizer
    step, optimizer_state = optimizer.compute_step(state.server_optimizer, aggregate.update, state.model.params)
    cohort_state = cohort_state.advance(
        model=optax.tree.add(state.model, Model(step, results.statistics)),
        last_update=step,
        attacks=results.attack_states,
        detectors=detector_states,
        policy=aggregate.state,
        attack_memory=broadcast.memory,
        honest_norms=results.honest_norms,
        server_optimizer=optimizer_state,
        variates=results.variates,
    )
    state = trees.remove_weak_types(state.scatter_cohort(federation, view, cohort.client_ids, cohort_state))
    return state, RoundInfo(
        client_ids=participants.client_ids,
        present=participants.present,
        free_rider=participants.free_rider,
        valid=results.valid,
        evicted=get_evicted(federation.policy, aggregate.state, len(cohort.client_ids)),
        verdicts=verdicts,
        policy_verdict=aggregate.verdict,
        stored_updates=results.stored_updates,
    )


def _prepare_broadcast(
    federation: Federation,
    data: Samples,
    partition: Partition,
    state: State,
    view: ServerView,
    participants: Participants,
) -> Broadcast:
    """Return the round's broadcast, with the attack's shared memory updated from it."""
    broadcast = make_broadcast(view, state, len(participants.client_ids))
    if view.has_private_canaries:  # `Attack.remember` gets the canaries of the first free-rider.
        canaries = make_canaries(federation, data, partition, state, participants.free_rider.argmax())
        broadcast = broadcast.replace(canaries=canaries)
    with error_context("the attack"):
        return broadcast.replace(memory=federation.get_attack().remember(broadcast))
