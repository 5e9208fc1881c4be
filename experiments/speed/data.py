"""Saves a data set in the format that every implementation reads."""

from pathlib import Path

import numpy as np

from frida_jax.data import load_dataset

_CHECK_SAMPLE_COUNT = 1_000


def save_dataset(name: str, path: Path) -> str:
    """Save any `data.name`, or `patterns` (generated images in the shape of CIFAR-10), and return the path."""
    if name == "patterns":
        generator = np.random.default_rng(0)
        labels = np.arange(60_000) % 10
        patterns = generator.integers(0, 24, (10, 4, 4, 3), np.uint8).repeat(8, axis=1).repeat(8, axis=2)
        images = patterns[labels] + generator.integers(0, 232, (len(labels), 32, 32, 3), np.uint8)
        x_train, y_train = images[:50_000], labels[:50_000]
        x_test, y_test = images[50_000:], labels[50_000:]
    else:
        dataset = load_dataset(name)
        x_train, y_train = dataset.train.values, dataset.train.labels
        x_test, y_test = dataset.test.values, dataset.test.labels
    np.savez(
        path,
        x_train=x_train,
        y_train=y_train,
        x_test=x_test,
        y_test=y_test,
        x_check=x_test[:_CHECK_SAMPLE_COUNT],
        y_check=y_test[:_CHECK_SAMPLE_COUNT],
    )
    return str(path)
