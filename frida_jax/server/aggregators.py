"""Aggregators combine a cohort's updates into one."""

from typing import NamedTuple, override

from jaxtyping import Array, Bool, Float, Int, PyTree

from frida_jax.core.component import Component
from frida_jax.detection.view import ServerView

UpdateMatrix = Float[Array, "clients parameters"]


class CohortUpdates(NamedTuple):
    """A round's updates of the parameters.

    Attributes:
        stacked: What `retain_update` returned for each client, on a new first axis. An absent client's update is zeros.
        mean: The mean of the present clients' updates, weighted by `sizes`.
        sizes: Each client's sample count.
        present: Which clients sent a valid update.
    """

    stacked: PyTree
    mean: PyTree
    sizes: Int[Array, " clients"]
    present: Bool[Array, " clients"]


class Aggregator(Component):
    """Combines a round's updates. A subclass defines `aggregate`, and `init` if it has state.

    Running statistics, such as BatchNorm's, are always averaged by sample count.
    """

    def init(self, parameter_count: int, client_count: int) -> PyTree:
        """Return the state that `aggregate` gets in round 1.

        For a state in the structure of the parameters, store a vector, and use `jax.flatten_util.ravel_pytree`.

        Args:
            parameter_count: The number of entries in an update.
            client_count: The number of clients.
        """
        return None

    def retain_update(self, update: PyTree) -> PyTree:
        """Return what to hold of an update until all have arrived: by default, all of it.

        Args:
            update: One client's change of the parameters.
        """
        return update

    def aggregate(self, state: PyTree, updates: CohortUpdates, view: ServerView) -> tuple[PyTree, PyTree]:
        """Return the new state, and the global update in the structure of the parameters.

        In a round with no present client, the update is replaced by zeros.

        Args:
            state: What `init`, or the last round, returned.
            updates: The cohort's updates.
            view: What the server knows in this round.
        """
        raise NotImplementedError(f"{type(self).__name__} must define aggregate(self, state, updates, view)")


class FedAvg(Aggregator):
    """The mean update, weighted by sample count (McMahan et al., 2017). It streams: no update is retained."""

    @override
    def retain_update(self, update: PyTree) -> None:
        return None

    @override
    def aggregate(self, state: PyTree, updates: CohortUpdates, view: ServerView) -> tuple[PyTree, PyTree]:
        return state, updates.mean
