import numpy as np
import pytest

from frida_jax import InputError
from frida_jax.data import Dataset, load_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 1), np.uint8)
LABELS = np.arange(12) % 3


def make_dataset(images=IMAGES, labels=LABELS):
    return Dataset.from_arrays(images, labels, images[:6], labels[:6])


@pytest.mark.parametrize(
    "labels",
    [
        LABELS + 1,
        LABELS * 7,
        LABELS.astype(float),
        LABELS[:, None],
        np.eye(3)[LABELS],
        np.array(["ant", "bee", "cat"])[LABELS],
        np.array(["2", "10", "11"])[LABELS],
        np.array([b"a", b"b", b"c"])[LABELS],
    ],
)
def test_label_encodings_are_equivalent(labels):
    assert make_dataset(labels=labels).fingerprint == make_dataset().fingerprint
    np.testing.assert_array_equal(make_dataset(labels=labels).train.labels, LABELS)


@pytest.mark.parametrize(
    "images",
    [
        IMAGES / 255,
        (IMAGES / 255).astype(np.float16),
        IMAGES[..., 0],
        IMAGES.astype(int),
        IMAGES.astype("f"),
        np.moveaxis(IMAGES, 3, 1),
        np.asfortranarray(IMAGES),
    ],
)
def test_image_encodings_are_equivalent(images):
    assert make_dataset(images).fingerprint == make_dataset().fingerprint
    np.testing.assert_allclose(make_dataset(images).train.inputs, IMAGES / 127.5 - 1, atol=1e-6)


def test_pixels_slightly_above_one_do_not_overflow():
    bright = (IMAGES + 20.0) / 255
    inputs = Dataset.from_arrays(bright, LABELS, bright, LABELS, images=True).train.inputs
    np.testing.assert_allclose(inputs, 2 * bright - 1, atol=1e-6)


@pytest.mark.parametrize("shape", [(12, 5), (12, 2, 8)])
def test_small_measurements_are_not_rounded_to_pixels(shape):
    watts = np.random.default_rng(0).uniform(0, 1e-4, shape).astype("f")
    np.testing.assert_array_equal(make_dataset(watts).train.inputs, watts)
    watts[..., 0] = 1  # A column of flags, which raises the maximum to 1.
    assert len(np.unique(make_dataset(watts).train.inputs)) > 30


def test_features_and_tokens_are_unchanged():
    for values in (np.random.default_rng(0).normal(size=(12, 5)).astype("f"), np.arange(60).reshape(12, 5)):
        np.testing.assert_array_equal(make_dataset(values).train.inputs, values)
    timestamps = 2**40 * np.arange(60).reshape(12, 5)
    np.testing.assert_array_equal(make_dataset(timestamps).train.inputs, timestamps)
    scaled = np.linspace(0, 1, 60, dtype="f").reshape(12, 5)
    np.testing.assert_array_equal(Dataset.from_arrays(scaled, LABELS, scaled * 1.1, LABELS).test.inputs, scaled * 1.1)


def test_npz_accepts_capitalized_names_big_endian_and_extra_arrays(tmp_path):
    arrays = {"X_train": IMAGES.astype(">i2"), "Y_train": LABELS, "X_test": IMAGES[:6], "Y_test": LABELS[:6]}
    np.savez_compressed(tmp_path / "data.npz", **arrays, notes=np.array([{}]))
    assert load_dataset(str(tmp_path / "data.npz")).fingerprint == make_dataset().fingerprint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"y_train": LABELS[:5]}, r"y_train must have one label.*12 samples, got shape \(5,\)"),
        ({"y_train": LABELS + 0.5}, "integers or strings.*got 0.5"),
        ({"y_train": np.zeros(12)}, "distinct labels, got 1"),
        ({"y_test": LABELS + 5}, "occur in y_train, got 5"),
        ({"x_train": np.full((12, 4), np.nan)}, "NaN"),
        ({"x_train": np.full((12, 4), -1e39)}, "too large for float32"),
        ({"X_train": IMAGES}, "differ only in case"),
        ({"x_test": IMAGES[:, :4]}, "shape"),
        ({"y_train": LABELS.astype(object)}, "not Python objects"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, changes, message):
    arrays = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS} | changes
    np.savez(tmp_path / "bad.npz", **{name: value for name, value in arrays.items() if value is not None})
    with pytest.raises(InputError, match=f"bad.npz.*{message}"):
        load_dataset(str(tmp_path / "bad.npz"))


def test_signals_are_balanced_and_deterministic():
    signals = load_dataset("signals", generated=800)
    assert np.bincount(signals.train.labels).tolist() == [100] * 8
    assert signals.fingerprint == load_dataset("signals", generated=800).fingerprint
