"""FRIDA's detectors on inferred label distributions."""

from typing import Literal, NamedTuple, override

import jax.numpy as jnp
from jaxtyping import Array, Float

from frida_jax.core import trees
from frida_jax.core.errors import InputError
from frida_jax.core.options import option
from frida_jax.core.statistics import compute_masked_mean, safe_divide
from frida_jax.detection.detector import Detector
from frida_jax.detection.evidence.base import Evidence
from frida_jax.detection.evidence.labels import LABEL_INFERENCE
from frida_jax.detection.rules import ClientMask, Scores
from frida_jax.detection.view import ServerView

LabelDistributions = Float[Array, "clients labels"]

# Distributions that differ by less than this differ by rounding alone.
_ROUNDING_ERROR = 1e-6


class _LabelDetector(Detector):
    needs = ("learner",)
    inference: Literal["wainakh", "dai"] = option("wainakh", "how label distributions are inferred")

    @override
    def evidence(self, view: ServerView) -> Evidence:
        return LABEL_INFERENCE[self.inference]


class _ConsistencyState(NamedTuple):
    """Each client's last distribution, and whether it has one. The field names are paths in stored checkpoints."""

    shares: LabelDistributions
    known: ClientMask


class Consistency(_LabelDetector):
    """The distance between a client's inferred label distributions now and in its last round (FRIDA, Algorithm 4)."""

    @override
    def init(self, view: ServerView, clients: int) -> _ConsistencyState:
        (label_count,) = view.get_learner().network.output_shape
        return _ConsistencyState(jnp.zeros((clients, label_count)), jnp.zeros(clients, bool))

    @override
    def score(
        self, state: _ConsistencyState, features: LabelDistributions, present: ClientMask, key: Array
    ) -> tuple[_ConsistencyState, Scores]:
        # In the first round all score 0. Later, a new client gets no score, since a 0 would be an outlier.
        new_client_score = jnp.where(state.known.any(), jnp.nan, 0)
        scores = jnp.where(state.known, jnp.linalg.norm(features - state.shares, axis=1), new_client_score)
        return trees.select(present, _ConsistencyState(features, present), state), scores


class Diversity(_LabelDetector):
    """The log error of fitting a client's label distribution with the mean and the uniform one (FRIDA, Algorithm 5)."""

    @override
    def init(self, view: ServerView, clients: int) -> None:
        (label_count,) = view.get_learner().network.output_shape
        if label_count < 3:
            raise InputError(f"the data set must have 3 labels or more, or the fit is exact, got {label_count}")

    @override
    def score(self, state: None, features: LabelDistributions, present: ClientMask, key: Array) -> tuple[None, Scores]:
        # Centering removes the uniform distribution. One direction remains: the mean's, unless it is uniform too.
        centered = features - features.mean(axis=1, keepdims=True)
        mean = compute_masked_mean(centered, present)
        norm = jnp.linalg.norm(mean)
        direction = jnp.where(norm > _ROUNDING_ERROR, safe_divide(mean, norm), 0)
        residuals = centered - jnp.outer(centered @ direction, direction)
        return state, jnp.log(jnp.maximum(jnp.mean(residuals**2, axis=1), _ROUNDING_ERROR**2))
