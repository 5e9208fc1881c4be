"""FRIDA's detectors on the cosines between an update and per-sample gradients."""

import math
from typing import override

import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float

from frida_jax.core.errors import InputError
from frida_jax.core.options import option
from frida_jax.core.statistics import MovingMean, compute_student_p_value
from frida_jax.detection.detector import Detector
from frida_jax.detection.evidence.cosines import CanaryCosines, ServerCosines
from frida_jax.detection.rules import AtLeast, AtMost, ClientMask, Rule, Scores
from frida_jax.detection.view import ServerView

Cosines = Float[Array, "clients samples"]


class Cosine(Detector):
    """The p-value of a t-test between the update's cosines with canaries and with non-members (FRIDA, Algorithm 3)."""

    needs = ("learner", "canaries", "samples")
    window: int = option(10, "rounds over which the cosines are averaged", at_least=1, at_most=1_000)
    rule: Rule = struct.field(default=AtLeast(0.05), kw_only=True)

    @override
    def evidence(self, view: ServerView) -> tuple[CanaryCosines, ServerCosines]:
        return CanaryCosines(), ServerCosines(len(view.get_canaries()))

    @override
    def init(self, view: ServerView, clients: int) -> list[MovingMean]:
        member_count = len(view.get_canaries())
        non_member_count = min(member_count, len(view.get_samples()))
        if non_member_count < 2:
            raise InputError(
                f"the t-test needs at least 2 canaries and 2 server samples, got {member_count} canaries and "
                f"{len(view.get_samples())} server samples"
            )
        return [MovingMean.make_empty(clients, self.window, (count,)) for count in (member_count, non_member_count)]

    @override
    def score(
        self, state: list[MovingMean], features: tuple[Cosines, Cosines], present: ClientMask, key: Array
    ) -> tuple[list[MovingMean], Scores]:
        members, non_members = (mean.push(cosines, present) for mean, cosines in zip(state, features, strict=True))
        return [members, non_members], compute_student_p_value(members.mean(), non_members.mean())


class Orthogonality(Detector):
    """The standard deviation of the update's cosines with the server's samples (FRIDA, Algorithm 6).

    The threshold is in units of 1/√parameters, which is about what pure noise scores.
    """

    needs = ServerCosines.needs
    samples: int = option(100, "server samples drawn each round", at_least=2)
    rule: Rule = struct.field(default=AtMost(3.0), kw_only=True)

    @override
    def evidence(self, view: ServerView) -> ServerCosines:
        return ServerCosines(self.samples)

    @override
    def score(self, state: None, features: Cosines, present: ClientMask, key: Array) -> tuple[None, Scores]:
        return state, jnp.std(features, axis=1)

    @override
    def statistic(self, scores: Scores, features: Cosines, view: ServerView) -> Scores:
        return scores * math.sqrt(optax.tree.size(view.model.params))
