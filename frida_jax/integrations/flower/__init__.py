"""Runs a `Monitor` inside a strategy of either Flower API."""

import importlib
from typing import TYPE_CHECKING, Any

from frida_jax.integrations.flower.canaries import read_canaries

if TYPE_CHECKING:
    from frida_jax.integrations.flower.monitored import Monitored

__all__ = ["Monitored", "read_canaries"]


def __getattr__(name: str) -> Any:
    """Import `Monitored` on first use, so that a client that calls `read_canaries` does not import JAX."""
    if name != "Monitored":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.monitored").Monitored
