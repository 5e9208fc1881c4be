"""Records what the paper's Figure 3(b) shows."""

from typing import override

from jaxtyping import Array

from frida_jax import Detector, ServerView, option
from frida_jax.detection.evidence.cosines import CanaryCosines, ServerCosines


class MeanCosine(Detector):
    """The mean cosine between the update and the gradients of the canaries, or of non-members."""

    needs = ("learner", "canaries", "samples")
    members: bool = option(True, "whether to use the canaries, or else non-members")

    @override
    def evidence(self, view: ServerView) -> CanaryCosines:
        return CanaryCosines() if self.members else ServerCosines(len(view.canaries))

    @override
    def score(self, state: None, features: Array, present: Array, key: Array) -> tuple[None, Array]:
        return state, features.mean(axis=1)
