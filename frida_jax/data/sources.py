"""Loads a data set by name."""

import os
from pathlib import Path

from frida_jax.core.cache import get_cache_directory
from frida_jax.core.errors import InputError, error_context, make_unknown_name_error
from frida_jax.data.archives import SOURCES, read_archives
from frida_jax.data.dataset import Dataset
from frida_jax.data.npz import read_npz
from frida_jax.data.signals import generate_signals
from frida_jax.data.text import read_texts
from frida_jax.data.tfds import read_tfds
from frida_jax.data.wireless import generate_wireless

DATASETS = {
    "signals": "generated I/Q samples of 8 modulations; needs no download",
    "wireless": "generated BPSK and QPSK, the task of the free-rider game; needs no download",
    "cifar10": "32×32 color images, 10 labels",
    "cifar100": "32×32 color images, 100 labels",
    "mnist": "28×28 grayscale digits",
    "fashion_mnist": "28×28 grayscale images of clothes, 10 labels",
    "tfds:NAME": "a classification data set of tensorflow-datasets",
    "FILE.npz": "your x_train, y_train, x_test and y_test, and optionally client_train: each sample's client id",
    "DIRECTORY": "next-character prediction on your text files, with a client for each; or a pattern, DIRECTORY/*.txt",
}
GENERATED = {"signals": generate_signals, "wireless": generate_wireless}
DEFAULT_CONTEXT = 32


def is_path(name: str) -> bool:
    """Return whether a `data.name` is a path, and not a built-in or TFDS data set.

    Args:
        name: The value of `data.name`.
    """
    return not (name in GENERATED or name in SOURCES or name.startswith("tfds:"))


def load_dataset(
    name: str,
    folder: str | None = None,
    images: bool | None = None,
    generated: int = 60_000,
    context: int = DEFAULT_CONTEXT,
) -> Dataset:
    """Generate, download or read a data set. The parameters are the config keys of the section `data`.

    Args:
        name: A name in one of the forms of `DATASETS`.
        folder: The directory for downloads. By default `$FRIDA_JAX_DATA`, or else the user's cache or TFDS's default.
        images: Whether the inputs are images, or None to detect it from their shape, dtype and values.
        generated: The size of a generated training set.
        context: The number of characters in a text sample.

    Raises:
        InputError: If `name` is unknown, or the data is unavailable or invalid.
    """
    if is_path(name):
        return _read_user_dataset(name, images, context)
    folder = folder or os.environ.get("FRIDA_JAX_DATA")
    data_directory = Path(folder).expanduser() if folder else None
    with error_context(f"data.name {name!r}"):
        if name in GENERATED:
            arrays = GENERATED[name](generated)
        elif name in SOURCES:
            arrays = read_archives(name, data_directory or get_cache_directory())
        else:
            arrays = read_tfds(name.removeprefix("tfds:"), data_directory)
        x_train, y_train, x_test, y_test = arrays
        return Dataset.from_arrays(x_train, y_train, x_test, y_test, images)


def _read_user_dataset(name: str, images: bool | None, context: int) -> Dataset:
    with error_context(f"data.name {name!r}"):
        path = Path(name).expanduser()
        if path.suffix.lower() == ".npz":
            return read_npz(path, images)
        if (name and path.is_dir()) or "*" in path.name:
            return read_texts(path, context)
        if path.is_file():
            raise InputError("expected an .npz file, or a directory with a text file for each client, got another file")
        if os.sep in name:
            raise InputError(f"there is no directory {path.absolute()}")
    raise make_unknown_name_error("data.name", name, DATASETS)
