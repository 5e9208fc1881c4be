"""A round without training: the detectors run on stored updates, as they would have in the simulation."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from frida_jax.core import trees
from frida_jax.core.mapping import map_blocks
from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.detection.pipeline import DetectorPipeline
from frida_jax.models.protocol import Model
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.label_counts import declare_label_counts
from frida_jax.simulation.metrics import RoundMetrics, stack_verdicts
from frida_jax.simulation.round import make_round_key
from frida_jax.simulation.state import State, init_state, make_canaries, make_server_view
from frida_jax.simulation.stored_round import METRIC_FIELDS, StoredRound


def init_replay_state(federation: Federation, data: Samples, partition: Partition, seed: ArrayLike) -> State:
    """Return the state before round 1, without the fields that only training needs.

    Args:
        federation: The run's components.
        data: The training set.
        partition: Which samples each client, and the server, holds.
        seed: The run's seed.
    """
    return _remove_training_fields(init_state(federation, data, partition, seed))


def replay_round(
    federation: Federation, data: Samples, partition: Partition, state: State, stored: StoredRound
) -> tuple[State, RoundMetrics]:
    """Return the state after one more round, and that round's results. The policy gives no verdict.

    Args:
        federation: The run's components, with any detectors.
        data: The training set.
        partition: Which samples each client, and the server, holds.
        state: What `init_replay_state`, or the last round, returned.
        stored: What the simulation stored of this round.
    """
    state = state.replace(model=stored.model, last_update=stored.last_update)
    view = make_server_view(federation, data, partition, state)
    cohort_state = state.gather_cohort(federation, view, stored.client_ids)
    key = make_round_key(state)
    view = declare_label_counts(view, data, partition, stored.client_ids, stored.free_rider, key)
    pipeline = DetectorPipeline(federation.detectors, cohort_state.detectors, view, key)

    def measure_update(update: PyTree, position: Array, size: Array) -> list[PyTree]:
        return pipeline.measure(update, size, make_canaries(federation, data, partition, state, position))

    cohort_size = len(stored.client_ids)
    positions, sizes = jnp.arange(cohort_size), jnp.asarray(partition.sizes)[stored.client_ids]
    block_size = view.get_client_block_size(cohort_size)
    features = map_blocks(measure_update, stored.updates, positions, sizes, block_size=block_size)
    detector_states, verdicts = pipeline.evaluate(features, stored.present & stored.valid)

    cohort_state = cohort_state.advance(detectors=detector_states)
    new_state = trees.remove_weak_types(state.scatter_cohort(federation, view, stored.client_ids, cohort_state))
    fields = {name: getattr(stored, name) for name in METRIC_FIELDS}
    return _remove_training_fields(new_state), RoundMetrics(*stack_verdicts(verdicts, None, cohort_size), **fields)


def _remove_training_fields(state: State) -> State:
    return State(
        seed=state.seed,
        round=state.round,
        model=Model({}),
        last_update=None,
        attacks=state.attacks,
        detectors=state.detectors,
        policy=state.policy,
        slots=state.slots,
    )
