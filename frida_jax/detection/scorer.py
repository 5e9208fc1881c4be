"""The hooks of a detector, which the pipeline calls."""

from typing import ClassVar

from flax import struct
from jaxtyping import Array, PyTree

from frida_jax.detection.evidence.base import Evidence
from frida_jax.detection.rules import ClientMask, Rule, Scores, ZTest
from frida_jax.detection.view import ServerView


class Scorer(Evidence):
    """The hooks that turn features into flags. To use them, subclass `Detector`.

    After the hooks of its `evidence`, each round runs these steps, under `jit`:

        state, scores = detector.score(state, features, present, key)
        statistics = detector.statistic(scores, features, view)
        rule_state, decision = detector.rule.decide(rule_state, statistics, present)

    Attributes:
        method_version: A number that is stored with the detector's rows. Increase it when the scores change, so that no
            result directory mixes the rows of two methods.
        rule: Turns the statistics into flags.
    """

    method_version: ClassVar[int] = 1
    rule: Rule = struct.field(default=ZTest(), kw_only=True)

    def evidence(self, view: ServerView) -> PyTree:
        """Return what to measure: an `Evidence`, or a tuple or dict of them. By default, the detector itself.

        `score` gets features with the same structure.

        Args:
            view: What the server knows. Use only its shapes and static fields.
        """
        return self

    def init(self, view: ServerView, clients: int) -> PyTree:
        """Return the arrays that `score` gets as its state in round 1. By default there are none.

        An axis whose size depends on `clients` is a client axis. Its first `clients` entries belong to the clients, and
        any later ones are shared, as is an array without such an axis. A round may get only its cohort's entries, so
        `score` must take the client count from `len(present)`.

        Args:
            view: What the server knows. Use only its shapes and static fields.
            clients: The number of clients.
        """
        return None

    def score(self, state: PyTree, features: PyTree, present: ClientMask, key: Array) -> tuple[PyTree, Scores]:
        """Return the new state, and one score for each client: by default, its feature.

        Args:
            state: What `init`, or the last round, returned. Leave an absent client's entries unchanged.
            features: The features of `evidence`, with the clients on the first axis. Unless the evidence overrides
                `review`, an absent client's are zeros.
            present: Which clients sent a valid update. The others get no verdict, whatever their scores.
            key: A random key for this round and this `name`.
        """
        return state, features

    def statistic(self, scores: Scores, features: PyTree, view: ServerView) -> Scores:
        """Return the values that the rule compares with its threshold: by default, the scores.

        A client whose value is NaN or infinite gets no verdict.

        Args:
            scores: What `score` returned.
            features: What `score` was passed.
            view: What the server knows in this round.
        """
        return scores
