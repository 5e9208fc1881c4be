"""The task of Sagduyu's free-rider game: BPSK against QPSK, from 16 I/Q samples."""

import math

import numpy as np

from frida_jax.data.signals import add_channel_noise

_SYMBOL_COUNT = 16
_SNR_RANGE_DB = (0, 10)
_MAX_PHASE_ERROR = np.pi / 30
_SAMPLES_PER_PHASE = 20
_TEST_SAMPLE_COUNT = 4_000


def generate_wireless(train_sample_count: int) -> list[np.ndarray]:
    """Return `x_train`, `y_train`, `x_test` and `y_test`, with I/Q inputs of shape (2, 16) and balanced labels.

    Args:
        train_sample_count: The size of the training set. The data depends on nothing else, not even the run's seed.
    """
    x_train, y_train = _generate_split(train_sample_count, np.random.default_rng(0))
    x_test, y_test = _generate_split(_TEST_SAMPLE_COUNT, np.random.default_rng(1))
    return [x_train, y_train, x_test, y_test]


def _generate_split(sample_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    is_qpsk = rng.permutation(sample_count) % 2 == 1
    in_phase, quadrature = rng.choice([-1.0, 1.0], (2, sample_count, _SYMBOL_COUNT))
    symbols = np.where(is_qpsk[:, None], (in_phase + 1j * quadrature) / np.sqrt(2), in_phase)
    phases = rng.uniform(-_MAX_PHASE_ERROR, _MAX_PHASE_ERROR, math.ceil(sample_count / _SAMPLES_PER_PHASE))
    signals = symbols * np.exp(1j * phases.repeat(_SAMPLES_PER_PHASE)[:sample_count, None])
    return add_channel_noise(signals, _SNR_RANGE_DB, rng), np.where(is_qpsk, "qpsk", "bpsk")
