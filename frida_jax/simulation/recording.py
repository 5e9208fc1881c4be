"""Runs one federation round by round on the host, to record what a detector measures."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.detection.detector import Detector
from frida_jax.detection.rules import ClientMask, Scores
from frida_jax.detection.view import ServerView
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.round import RoundInfo, run_round
from frida_jax.simulation.state import State, init_state

_LABEL = ""  # No config can give a detector this label.


class FeatureRecorder(Detector):
    """A detector whose state is the round's features.

    Attributes:
        detector: The detector whose features these are.
    """

    detector: Detector

    @override
    def evidence(self, view: ServerView) -> PyTree:
        return self.detector.evidence(view)

    @override
    def score(self, state: PyTree, features: PyTree, present: ClientMask, key: Array) -> tuple[PyTree, Scores]:
        return features, jnp.zeros(len(present))


class RecordedRound(NamedTuple):
    """One round of `record_rounds`.

    Attributes:
        state: The state before the round.
        features: The stacked features of the recorded detector.
        info: What happened in the round, with the verdicts of the federation's own detectors.
    """

    state: State
    features: PyTree
    info: RoundInfo


def record_rounds(
    federation: Federation, detector: Detector, data: Samples, partition: Partition, seed: int
) -> Iterator[RecordedRound]:
    """Yield the rounds of one run, without end.

    Args:
        federation: The run's components.
        detector: The detector whose features to record. It gives no verdict.
        data: The training set.
        partition: Which samples each client, and the server, holds.
        seed: The run's seed.
    """
    compile_function = functools.partial(jax.jit, compiler_options=federation.learner.network.plan.compiler_options)
    federation = federation.replace(detectors=federation.detectors | {_LABEL: FeatureRecorder(detector)})
    advance, data = compile_function(run_round), jax.device_put(data)
    state = compile_function(init_state)(federation, data, partition, seed)
    while True:
        new_state, info = advance(federation, data, partition, state)
        verdicts = {label: verdict for label, verdict in info.verdicts.items() if label != _LABEL}
        recorder_state = new_state.detectors[_LABEL]
        yield RecordedRound(state, recorder_state.scores, info._replace(verdicts=verdicts))
        # With the features in it, the state would have another structure, and the round would compile again.
        state = new_state.replace(detectors=new_state.detectors | {_LABEL: recorder_state._replace(scores=None)})
