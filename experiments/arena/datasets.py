"""Generated data sets with the scales and sparsity of unprocessed inputs."""

from pathlib import Path

import numpy as np

_SAMPLE_COUNT = 12_000
_TEST_COUNT = 500
_CLASS_COUNT = 10
VOCABULARY_SIZE = 20_000


def write_datasets(directory: Path) -> dict[str, str]:
    """Write an .npz file for each data set, and return their paths by name."""
    generator = np.random.default_rng(0)
    labels = generator.integers(_CLASS_COUNT, size=_SAMPLE_COUNT)

    def draw_features(feature_count: int) -> np.ndarray:
        factors = generator.normal(size=(_CLASS_COUNT, 16))[labels] + generator.normal(size=(_SAMPLE_COUNT, 16))
        features = factors @ generator.normal(size=(16, feature_count)) / 6
        return features + 0.6 * generator.normal(size=features.shape)

    table = draw_features(40)
    ranks = generator.zipf(1.2, (_SAMPLE_COUNT, 16))
    ranks[:, ::3] += 1_000 * labels[:, None]  # Every third token depends on the label.
    unscaled_table = table * 30 ** generator.uniform(-1, 1, 40) + generator.uniform(0, 200, 40)
    inputs = {
        "table": table.astype(np.float32),
        "unscaled_table": unscaled_table.astype(np.float32),
        "raw_pixels": np.clip(120 + 60 * draw_features(256), 0, 255).round().astype(np.float32),
        "tokens": generator.permutation(VOCABULARY_SIZE)[ranks % VOCABULARY_SIZE].astype(np.int32),
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, values in inputs.items():
        train, test = slice(_TEST_COUNT, None), slice(_TEST_COUNT)
        np.savez(
            directory / name, x_train=values[train], y_train=labels[train], x_test=values[test], y_test=labels[test]
        )
    return {name: str(directory / f"{name}.npz") for name in inputs}
