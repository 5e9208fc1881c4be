"""A policy admits clients and aggregates their updates. It is the only way in which detection changes training."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, override

import optax
from jaxtyping import Array, Bool, PyTree

from frida_jax.core import trees
from frida_jax.core.component import Component
from frida_jax.core.hook_results import check_state_types, check_update_shapes, unpack_hook_result
from frida_jax.detection.pipeline import Verdict
from frida_jax.detection.view import ServerView
from frida_jax.server.aggregators import Aggregator, CohortUpdates


class Aggregate(NamedTuple):
    """The result of a round's aggregation.

    Attributes:
        state: The policy's new state.
        update: The global update of the parameters.
        verdict: The policy's own verdict on the clients, if it `has_verdict`.
    """

    state: PyTree
    update: PyTree
    verdict: Verdict | None = None


class Policy(Component):
    """Admits every client, and averages all updates by sample count.

    An admission policy overrides `init`, `review` and `evicted`.

    Attributes:
        has_verdict: Whether `aggregate` returns a verdict, which is stored like a detector's.
    """

    has_verdict: ClassVar[bool] = False

    def init(self, parameters: int, clients: int) -> PyTree:
        """Return the state for round 1.

        Args:
            parameters: The number of entries in an update.
            clients: The number of clients.
        """
        return None

    def evicted(self, state: PyTree) -> Bool[Array, " clients"] | bool:
        """Return which clients take no further part.

        Args:
            state: The policy's state.
        """
        return False

    def review(self, state: PyTree, verdicts: Mapping[str, Verdict]) -> PyTree:
        """Return the new state after a round's detection.

        Args:
            state: The policy's state.
            verdicts: Each detector's verdict on the round, by label.
        """
        return state

    def retain_update(self, update: PyTree) -> PyTree:
        """Return what to hold of an update until all have arrived: by default, nothing.

        Args:
            update: One client's change of the parameters.
        """
        return None

    def aggregate(self, state: PyTree, updates: CohortUpdates, view: ServerView) -> Aggregate:
        """Return the round's global update.

        Args:
            state: What `review` returned.
            updates: The cohort's updates.
            view: What the server knows in this round.
        """
        return Aggregate(state, updates.mean)


class ComposedPolicy(Policy):
    """An admission policy with another aggregator than FedAvg. Its state is the pair of theirs.

    Attributes:
        admission: Decides who takes part.
        aggregator: Combines the updates.
    """

    admission: Policy
    aggregator: Aggregator

    @override
    def init(self, parameters: int, clients: int) -> tuple[PyTree, PyTree]:
        return self.admission.init(parameters, clients), self.aggregator.init(parameters, clients)

    @override
    def evicted(self, state: tuple[PyTree, PyTree]) -> Bool[Array, " clients"] | bool:
        return self.admission.evicted(state[0])

    @override
    def review(self, state: tuple[PyTree, PyTree], verdicts: Mapping[str, Verdict]) -> tuple[PyTree, PyTree]:
        return self.admission.review(state[0], verdicts), state[1]

    @override
    def retain_update(self, update: PyTree) -> PyTree:
        return self.aggregator.retain_update(update)

    @override
    def aggregate(self, state: tuple[PyTree, PyTree], updates: CohortUpdates, view: ServerView) -> Aggregate:
        result = self.aggregator.aggregate(state[1], updates, view)
        aggregator_state, update = unpack_hook_result("Aggregator.aggregate", result, "update")
        check_state_types(state[1], aggregator_state)
        check_update_shapes("Aggregator.aggregate", update, updates.mean)
        update = trees.select(updates.present.any(), update, optax.tree.zeros_like(update))
        return Aggregate((state[0], aggregator_state), update)
