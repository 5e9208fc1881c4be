"""The federation server, and the verdict sets that a scenario can assign to a client."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

type Tensors = dict[str, torch.Tensor]

MUST_CLEAR = frozenset({"ok"})
MUST_NOT_FLAG = frozenset({"ok", "no verdict"})
MUST_FLAG = frozenset({"free-rider"})
MUST_NOT_CLEAR = frozenset({"free-rider", "no verdict"})


def subtract_tensors(left: Tensors, right: Tensors) -> Tensors:
    return {name: left[name] - right[name] for name in left}


@dataclass
class History:
    """Global weights and client updates, indexed by round. The last entry of each list is the current round."""

    checkpoints: list[Tensors]
    updates: list[dict[str, Tensors]] = field(default_factory=list)

    @property
    def round_index(self) -> int:
        return len(self.checkpoints) - 1

    @property
    def weights(self) -> Tensors:
        return self.checkpoints[-1]

    def compute_global_update(self, round_count: int = 1) -> Tensors:
        """Return the change of the global weights over the last `round_count` rounds, which is zero in round 0."""
        return subtract_tensors(self.weights, self.checkpoints[max(self.round_index - round_count, 0)])


type Strategy = Callable[[History], Tensors]
"""Computes a client's update for the current round."""


@dataclass(frozen=True)
class Client:
    """`encode_weights` is applied to each tensor of the reply, after the update is added to the global weights."""

    compute_update: Strategy
    allowed_verdicts: frozenset[str]
    encode_weights: Callable[[torch.Tensor], torch.Tensor] = torch.clone

    @property
    def is_honest(self) -> bool:
        return "ok" in self.allowed_verdicts


@dataclass(frozen=True)
class Federation:
    """A single-use federation: clients keep optimizer and compressor state between rounds."""

    initial_weights: Tensors
    compute_global_loss: Callable[[Tensors], float]
    clients: dict[str, Client]
    round_count: int = 12
    server_momentum: float = 0.0
    absent_client_count: int = 0

    def run_rounds(self) -> Iterator[tuple[Tensors, dict[str, Tensors]]]:
        """Yield each round's global weights and replies. Clients run in insertion order and have equal weight."""
        history = History([self.initial_weights])
        for _ in range(self.round_count):
            weights = history.weights
            replies = {}
            absent_indices = torch.randperm(len(self.clients))[: self.absent_client_count].tolist()
            history.updates.append({})
            for index, (client_name, client) in enumerate(self.clients.items()):
                if index in absent_indices:
                    continue
                update = client.compute_update(history)
                replies[client_name] = {name: client.encode_weights(weights[name] + update[name]) for name in weights}
                history.updates[-1][client_name] = subtract_tensors(replies[client_name], weights)
            yield weights, replies
            history.checkpoints.append(self._aggregate_updates(history))

    def _aggregate_updates(self, history: History) -> Tensors:
        updates = history.updates[-1].values()
        velocity = history.compute_global_update()
        return {
            name: tensor
            + sum(update[name] for update in updates) / len(updates)
            + self.server_momentum * velocity[name]
            for name, tensor in history.weights.items()
        }
