"""FRIDA's loss detectors: a client that trained on the canaries has a low loss on them."""

from typing import override

from flax import struct
from jaxtyping import Array

from frida_jax.core.options import option
from frida_jax.detection.detector import Detector
from frida_jax.detection.evidence.losses import CanaryLoss, ServerCanaryLoss
from frida_jax.detection.rules import AtLeast, ClientMask, Rule, Scores
from frida_jax.detection.view import ServerView


class Loss(Detector):
    """The sum of the canaries' losses under the client's model (FRIDA, Algorithm 2)."""

    needs = CanaryLoss.needs

    @override
    def evidence(self, view: ServerView) -> CanaryLoss:
        return CanaryLoss()


class LossServer(Detector):
    """The canaries' loss, compared with that of a model that the server trains on them (FRIDA, Eq. 4)."""

    needs = CanaryLoss.needs
    epochs: int = option(2, "epochs of the server's training on the canaries", at_least=0, at_most=1_000)
    rule: Rule = struct.field(default=AtLeast(0.0), kw_only=True)

    @override
    def evidence(self, view: ServerView) -> tuple[CanaryLoss, ServerCanaryLoss]:
        return CanaryLoss(), ServerCanaryLoss(self.epochs)

    @override
    def score(
        self, state: None, features: tuple[Scores, Scores], present: ClientMask, key: Array
    ) -> tuple[None, Scores]:
        client_losses, _ = features
        return state, client_losses

    @override
    def statistic(self, scores: Scores, features: tuple[Scores, Scores], view: ServerView) -> Scores:
        _, server_losses = features
        return scores - server_losses
