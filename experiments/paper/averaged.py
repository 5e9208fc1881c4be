"""Consistency as the authors' code has it, which differs from the paper's text."""

from typing import override

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from frida_jax import ServerView
from frida_jax.detection.detectors.labels import Consistency


class AveragedConsistency(Consistency):
    """The mean of a client's distances over all rounds so far. Every client must take part in every round."""

    @override
    def init(self, view: ServerView, clients: int) -> PyTree:
        return super().init(view, clients), jnp.zeros(clients), jnp.zeros(())

    @override
    def score(self, state: PyTree, features: Array, present: Array, key: Array) -> tuple[PyTree, Array]:
        consistency_state, distance_sum, round_count = state
        consistency_state, distances = super().score(consistency_state, features, present, key)
        distance_sum = distance_sum + distances
        return (consistency_state, distance_sum, round_count + 1), distance_sum / jnp.maximum(round_count, 1)
