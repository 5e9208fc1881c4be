"""Generated radio signals: a modulation recognition task that needs no download."""

import numpy as np

_SYMBOL_COUNT = 32
_SNR_RANGE_DB = (8, 20)
_MAX_PHASE_ERROR = np.pi / 12
_TEST_SAMPLE_COUNT = 4_000


def _make_square_constellation(level_count: int) -> np.ndarray:
    levels = np.linspace(-1, 1, level_count)
    return (levels[:, None] + 1j * levels).ravel()


_CONSTELLATIONS = {
    "16qam": _make_square_constellation(4),
    "4pam": np.linspace(-1, 1, 4),
    "8psk": np.exp(2j * np.pi * np.arange(8) / 8),
    "bpsk": np.array([-1.0, 1.0]),
    "ook": np.array([0.0, 1.0]),
    "qpsk": _make_square_constellation(2),
}
# Continuous-phase keying: each symbol rotates the phase by plus or minus this angle.
_PHASE_STEPS = {"cpfsk": np.pi / 4, "msk": np.pi / 2}
_MODULATIONS = (*_CONSTELLATIONS, *_PHASE_STEPS)


def generate_signals(train_sample_count: int) -> list[np.ndarray]:
    """Return `x_train`, `y_train`, `x_test` and `y_test`, with I/Q inputs of shape (2, 32) and balanced labels.

    Args:
        train_sample_count: The size of the training set. The data depends on nothing else, not even the run's seed.
    """
    x_train, y_train = _generate_split(train_sample_count, np.random.default_rng(0))
    x_test, y_test = _generate_split(_TEST_SAMPLE_COUNT, np.random.default_rng(1))
    return [x_train, y_train, x_test, y_test]


def add_channel_noise(signals: np.ndarray, snr_range_db: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Add white Gaussian noise to complex signals.

    Args:
        signals: Signals of unit power, of shape (samples, symbols).
        snr_range_db: The range from which each signal's signal-to-noise ratio is drawn uniformly, in decibels.
        rng: The random generator.

    Returns:
        The I and Q components, as float32 of shape (samples, 2, symbols).
    """
    sample_count, symbol_count = signals.shape
    snr_db = rng.uniform(*snr_range_db, (sample_count, 1, 1))
    noise_std = np.sqrt(10 ** (-snr_db / 10) / 2)
    noise = noise_std * rng.standard_normal((sample_count, 2, symbol_count), np.float32)
    return (np.stack([signals.real, signals.imag], axis=1) + noise).astype(np.float32)


def _generate_split(sample_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    labels = rng.permutation(sample_count) % len(_MODULATIONS)
    signals = np.empty((sample_count, _SYMBOL_COUNT), np.complex64)
    for label, modulation in enumerate(_MODULATIONS):
        signals[labels == label] = _draw_symbols(modulation, int(np.count_nonzero(labels == label)), rng)
    signals *= np.exp(1j * rng.uniform(-_MAX_PHASE_ERROR, _MAX_PHASE_ERROR, (sample_count, 1)))
    return add_channel_noise(signals, _SNR_RANGE_DB, rng), np.array(_MODULATIONS)[labels]


def _draw_symbols(modulation: str, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return random symbols of unit mean power."""
    shape = sample_count, _SYMBOL_COUNT
    if modulation in _PHASE_STEPS:
        return np.exp(1j * _PHASE_STEPS[modulation] * rng.choice([-1, 1], shape).cumsum(axis=1))
    points = _CONSTELLATIONS[modulation]
    return rng.choice(points / np.sqrt(np.mean(np.abs(points) ** 2)), shape)
