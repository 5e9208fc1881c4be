"""CIFAR, MNIST and Fashion-MNIST, read from their original archives. The URLs and checksums are those of TFDS."""

import gzip
import struct
import tarfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pooch

from frida_jax.core.errors import InputError, error_context


class Source(NamedTuple):
    """Where a data set is downloaded from.

    Attributes:
        url: The URL of the directory that holds the files.
        checksums: Each file's SHA-256 checksum, by name. The order is that of the arrays that `read_archives` returns.
    """

    url: str
    checksums: dict[str, str]


SOURCES = {
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
    "cifar100": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
    ),
    "mnist": Source(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion_mnist": Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
    ),
}

_CIFAR_IMAGE_BYTES = 3 * 32 * 32
_IDX_UINT8_MAGIC = b"\0\0\x08"


def read_archives(name: str, directory: Path) -> list[np.ndarray]:
    """Return `x_train`, `y_train`, `x_test` and `y_test`, downloading any archive that is missing.

    Args:
        name: A key of `SOURCES`.
        directory: Archives are read from `directory/name` or `directory`, and downloaded into `directory/name`.
    """
    arrays = []
    for file_name in SOURCES[name].checksums:
        path = _fetch_archive(name, file_name, directory)
        with error_context(f"{path} is corrupt, or not the original file; replace or delete it"):
            arrays += _read_cifar(path, name) if name.startswith("cifar") else [_read_idx(path)]
    return arrays


def _fetch_archive(name: str, file_name: str, directory: Path) -> Path:
    """Return an archive's path. Only a download is checksummed, since distributions such as Debian recompress it."""
    for path in (directory / name / file_name, directory / file_name):
        if path.exists():
            return path
    source = SOURCES[name]
    url = source.url + file_name
    with error_context(f"cannot download {url} (you can copy it to {directory / name} manually)"):
        known_hash = f"sha256:{source.checksums[file_name]}"
        return Path(pooch.retrieve(url, known_hash=known_hash, fname=file_name, path=directory / name))


def _read_idx(path: Path) -> np.ndarray:
    """Parse an IDX file: 3 magic bytes, 1 byte of rank, a big-endian uint32 for each axis, and the values."""
    content = gzip.decompress(path.read_bytes())
    if content[:3] != _IDX_UINT8_MAGIC:
        raise InputError(f"an IDX file of bytes must start with {_IDX_UINT8_MAGIC!r}, got {content[:3]!r}")
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def _read_cifar(path: Path, name: str) -> list[np.ndarray]:
    with tarfile.open(path) as archive:
        contents = {
            PurePosixPath(entry.name).name: file.read() for entry in archive if (file := archive.extractfile(entry))
        }
    if name == "cifar10":
        splits = [f"data_batch_{number}.bin" for number in range(1, 6)], ["test_batch.bin"]
        label_bytes = 1
    else:
        splits = ["train.bin"], ["test.bin"]
        label_bytes = 2  # The coarse label, then the fine one.
    arrays = []
    for file_names in splits:
        content = b"".join(contents[file_name] for file_name in file_names)
        records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _CIFAR_IMAGE_BYTES)
        images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        arrays += [images, records[:, label_bytes - 1]]
    return arrays
