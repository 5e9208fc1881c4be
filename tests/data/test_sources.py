import functools
import hashlib
import http.server
import importlib.util
import io
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from frida_jax import InputError
from frida_jax.data import archives, load_dataset

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
IMAGES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3


def write_cifar(path, parts, label_columns):
    records = np.column_stack([*label_columns, IMAGES.transpose(0, 3, 1, 2).reshape(12, -1)])
    with tarfile.open(path, "w:gz") as archive:
        for name, rows in parts.items():
            entry = tarfile.TarInfo(f"batches/{name}")
            entry.size = records[rows].size
            archive.addfile(entry, io.BytesIO(records[rows].tobytes()))


@pytest.fixture
def served_archive(tmp_path, monkeypatch):
    """A small CIFAR-10 archive on a loopback server, which replaces the original's URL."""
    archive = tmp_path / "cifar-10-binary.tar.gz"
    parts = {f"data_batch_{index + 1}.bin": slice(2 * index, 2 * index + 2) for index in range(5)}
    write_cifar(archive, parts | {"test_batch.bin": slice(10, 12)}, [LABELS])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        checksums = {archive.name: hashlib.sha256(archive.read_bytes()).hexdigest()}
        monkeypatch.setitem(
            archives.SOURCES, "cifar10", archives.Source(f"http://127.0.0.1:{server.server_port}/", checksums)
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield archive
        server.shutdown()


def test_archive_is_downloaded_once(served_archive, tmp_path):
    dataset = load_dataset("cifar10", str(tmp_path / "cache"))
    np.testing.assert_array_equal(dataset.train.values, IMAGES[:10])
    np.testing.assert_array_equal(dataset.test.labels, LABELS[10:])
    served_archive.unlink()
    assert load_dataset("cifar10", str(tmp_path / "cache")).fingerprint == dataset.fingerprint


def test_corrupt_download_is_rejected_and_deleted(served_archive, tmp_path):
    served_archive.write_bytes(served_archive.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"cannot download.*manually.*SHA256"):
        load_dataset("cifar10", str(tmp_path / "cache"))
    assert not list((tmp_path / "cache").rglob("*.gz"))


def test_local_cifar100_archive_gives_fine_labels(tmp_path):
    parts = {"train.bin": slice(9), "test.bin": slice(9, 12)}
    write_cifar(tmp_path / "cifar-100-binary.tar.gz", parts, [LABELS * 0, LABELS])
    dataset = load_dataset("cifar100", str(tmp_path))
    np.testing.assert_array_equal(dataset.train.labels, LABELS[:9])
    np.testing.assert_array_equal(dataset.test.values, IMAGES[9:])


@pytest.mark.skipif(not FASHION_MNIST_DIRECTORY.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_matches_published_statistics():
    dataset = load_dataset("fashion_mnist", str(FASHION_MNIST_DIRECTORY))
    assert (dataset.train.values.shape, len(dataset.test)) == ((60_000, 28, 28, 1), 10_000)
    assert np.bincount(dataset.train.labels).tolist() == [6_000] * 10
    assert dataset.train.values.mean() / 255 == pytest.approx(0.2860, abs=1e-4)  # The published mean.


def test_tfds_prepares_and_reads_without_tensorflow(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    features = {
        "image": tfds.features.Tensor(shape=(32, 32, 3), dtype=np.uint8),
        "label": tfds.features.ClassLabel(num_classes=3),
    }

    class SmallSet(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = tmp_path

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
            )

        def _split_generators(self, manager):
            rows = {"train": [-1, *range(9)], "test": [-1], "validation": range(9, 12)}
            return {split: self._generate_examples(indices) for split, indices in rows.items()}

        def _generate_examples(self, rows):
            return ((str(row), {"image": IMAGES[row], "label": -1 if row < 0 else int(LABELS[row])}) for row in rows)

    monkeypatch.setenv("FRIDA_JAX_DATA", str(tmp_path))
    dataset = load_dataset("tfds:small_set")
    assert (tmp_path / "small_set").is_dir()
    pairs = {(image.tobytes(), label) for image, label in zip(dataset.train.values, dataset.train.labels, strict=True)}
    assert pairs == {(image.tobytes(), label) for image, label in zip(IMAGES[:9], LABELS[:9], strict=True)}
    assert len(dataset.test) == 3


def test_tfds_names_tensorflow_when_an_image_feature_needs_it(tmp_path):
    if importlib.util.find_spec("tensorflow"):
        pytest.skip("needs an environment without TensorFlow")
    import tensorflow_datasets as tfds

    class EncodedImages(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = tmp_path

        def _info(self):
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(shape=(32, 32, 3))})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield "0", {"image": IMAGES[0]}

    with pytest.raises(InputError, match=r"tfds:encoded_images.*`pip install tensorflow`"):
        load_dataset("tfds:encoded_images", str(tmp_path))


def test_tfds_names_array_record_when_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    with pytest.raises(InputError, match="`pip install array-record`"):
        load_dataset("tfds:undefined", str(tmp_path))
