"""The constraints of the strategies that Flower ships."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
from flwr.common import parameters_to_ndarrays
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as message_strategies

from frida_jax.core.errors import InputError

type AnyStrategy = message_strategies.Strategy | legacy_strategies.Strategy

_BASE_CLASSES = (message_strategies.Strategy, legacy_strategies.Strategy)
_PRIVACY_WRAPPERS = (
    message_strategies.DifferentialPrivacyClientSideAdaptiveClipping,
    message_strategies.DifferentialPrivacyClientSideFixedClipping,
    message_strategies.DifferentialPrivacyServerSideAdaptiveClipping,
    message_strategies.DifferentialPrivacyServerSideFixedClipping,
    legacy_strategies.DifferentialPrivacyClientSideAdaptiveClipping,
    legacy_strategies.DifferentialPrivacyClientSideFixedClipping,
    legacy_strategies.DifferentialPrivacyServerSideAdaptiveClipping,
    legacy_strategies.DifferentialPrivacyServerSideFixedClipping,
    legacy_strategies.DPFedAvgFixed,  # The base class of DPFedAvgAdaptive.
)
_TREE_STRATEGIES = (
    message_strategies.FedXgbBagging,
    message_strategies.FedXgbCyclic,
    legacy_strategies.FedXgbBagging,
    legacy_strategies.FedXgbCyclic,
    legacy_strategies.FedXgbNnAvg,
)
_UNSUPPORTED_REASONS = {
    _TREE_STRATEGIES: "its model contains XGBoost trees, and the detectors require arrays of weights",
    (legacy_strategies.FedAvgAndroid,): "it serializes tensors without their shapes, which the detectors require",
}


def walk_strategies(strategy: AnyStrategy, ancestors: tuple[AnyStrategy, ...] = ()) -> Iterator[AnyStrategy]:
    """Traverse a chain of wrappers.

    Args:
        strategy: The outermost strategy.
        ancestors: The strategies that enclose it, which are not visited again.

    Yields:
        `strategy`, then recursively every strategy that one of its attributes holds.
    """
    yield strategy
    ancestors = (*ancestors, strategy)
    for value in vars(strategy).values():
        if isinstance(value, _BASE_CLASSES) and value not in ancestors:
            yield from walk_strategies(value, ancestors)


def get_setting(strategy: AnyStrategy, name: str) -> Any:
    """Look up an attribute through a chain of wrappers.

    Args:
        strategy: The outermost strategy.
        name: The attribute's name.

    Returns:
        Its value in the outermost strategy that has it, or None.
    """
    return next((getattr(layer, name) for layer in walk_strategies(strategy) if hasattr(layer, name)), None)


def validate_strategy(strategy: AnyStrategy, exclude: bool) -> None:
    """Check that a strategy can be monitored.

    Args:
        strategy: The outermost strategy.
        exclude: Whether flagged replies are to be left out.

    Raises:
        InputError: If the strategy is unsupported, or `exclude` would weaken its differential privacy.
    """
    if not isinstance(strategy, _BASE_CLASSES):
        raise InputError(
            f"strategy must be an instance of a flwr.serverapp.strategy or flwr.server.strategy class, got {strategy!r}"
        )
    for layer in walk_strategies(strategy):
        name = type(layer).__name__
        for classes, reason in _UNSUPPORTED_REASONS.items():
            if isinstance(layer, classes):
                raise InputError(f"{name} cannot be monitored: {reason}")
        if exclude and isinstance(layer, _PRIVACY_WRAPPERS):
            raise InputError(
                f"exclude=True would weaken the privacy guarantee of {name}: a flag depends on other clients' updates, "
                "so one client could change the aggregate by more than the clipping norm. Use exclude=False"
            )


def validate_callers() -> None:
    """Check that no differential privacy wrapper is calling the monitored strategy.

    Such a wrapper would calibrate its noise for replies that are then left out. It only stores a reference to the
    strategy that it wraps, so the call stack is the only evidence of it.

    Raises:
        InputError: If such a wrapper is on the call stack.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(caller := frame.f_locals.get("self"), _PRIVACY_WRAPPERS):
            name = type(caller).__name__
            raise InputError(
                f"{name} wraps Monitored, so its noise could be calibrated for replies that are left out. "
                f"Use Monitored({name}(...))"
            )


def get_minimum_reply_count(strategy: AnyStrategy) -> int:
    """Return the number of replies below which a strategy skips the round, raises or adds too little noise.

    Args:
        strategy: The outermost strategy.

    Returns:
        The largest minimum in the chain of wrappers, or 0 if there is none.
    """
    return max(map(_get_layer_minimum_count, walk_strategies(strategy)))


def initialize_momentum(strategy: AnyStrategy) -> None:
    """Set an uninitialized legacy `FedAvgM` momentum to zero, since it fails in round 2 if round 1 has no results.

    Args:
        strategy: The outermost strategy.
    """
    for layer in walk_strategies(strategy):
        if isinstance(layer, legacy_strategies.FedAvgM) and layer.initial_parameters and not layer.momentum_vector:
            layer.momentum_vector = list(map(np.zeros_like, parameters_to_ndarrays(layer.initial_parameters)))


def _get_layer_minimum_count(layer: AnyStrategy) -> int:
    if isinstance(layer, _PRIVACY_WRAPPERS):
        return layer.num_sampled_clients
    if isinstance(layer, message_strategies.Bulyan):
        return 4 * layer.num_malicious_nodes + 3
    if isinstance(layer, legacy_strategies.Bulyan):
        return 4 * layer.num_malicious_clients + 3
    if isinstance(layer, legacy_strategies.Krum):
        return layer.num_clients_to_keep
    return 0
