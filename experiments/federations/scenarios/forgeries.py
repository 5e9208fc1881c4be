"""Strategies that produce an update without training in the current round."""

import torch

from .harness import History, Strategy, Tensors, subtract_tensors
from .transforms import Transform, apply_transform


def transform_global_update(transform: Transform) -> Strategy:
    return apply_transform(History.compute_global_update, transform)


def average_global_updates(history: History) -> Tensors:
    """Return the exponential moving average of the global updates, with decay 0.6."""
    average = {name: torch.zeros_like(tensor) for name, tensor in history.weights.items()}
    for index in range(history.round_index):
        update = subtract_tensors(history.checkpoints[index + 1], history.checkpoints[index])
        average = {name: tensor.lerp(update[name], 0.4) for name, tensor in average.items()}
    return average


def decay_weights(history: History) -> Tensors:
    return {name: -1e-3 * tensor for name, tensor in history.weights.items()}


def extrapolate_checkpoints(history: History) -> Tensors:
    """Extrapolate the last three checkpoints quadratically."""
    one_round = history.compute_global_update(1)
    two_rounds = history.compute_global_update(2)
    return {name: 3 * one_round[name] - two_rounds[name] for name in one_round}


def resend_first_update(strategy: Strategy, transform: Transform) -> Strategy:
    """Send the update of `strategy` once, and `transform` of that update in all later rounds."""
    first_update: Tensors = {}

    def compute_update(history: History) -> Tensors:
        if first_update:
            return {name: transform(tensor) for name, tensor in first_update.items()}
        first_update.update(strategy(history))
        return first_update

    return compute_update


def copy_peer_update(peer_name: str, delay: int = 0) -> Strategy:
    """Copy the update that `peer_name` sent `delay` rounds ago. With `delay=0`, the peer must run first."""

    def compute_update(history: History) -> Tensors:
        if history.round_index < delay:
            return {name: torch.zeros_like(tensor) for name, tensor in history.weights.items()}
        return history.updates[history.round_index - delay][peer_name]

    return compute_update


def switch_strategy(before: Strategy, after: Strategy, switch_round: int) -> Strategy:
    def compute_update(history: History) -> Tensors:
        return (before if history.round_index < switch_round else after)(history)

    return compute_update
