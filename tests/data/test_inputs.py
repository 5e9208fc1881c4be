import numpy as np
import pytest

from frida_jax.config.build import build_experiment
from frida_jax.data import Dataset, load_dataset

LABELS = np.arange(40) % 4
IMAGES = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)


def make_dataset(inputs, images=None):
    return Dataset.from_arrays(inputs, LABELS, inputs[:8], LABELS[:8], images)


def draw_integers(limit, *sample_shape):
    return np.random.default_rng(0).integers(0, limit, (40, *sample_shape))


@pytest.mark.parametrize("column_count", [6, 784])
@pytest.mark.parametrize(("limit", "dtype"), [(2, "u1"), (2, bool), (2, "f4"), (2, "f8"), (20, "u1"), (128, "u1")])
def test_table_is_independent_of_dtype(limit, dtype, column_count):
    table = draw_integers(limit, column_count)
    dataset = make_dataset(table.astype(dtype))
    assert dataset.fingerprint == make_dataset(table).fingerprint
    np.testing.assert_array_equal(dataset.train.inputs, table)


def test_large_bytes_in_narrow_rows_or_as_outliers_are_not_pixels():
    counts = draw_integers(5, 784)
    counts[:, 0] = 255
    for table in (counts, draw_integers(256, 6)):
        np.testing.assert_array_equal(make_dataset(table.astype(np.uint8)).train.inputs, table)


def test_flattened_byte_images_are_scaled():
    rows = (draw_integers(256, 784) * (draw_integers(5, 784) == 4)).astype(np.uint8)
    for inputs in (rows, rows / 255):
        np.testing.assert_allclose(make_dataset(inputs).train.inputs, rows / 127.5 - 1, atol=1e-6)


def test_elongated_byte_images_are_scaled():
    lines = draw_integers(256, 16, 128, 1).astype(np.uint8)
    for inputs in (lines, lines[..., 0] / 255):
        np.testing.assert_array_equal(make_dataset(inputs).train.values, lines)


def test_images_option_overrides_detection():
    table = draw_integers(20, 6).astype(np.uint8)
    np.testing.assert_allclose(make_dataset(table, images=True).train.inputs, table / 127.5 - 1, atol=1e-6)
    channels_first = np.moveaxis(IMAGES, 3, 1)
    np.testing.assert_array_equal(make_dataset(channels_first, images=False).train.inputs, channels_first)


@pytest.mark.parametrize("dtype", ["u1", "i8", bool, "f4"])
def test_binary_images_are_scaled_to_full_range(dtype):
    masks = draw_integers(2, 16, 16, 1)
    np.testing.assert_allclose(make_dataset(masks.astype(dtype)).train.inputs, 2 * masks - 1, atol=1e-6)


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 3), (3, 16, 16)])
@pytest.mark.parametrize(("full_scale", "dtype"), [(255, "f4"), (255, "u2"), (4_095, "u2"), (65_535, ">u2")])
def test_float_and_uint16_images_are_scaled_as_bytes_are(full_scale, dtype, shape):
    images = np.random.default_rng(0).uniform(0, full_scale, (40, *shape)).astype(dtype)
    expected = np.moveaxis(images, 1, 3) if shape[0] == 3 else images.reshape(40, 16, 16, -1)
    np.testing.assert_allclose(make_dataset(images).train.inputs, expected / full_scale * 2 - 1, atol=1e-6)


def test_resized_images_that_overshoot_are_scaled():
    images = IMAGES * 1.1 - 10
    np.testing.assert_allclose(make_dataset(images).train.inputs, images / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize(
    "inputs",
    [
        draw_integers(4_096, 2, 128).astype(np.uint16),
        draw_integers(4_096, 12, 500).astype(np.uint16),
        draw_integers(256, 12, 500).astype(np.uint8),
        draw_integers(2_000, 32, 256) / 8,
        draw_integers(2_000, 1, 2, 128) / 8,
        draw_integers(256, 4, 32),
        draw_integers(50, 16, 16).astype(np.uint8),
        draw_integers(1_000, 16, 16),
        draw_integers(50_000, 256).astype(np.uint16),
    ],
    ids=lambda inputs: f"{inputs.dtype}{inputs.shape[1:]}",
)
def test_signals_and_tokens_keep_their_shape_and_values(inputs):
    np.testing.assert_array_equal(make_dataset(inputs).train.inputs, inputs)


@pytest.mark.parametrize("images", [None, True])
@pytest.mark.parametrize("channel_count", [1, 3, 4, 13])
def test_standardized_images_move_channels_last_and_keep_their_values(channel_count, images):
    inputs = np.random.default_rng(0).normal(size=(40, 16, 16, channel_count)).astype(np.float32)
    np.testing.assert_array_equal(make_dataset(np.moveaxis(inputs, 3, 1), images).train.inputs, inputs)


@pytest.mark.parametrize("model_name", ["auto", "lenet"])
def test_lenet_reads_standardized_channels_first_images(tiny, tmp_path, model_name):
    inputs, labels = np.random.default_rng(0).normal(size=(1_200, 3, 16, 16)), np.arange(1_200) % 4
    np.savez(tmp_path / "data.npz", x_train=inputs, y_train=labels, x_test=inputs[:120], y_test=labels[:120])
    config = tiny | {"model": {"name": model_name}}
    experiment = build_experiment(config, {"data.name": tmp_path / "data.npz"})
    assert experiment.config["model"]["name"] == "lenet"


def test_description_states_input_interpretation(tmp_path):
    table, images = make_dataset(draw_integers(2, 6).astype(np.uint8)), make_dataset(np.moveaxis(IMAGES, 3, 1))
    assert table.description == "40 training samples of shape (6,), read as a table of int32 with no scaling; 4 labels"
    assert "as images: channels moved last, pixels from 0 to 255 scaled to [-1, 1];" in images.description
    assert images.group_by_client(LABELS).subsample_test_set(2).description == images.description
    assert "from 0 to 4,095 scaled" in make_dataset(IMAGES.astype(np.uint16) * 16).description
    assert "as images: float32 with no scaling" in make_dataset(IMAGES / 50 - 2).description
    assert "from 0 to 255 scaled" in Dataset(images.train, images.test, images.label_names).description
    assert "(2, 32), read as arrays of float32 with no scaling" in load_dataset("signals", generated=80).description
    (tmp_path / "alice.txt").write_text("abc" * 20)
    assert load_dataset(str(tmp_path)).description.endswith("(32,), read as text: one token per character; 3 labels")
