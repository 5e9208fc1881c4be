"""Calibrates a detector on honest runs, before the experiment."""

import functools
import itertools
from collections.abc import Callable

import jax
import numpy as np

from frida_jax.core.keys import make_key
from frida_jax.data.partition import Partition
from frida_jax.data.samples import Samples
from frida_jax.detection.calibration import CalibratedDetector
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.recording import record_rounds

# Above any seed that a config can set.
_FIRST_SEED = 2_100_000_000


def calibrate_detector(
    detector: CalibratedDetector,
    federation: Federation,
    data: Samples,
    make_partition: Callable[[int], Partition],
    max_round_count: int | None = None,
) -> CalibratedDetector:
    """Return `detector` calibrated on FedAvg runs without free-riders.

    Args:
        detector: Its `runs` and `rounds` set the amount of calibration data.
        federation: The experiment's components. Its attack, detectors and policy are not used.
        data: The training set.
        make_partition: Returns the partition for a seed.
        max_round_count: If set, only this many rounds are trained, and then repeated. The calibration has the usual
            shapes, so it serves to time the detector.
    """
    honest_federation = federation.remove_components().replace(free_riders=np.zeros_like(federation.free_riders))
    rounds = itertools.chain.from_iterable(
        itertools.islice(record_rounds(honest_federation, detector, data, make_partition(seed), seed), detector.rounds)
        for seed in range(_FIRST_SEED, _FIRST_SEED + detector.runs)
    )
    records = [(features, info.present & info.valid) for _, features, info in itertools.islice(rounds, max_round_count)]
    features, present = jax.tree.map(
        lambda *leaves: np.resize(leaves, (detector.runs, detector.rounds, *leaves[0].shape)), *records
    )
    # A new function object, since a cached trace would hide a change in a user's global variable.
    calibrate = functools.partial(type(detector).calibrate)
    options = federation.learner.network.plan.compiler_options
    return jax.jit(calibrate, compiler_options=options)(detector, features, present, make_key(_FIRST_SEED))
