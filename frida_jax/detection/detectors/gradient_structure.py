"""Detectors that pass a client on evidence of training, flag it on evidence of forgery, and else give no verdict."""

from typing import ClassVar, override

from flax import struct
from jaxtyping import Array

from frida_jax.core.options import option
from frida_jax.detection.detector import Detector
from frida_jax.detection.evidence.assessment import THRESHOLD, Assessment
from frida_jax.detection.evidence.training_evidence import TrainingEvidence
from frida_jax.detection.rules import AtMost, ClientMask, Rule, Scores
from frida_jax.detection.view import ServerView


class _TrainingDetector(Detector):
    method_version: ClassVar[int] = 2
    history: int = option(40, "global updates that are regressed out", at_least=1, at_most=1_000)
    horizon: int = option(200, "global updates stored in 8 bits, to detect old replays", at_least=1, at_most=2_000)
    rule: Rule = struct.field(default=AtMost(THRESHOLD), kw_only=True)

    @override
    def score(self, state: None, features: Assessment, present: ClientMask, key: Array) -> tuple[None, Scores]:
        return state, features.score


class Structure(_TrainingDetector):
    """`combined` on the arrays alone, also where the server has samples."""

    witnesses: int | None = option(
        None, "clients with evidence of training that a bound needs; null is a quarter, and at least 2", at_least=1
    )

    @override
    def evidence(self, view: ServerView) -> TrainingEvidence:
        return TrainingEvidence(self.history, self.horizon, samples=0, witnesses=self.witnesses)


class Probe(_TrainingDetector):
    """`combined` with the gradients of the server's samples, which it requires."""

    needs = ("learner", "samples")
    samples: int = option(128, "server samples drawn each round", at_least=8)

    @override
    def evidence(self, view: ServerView) -> TrainingEvidence:
        return TrainingEvidence(self.history, self.horizon, self.samples)


class Combined(Probe):
    """The default verdict: whether what is new in the update lies along the peers' and the server's directions."""

    needs = ()  # type: ignore[assignment]

    @override
    def evidence(self, view: ServerView) -> TrainingEvidence:
        has_samples = view.learner is not None and view.samples is not None
        return TrainingEvidence(self.history, self.horizon, self.samples if has_samples else 0)
