"""Baselines that score the magnitude of an update."""

from typing import override

import optax
from jaxtyping import Array, PyTree

from frida_jax.core import trees
from frida_jax.detection.detector import Detector


class L2(Detector):
    """The Euclidean norm of the update."""

    @override
    def measure(self, prepared: PyTree, update: PyTree, size: Array | None) -> Array:
        return optax.tree.norm(update)


class Std(Detector):
    """The standard deviation of the update's entries."""

    @override
    def measure(self, prepared: PyTree, update: PyTree, size: Array | None) -> Array:
        return trees.compute_std(update)
