import jax
import numpy as np
import pytest

from frida_jax.client import UploadSettings
from frida_jax.client.augmentation import augment_batch
from frida_jax.client.local_update import ClientDataset
from tests.fixtures import assert_close, flatten_tree, make_random_samples

KEY = jax.random.key(0)
UPDATE = {
    "kernel": np.random.default_rng(0).standard_normal((100, 50), np.float32),
    "bias": 3 * np.random.default_rng(1).standard_normal(1_000, np.float32),
}
FLAT_UPDATE = flatten_tree(UPDATE)
UPDATE_NORM = np.linalg.norm(FLAT_UPDATE)
apply_upload = jax.jit(UploadSettings.apply)


def postprocess_update(**settings):
    return jax.device_get(apply_upload(UploadSettings(**settings), UPDATE, KEY))


def test_clip_scales_only_updates_above_the_bound():
    assert_close(flatten_tree(postprocess_update(clip=2.0)), 2 * FLAT_UPDATE / UPDATE_NORM)
    assert_close(postprocess_update(clip=1e6), UPDATE)


def test_noise_std_is_added_after_clipping():
    noise = flatten_tree(postprocess_update(clip=2.0, noise_std=0.5)) - 2 * FLAT_UPDATE / UPDATE_NORM
    assert np.std(noise) == pytest.approx(0.5, rel=0.03)


def test_noise_ratio_is_relative_to_update_norm():
    noise = flatten_tree(postprocess_update(noise_ratio=3.0)) - FLAT_UPDATE
    assert np.linalg.norm(noise) == pytest.approx(3 * UPDATE_NORM, rel=0.03)


@pytest.mark.parametrize("retained_count", [1, 600, 6_000])
def test_top_k_retains_largest_entries_over_all_leaves(retained_count):
    threshold = np.sort(np.abs(FLAT_UPDATE))[-retained_count]
    actual = flatten_tree(postprocess_update(top_k=retained_count / len(FLAT_UPDATE)))
    np.testing.assert_array_equal(actual, np.where(np.abs(FLAT_UPDATE) >= threshold, FLAT_UPDATE, 0))


def test_quantization_rounds_to_nearest_level():
    quantized = postprocess_update(bits=4)["kernel"]
    step_size = np.abs(UPDATE["kernel"]).max() / 7
    assert len(np.unique(quantized)) <= 15
    assert np.abs(quantized - UPDATE["kernel"]).max() <= step_size / 2 + 1e-6


def test_augmentation_shifts_and_mirrors_images():
    batch = make_random_samples(60, (8, 8, 2))
    augment = jax.jit(augment_batch)
    np.testing.assert_array_equal(augment(batch, 0.0, KEY).values, batch.values)
    observed_transforms = set()
    for image, augmented in zip(np.array(batch.values), np.array(augment(batch, 1.0, KEY).values), strict=True):
        padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
        (transform,) = (
            (top, left, direction)
            for top, left in np.ndindex(3, 3)
            for direction in (1, -1)
            if np.array_equal(padded[top : top + 8, left : left + 8][:, ::direction], augmented)
        )
        observed_transforms.add(transform)
    assert len(observed_transforms) > 14


def test_windows_cover_samples_in_permuted_order():
    select_window = jax.jit(ClientDataset.select_window, static_argnames="length")
    client_data = ClientDataset(data=None, indices=np.arange(100, 150), size=40)
    windows = np.array([select_window(client_data, index, length=10).indices for index in range(5)])
    assert sorted(windows[:4].ravel()) == list(range(100, 140))
    np.testing.assert_array_equal(windows[4], windows[0])
    assert np.ptp(windows, axis=1).min() > 25
