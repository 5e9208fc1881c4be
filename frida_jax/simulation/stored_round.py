"""What `execution.keep_updates` stores of a round."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from frida_jax.models.protocol import Model
from frida_jax.simulation.state import State


class StoredRound(NamedTuple):
    """All that training gives to the detectors and to their rows. The field names are paths in stored files.

    Attributes:
        model: The global model that the clients received.
        last_update: The last change of its parameters.
        updates: Each client's change of the parameters, on a new first axis. An absent or invalid one is zeros.
        client_ids: The cohort's ids.
        free_rider: Which clients free-rode.
        valid: Which updates are finite.
        present: Which clients sent an update.
        evicted: Which clients are evicted.
        accuracy: The new global model's test accuracy, or NaN in a round without a test.
        loss: Its mean test loss, or NaN.
        diverged: `RoundMetrics.diverged`.
    """

    model: Model
    last_update: PyTree
    updates: PyTree
    client_ids: Int[Array, " clients"]
    free_rider: Bool[Array, " clients"]
    valid: Bool[Array, " clients"]
    present: Bool[Array, " clients"]
    evicted: Bool[Array, " clients"]
    accuracy: Float[Array, ""]
    loss: Float[Array, ""]
    diverged: Bool[Array, ""]

    @classmethod
    def get_shapes(cls, state: State, cohort_size: int) -> Self:
        """Return a round with `jax.ShapeDtypeStruct` leaves.

        Args:
            state: The run's state, or its shapes.
            cohort_size: The number of clients in a round.
        """

        def make_round(model: Model) -> StoredRound:
            mask, scalar = jnp.zeros(cohort_size, bool), jnp.float32(0)
            return cls(
                model=model,
                last_update=model.params,
                updates=jax.vmap(lambda: model.params, axis_size=cohort_size)(),
                client_ids=jnp.arange(cohort_size),
                free_rider=mask,
                valid=mask,
                present=mask,
                evicted=mask,
                accuracy=scalar,
                loss=scalar,
                diverged=mask[0],
            )

        return jax.eval_shape(make_round, state.model)


# The fields that a `StoredRound` shares with `RoundMetrics`.
METRIC_FIELDS = StoredRound._fields[StoredRound._fields.index("client_ids") :]
