"""A round followed by a test of the global model, with the results in the form in which they are stored."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.detection.pipeline import Verdict
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.round import run_round
from frida_jax.simulation.state import State
from frida_jax.simulation.stored_round import METRIC_FIELDS, StoredRound


class RoundMetrics(NamedTuple):
    """One round's results.

    The detectors are in the order of their sorted labels, followed by any verdict of the policy.

    Attributes:
        score: Each detector's `Verdict.score`.
        suspicion: Each detector's `Verdict.suspicion`.
        flagged: Each detector's `Verdict.flagged`.
        free_rider: Which clients free-rode.
        valid: Which updates are finite.
        present: Which clients sent an update.
        evicted: Which clients are evicted.
        accuracy: The global model's accuracy on the test set, or NaN in a round without a test.
        loss: Its mean loss there, or NaN.
        diverged: Whether the test loss is not finite, or honest clients took part and none sent a valid update.
        client_ids: The id of each entry on the axis "clients", which is the round's cohort.
        stored_round: What to store for later detectors if the federation `keeps_updates`, or else None.
    """

    score: Float[Array, "detectors clients"]
    suspicion: Float[Array, "detectors clients"]
    flagged: Bool[Array, "detectors clients"]
    free_rider: Bool[Array, " clients"]
    valid: Bool[Array, " clients"]
    present: Bool[Array, " clients"]
    evicted: Bool[Array, " clients"]
    accuracy: Float[Array, ""]
    loss: Float[Array, ""]
    diverged: Bool[Array, ""]
    client_ids: Int[Array, " clients"]
    stored_round: StoredRound | None = None


def stack_verdicts(
    verdicts: Mapping[str, Verdict], policy_verdict: Verdict | None, cohort_size: int
) -> tuple[Array, Array, Array]:
    """Return the first three fields of `RoundMetrics`.

    Args:
        verdicts: Each detector's verdict, by label.
        policy_verdict: The policy's own verdict, if it has one.
        cohort_size: The number of clients in the round.
    """
    ordered = [verdicts[label] for label in sorted(verdicts)] + ([policy_verdict] if policy_verdict else [])
    shape = len(ordered), cohort_size
    return (
        jnp.array([verdict.score for verdict in ordered], jnp.float32).reshape(shape),
        jnp.array([verdict.suspicion for verdict in ordered], jnp.float32).reshape(shape),
        jnp.array([verdict.flagged for verdict in ordered], bool).reshape(shape),
    )


@jax.jit
def run_and_evaluate_round(
    federation: Federation,
    train: Samples,
    test: Samples,
    partition: Partition,
    state: State,
    is_tested: ArrayLike = True,
) -> tuple[State, RoundMetrics]:
    """Return the state after one more round, and that round's results.

    Args:
        federation: The run's components.
        train: The training set.
        test: The test set.
        partition: Which training samples each client, and the server, holds.
        state: What `init_state`, or the last round, returned.
        is_tested: Whether to test the global model after the round.
    """
    new_state, info = run_round(federation, train, partition, state)

    def test_model() -> tuple[Array, Array]:
        logits = federation.learner.logits(new_state.model, test)
        return jnp.mean(logits.argmax(axis=1) == test.labels), federation.learner.loss(logits, test.labels).mean()

    accuracy, loss = jax.lax.cond(is_tested, test_model, lambda: (jnp.float32(jnp.nan), jnp.float32(jnp.nan)))
    is_honest = info.present & ~info.free_rider
    metrics = RoundMetrics(
        *stack_verdicts(info.verdicts, info.policy_verdict, len(is_honest)),
        free_rider=info.free_rider,
        valid=info.valid,
        present=info.present,
        evicted=info.evicted,
        accuracy=accuracy,
        loss=loss,
        diverged=(is_tested & ~jnp.isfinite(loss)) | (is_honest.any() & ~(is_honest & info.valid).any()),
        client_ids=info.client_ids,
    )
    if federation.keeps_updates:
        fields = {name: getattr(metrics, name) for name in METRIC_FIELDS}
        metrics = metrics._replace(
            stored_round=StoredRound(state.model, state.last_update, info.stored_updates, **fields)
        )
    return new_state, metrics
