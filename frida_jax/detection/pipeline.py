"""Runs any number of detectors on a round."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from frida_jax.core import trees
from frida_jax.core.errors import InputError, error_context
from frida_jax.core.hook_results import unpack_hook_result
from frida_jax.core.keys import check_storable, derive_key
from frida_jax.core.precision import highest_matmul_precision
from frida_jax.data.samples import Samples
from frida_jax.detection.evidence.base import Evidence
from frida_jax.detection.rules import ClientMask, Decision, Scores
from frida_jax.detection.scorer import Scorer
from frida_jax.detection.view import ServerView


class Verdict(NamedTuple):
    """One detector's result for a round. A client without a verdict has no flag, and NaN for score and suspicion.

    Attributes:
        score: What `Detector.score` returned.
        suspicion: The rule's measure of each client. Higher is more suspect.
        flagged: Which clients the rule flags as free-riders.
    """

    score: Scores
    suspicion: Scores
    flagged: ClientMask


class DetectorState(NamedTuple):
    """What a detector carries from round to round. The field names are paths in stored checkpoints.

    Attributes:
        scores: The state of `Detector.score`.
        rule: The state of its rule.
        memories: The memory of each `Evidence` that it is the first to request, with detectors sorted by label.
    """

    scores: PyTree
    rule: PyTree
    memories: list[PyTree]


class _EvidenceRequests(NamedTuple):
    """Both fields are keyed by detector label."""

    requested: dict[str, PyTree]  # What `Detector.evidence` returned.
    assigned: dict[str, list[Evidence]]  # Without duplicates: equal evidence is assigned to its first detector.


class _PreparedEvidence(NamedTuple):
    label: str  # Of the detector to which it is assigned.
    evidence: Evidence
    memory: PyTree
    prepared: PyTree


def init_detector_states(
    detectors: Mapping[str, Scorer], view: ServerView, client_count: int
) -> dict[str, DetectorState]:
    """Return each detector's state for round 1, by label.

    Args:
        detectors: The detectors, by label.
        view: What the server knows, which gives the shapes.
        client_count: The number of clients.

    Raises:
        InputError: If the view lacks what a detector needs, or a state cannot be stored.
    """
    states = {}
    for label, assigned in _collect_requests(detectors, view).assigned.items():
        detector = detectors[label]
        with error_context(f"detector {label!r}"):
            memories = [evidence.init_memory(view, client_count) for evidence in assigned]
            states[label] = DetectorState(detector.init(view, client_count), detector.rule.init(client_count), memories)
            check_storable(states[label])
            if states[label].scores is not None and type(detector).score is Scorer.score:
                raise InputError("init returns a state, but score(self, state, features, present, key) is not defined")
    return states


class DetectorPipeline:
    """One round of any number of detectors. Evidence that several of them request is computed once.

    The constructor prepares the evidence. Call `measure` on each update, then `evaluate` on the stacked results. The
    features are small, so the updates need never be in memory together.

    Args:
        detectors: The detectors, by label.
        states: What `init_detector_states`, or the last round, returned.
        view: What the server knows in this round.
        key: The round's random key.
    """

    @highest_matmul_precision()
    def __init__(
        self, detectors: Mapping[str, Scorer], states: Mapping[str, DetectorState], view: ServerView, key: Array
    ) -> None:
        self.view = view
        self._detectors = detectors
        self._states = states
        self._key = key
        self._requests = _collect_requests(detectors, view)
        self._prepared: list[_PreparedEvidence] = []
        for label, assigned in self._requests.assigned.items():
            for evidence, memory in zip(assigned, states[label].memories, strict=True):
                with error_context(f"detector {label!r}"):
                    prepared = self._prepare_evidence(evidence, memory, view.canaries)
                self._prepared.append(_PreparedEvidence(label, evidence, memory, prepared))

    @highest_matmul_precision()
    def measure(self, update: PyTree, size: ArrayLike | None, canaries: Samples | None = None) -> list[PyTree]:
        """Return the features of one client's update, for each distinct `Evidence`.

        Args:
            update: The client's parameters minus the global model's.
            size: The sample count that the client declared, if it is known.
            canaries: The client's own canaries, if the view `has_private_canaries`.
        """
        size = None if size is None else jnp.asarray(size)
        features = []
        for label, evidence, memory, prepared in self._prepared:
            with error_context(f"detector {label!r}"):
                if self.view.has_private_canaries and _reads_canaries(evidence):
                    prepared = self._prepare_evidence(evidence, memory, canaries)
                features.append(jax.tree.map(jnp.asarray, evidence.measure(prepared, update, size)))
        return features

    def evaluate(
        self, stacked: list[PyTree], present: ClientMask
    ) -> tuple[dict[str, DetectorState], dict[str, Verdict]]:
        """Return the new states and the verdicts, by label: `reduce_evidence`, then `compute_verdicts`.

        Args:
            stacked: What `measure` returned, with the clients on a new first axis.
            present: Which clients sent a valid update.
        """
        memories, features = self.reduce_evidence(stacked, present)
        return self.compute_verdicts(memories, features, present)

    @highest_matmul_precision()
    def reduce_evidence(
        self, stacked: list[PyTree], present: ClientMask
    ) -> tuple[dict[str, list[PyTree]], dict[str, PyTree]]:
        """Return, by label, the new memories of each detector's evidence, and the features that it requested.

        Args:
            stacked: What `measure` returned, with the clients on a new first axis.
            present: Which clients sent a valid update. The others' features are replaced by zeros.
        """
        stacked = trees.select(present, stacked, optax.tree.zeros_like(stacked))
        memories: dict[str, list[PyTree]] = {label: [] for label in self._detectors}
        features_by_identity = {}
        for (label, evidence, _, prepared), measurements in zip(self._prepared, stacked, strict=True):
            with error_context(f"detector {label!r}"):
                memory, features = evidence.review(prepared, measurements, present)
            memories[label].append(memory)
            features_by_identity[_get_identity(evidence)] = features

        def get_features(evidence: Evidence) -> PyTree:
            return features_by_identity[_get_identity(evidence)]

        return memories, jax.tree.map(get_features, self._requests.requested, is_leaf=_is_evidence)

    @highest_matmul_precision()
    def compute_verdicts(
        self, memories: dict[str, list[PyTree]], features: dict[str, PyTree], present: ClientMask
    ) -> tuple[dict[str, DetectorState], dict[str, Verdict]]:
        """Score the features and apply each detector's rule. Return the new states and the verdicts, by label.

        Args:
            memories: The new memories of each detector's evidence, by label, from `reduce_evidence`.
            features: The features that each detector requested, by label, from `reduce_evidence`.
            present: Which clients sent a valid update.
        """
        states, verdicts = {}, {}
        for label in features:
            state = self._states[label]._replace(memories=memories[label])
            with error_context(f"detector {label!r}"):
                states[label], verdicts[label] = self._run_detector(label, state, features[label], present)
        return states, verdicts

    def _prepare_evidence(self, evidence: Evidence, memory: PyTree, canaries: Samples | None) -> PyTree:
        if self.view.has_private_canaries and not _reads_canaries(evidence):
            canaries = None
        view = self.view.replace(memory=memory, canaries=canaries)
        return evidence.prepare(view, derive_key(self._key, "evidence", evidence.name))

    def _run_detector(
        self, label: str, state: DetectorState, features: PyTree, present: ClientMask
    ) -> tuple[DetectorState, Verdict]:
        detector = self._detectors[label]
        key = derive_key(self._key, "score", detector.name)
        result = detector.score(state.scores, features, present, key)
        score_state, scores = unpack_hook_result("Detector.score", result, "scores")
        if jnp.shape(scores) != present.shape:
            raise InputError(
                f"Detector.score must return one score for each client, shape {present.shape}, got {jnp.shape(scores)}"
            )
        scores = scores.astype(float)
        statistics = detector.statistic(scores, features, self.view)
        has_verdict = present & jnp.isfinite(statistics)
        rule_state, decision = detector.rule.decide(state.rule, jnp.where(has_verdict, statistics, 0), has_verdict)
        if not isinstance(decision, Decision):
            raise InputError(f"Rule.decide must return a state and a Decision, got {type(decision).__name__}")
        verdict = Verdict(
            score=trees.select(has_verdict, scores, jnp.nan),
            suspicion=trees.select(has_verdict, decision.suspicion, jnp.nan),
            flagged=has_verdict & decision.flagged,
        )
        return state._replace(scores=score_state, rule=rule_state), verdict


def _collect_requests(detectors: Mapping[str, Scorer], view: ServerView) -> _EvidenceRequests:
    requests = _EvidenceRequests(requested={}, assigned={})
    identities = set()
    for label, detector in sorted(detectors.items()):
        with error_context(f"detector {label!r}"):
            view.require(*detector.needs)
            requests.requested[label] = detector.evidence(view)
            requests.assigned[label] = []
            for evidence in jax.tree.leaves(requests.requested[label], is_leaf=_is_evidence):
                if view.secure_aggregation and not evidence.accepts_aggregate:
                    raise InputError("it needs each client's update, which secure_aggregation hides")
                view.require(*evidence.needs)
                if (identity := _get_identity(evidence)) not in identities:
                    identities.add(identity)
                    requests.assigned[label].append(evidence)
    return requests


def _reads_canaries(evidence: Evidence) -> bool:
    return "canaries" in evidence.needs or "random_labels" in evidence.needs


def _is_evidence(node: object) -> bool:
    return isinstance(node, Evidence)


def _get_identity(evidence: Evidence) -> Hashable:
    """Return a key that equal evidence shares. Leaves are compared by `id`, since a traced one has no value."""
    leaves, structure = jax.tree.flatten(evidence)
    return structure, *map(id, leaves)
