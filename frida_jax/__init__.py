"""A JAX simulator of free-riders in federated learning, and the detectors that catch them."""

import importlib
from typing import TYPE_CHECKING, Any

from frida_jax.core import cache  # noqa: F401 (records the source version before any other module is imported)

if TYPE_CHECKING:
    from frida_jax.api import bench, detect, load, lower, measure_rewards, record, run, write_report
    from frida_jax.attacks import Attack, Broadcast
    from frida_jax.client import Learner, TrainSettings
    from frida_jax.core.errors import InputError
    from frida_jax.core.options import option
    from frida_jax.core.runtime import configure
    from frida_jax.data import Samples
    from frida_jax.detection.view import ServerView
    from frida_jax.detectors import Detector
    from frida_jax.federation import Aggregator, Policy
    from frida_jax.models import Model, Network
    from frida_jax.monitor import Monitor
    from frida_jax.report.results import Results

__all__ = [
    "Aggregator", "Attack", "Broadcast", "Detector", "InputError", "Learner", "Model", "Monitor", "Network", "Policy",
    "Results", "Samples", "ServerView", "TrainSettings", "bench", "configure", "detect", "load", "lower",
    "measure_rewards", "option", "record", "run", "write_report",
]  # fmt: skip

_PUBLIC_MODULES = ("attacks", "detectors", "federation", "games")
# The names of `__all__`, under the module that they are imported from.
_EXPORTS = {
    "api": ("bench", "detect", "load", "lower", "measure_rewards", "record", "run", "write_report"),
    "attacks": ("Attack", "Broadcast"),
    "client": ("Learner", "TrainSettings"),
    "core.errors": ("InputError",),
    "core.options": ("option",),
    "core.runtime": ("configure",),
    "data": ("Samples",),
    "detection.view": ("ServerView",),
    "detectors": ("Detector",),
    "federation": ("Aggregator", "Policy"),
    "models": ("Model", "Network"),
    "monitor": ("Monitor",),
    "report.results": ("Results",),
}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that `frida-jax --help` does not wait for JAX."""
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
