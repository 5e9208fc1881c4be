"""Local training of honest clients."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from .data import Shard
from .harness import History, Tensors, subtract_tensors


def compute_task_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the mean squared error for floating-point `targets`, and the cross-entropy for integer `targets`."""
    return (functional.mse_loss if targets.is_floating_point() else functional.cross_entropy)(outputs, targets)


@torch.no_grad()
def compute_mean_loss(model: nn.Module, shards: list[Shard], weights: Tensors) -> float:
    model = copy.deepcopy(model).eval()
    model.load_state_dict(weights)
    return sum(compute_task_loss(model(inputs), targets).item() for inputs, targets in shards) / len(shards)


@dataclass(frozen=True)
class TrainingConfig:
    """`proximal_weight` is FedProx's μ. From round `decay_round`, the learning rate is multiplied by 0.1."""

    optimizer_type: Callable[..., torch.optim.Optimizer]
    learning_rate: float
    step_count: int = 6
    batch_size: int = 32
    proximal_weight: float = 0.0
    decay_round: int | None = None


class LocalTrainer:
    """A `Strategy` that trains a private copy of `model`. The optimizer state persists between rounds."""

    def __init__(self, model: nn.Module, shard: Shard, config: TrainingConfig) -> None:
        self.model = copy.deepcopy(model)
        self.shard = shard
        self.config = config
        self.optimizer = config.optimizer_type(self.model.parameters(), lr=config.learning_rate)

    def __call__(self, history: History) -> Tensors:
        config = self.config
        self.model.load_state_dict(history.weights)
        if config.decay_round is not None and history.round_index >= config.decay_round:
            self.optimizer.param_groups[0]["lr"] = 0.1 * config.learning_rate
        for indices in torch.randint(len(self.shard.inputs), (config.step_count, config.batch_size)):
            self.optimizer.step(partial(self._compute_gradients, indices, history.weights))
        return subtract_tensors(self.model.state_dict(), history.weights)

    def _compute_gradients(self, indices: torch.Tensor, global_weights: Tensors) -> None:
        self.optimizer.zero_grad()
        compute_task_loss(self.model(self.shard.inputs[indices]), self.shard.targets[indices]).backward()
        if self.config.proximal_weight:
            for name, parameter in self.model.named_parameters():
                parameter.grad += self.config.proximal_weight * (parameter.detach() - global_weights[name])
