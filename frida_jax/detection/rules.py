"""Rules turn scores into flags. Any rule works on any detector's scores."""

from typing import NamedTuple, override

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from frida_jax.core.component import Component
from frida_jax.core.options import option
from frida_jax.core.statistics import MovingMean, compute_z_scores

Scores = Float[Array, " clients"]
ClientMask = Bool[Array, " clients"]


class Decision(NamedTuple):
    """A rule's result for a round.

    Attributes:
        suspicion: What the rule compares with its threshold, signed so that higher is more suspect.
        flagged: Which clients it flags as free-riders.
    """

    suspicion: Scores
    flagged: ClientMask


class Rule(Component):
    """Turns a round's scores into flags. A subclass defines `decide`, and `init` if it has state."""

    def init(self, clients: int) -> PyTree:
        """Return the state that `decide` gets in round 1. An axis whose size depends on `clients` is a client axis.

        Args:
            clients: The number of clients.
        """
        return None

    def decide(self, state: PyTree, scores: Scores, present: ClientMask) -> tuple[PyTree, Decision]:
        """Return the new state and the round's decision.

        Args:
            state: What `init`, or the last round, returned.
            scores: What `Detector.statistic` returned, with 0 for a client that is not in `present`.
            present: Which clients get a verdict. The decision on the others is ignored.
        """
        raise NotImplementedError(f"{type(self).__name__} must define decide(self, state, scores, present)")


class ZTest(Rule):
    """Flags a score that lies more than `threshold` standard deviations from the mean, on either side."""

    threshold: float = option(1.0, "standard deviations", at_least=0)

    @override
    def decide(self, state: None, scores: Scores, present: ClientMask) -> tuple[None, Decision]:
        z_scores = compute_z_scores(scores, present)
        return state, Decision(z_scores, z_scores > self.threshold)


class AtLeast(Rule):
    """Flags a score of `threshold` or more."""

    threshold: float = option(0.0, "the lowest score to flag")

    @override
    def decide(self, state: None, scores: Scores, present: ClientMask) -> tuple[None, Decision]:
        return state, Decision(scores, scores >= self.threshold)


class AtMost(Rule):
    """Flags a score of `threshold` or less. The suspicion is the negated score."""

    threshold: float = option(0.0, "the highest score to flag")

    @override
    def decide(self, state: None, scores: Scores, present: ClientMask) -> tuple[None, Decision]:
        return state, Decision(-scores, scores <= self.threshold)


class MajorityVote(Rule):
    """Flags a client that `rule` flagged in more than half of its last `rounds` rounds, or of fewer at the start.

    Attributes:
        rule: Casts each round's vote.
    """

    rule: Rule
    rounds: int = option(10, "rounds that vote", at_least=1, at_most=10_000)

    @override
    def init(self, clients: int) -> tuple[PyTree, MovingMean]:
        return self.rule.init(clients), MovingMean.make_empty(clients, self.rounds)

    @override
    def decide(self, state: tuple[PyTree, MovingMean], scores: Scores, present: ClientMask) -> tuple[PyTree, Decision]:
        rule_state, votes = state
        rule_state, decision = self.rule.decide(rule_state, scores, present)
        votes = votes.push(decision.flagged.astype(jnp.float32), present)
        return (rule_state, votes), Decision(votes.mean(), 2 * votes.values.sum(axis=1) > votes.counts)


RULES: dict[str, type[ZTest | AtLeast | AtMost]] = {"z_test": ZTest, "at_least": AtLeast, "at_most": AtMost}
