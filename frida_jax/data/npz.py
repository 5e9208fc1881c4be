"""Reads a user's data set from an .npz file."""

import zipfile
from pathlib import Path

import numpy as np
import psutil
from numpy.lib.npyio import NpzFile

from frida_jax.core.errors import InputError, error_context
from frida_jax.data.dataset import Dataset

_REQUIRED_NAMES = ("x_train", "y_train", "x_test", "y_test")
_CLIENT_IDS_NAME = "client_train"


def read_npz(path: Path, images: bool | None) -> Dataset:
    """Return the data set in an .npz file. Array names are case-insensitive, since X_train is as common as x_train.

    Args:
        path: A file with `x_train`, `y_train`, `x_test` and `y_test`, and for a natural split `client_train`.
        images: Whether the inputs are images, or None to detect it.

    Raises:
        InputError: If the file is missing, invalid, or larger than half of the machine's memory when uncompressed.
    """
    if not path.is_file():
        raise InputError(f"there is no file {path.absolute()}")
    if not zipfile.is_zipfile(path):
        raise InputError("the file is truncated, or not in the format that numpy.savez writes")
    with np.load(path, allow_pickle=False) as file:
        size = sum(entry.file_size for entry in file.zip.infolist())
        max_size = psutil.virtual_memory().total // 2
        if size > max_size:
            raise InputError(
                f"the uncompressed size must be <= {max_size:,} bytes, half of this machine's memory, got {size:,}"
            )
        stored_names = _resolve_array_names(file)
        arrays = {name: _read_array(file, stored_names[name]) for name in _REQUIRED_NAMES}
        dataset = Dataset.from_arrays(**arrays, images=images)
        if _CLIENT_IDS_NAME not in stored_names:
            return dataset
        return dataset.group_by_client(_read_array(file, stored_names[_CLIENT_IDS_NAME]))


def _resolve_array_names(file: NpzFile) -> dict[str, str]:
    """Return each array's stored name by its lowercase name, after checking that the required arrays exist."""
    stored_names = {name.lower(): name for name in file}
    if len(stored_names) < len(file):
        raise InputError(f"array names must not differ only in case, got {', '.join(file)}")
    if missing := [name for name in _REQUIRED_NAMES if name not in stored_names]:
        raise InputError(f"the file lacks {', '.join(missing)}; its arrays are: {', '.join(file) or 'none'}")
    if _CLIENT_IDS_NAME not in stored_names and (misnamed := [name for name in file if "client" in name.lower()]):
        raise InputError(f"the client ids of a natural split must be named {_CLIENT_IDS_NAME}, got {misnamed[0]}")
    return stored_names


def _read_array(file: NpzFile, name: str) -> np.ndarray:
    hint = "expected numbers or strings, not Python objects: try astype(str) or astype(float)"
    with error_context(f"cannot read {name} ({hint})"):
        return file[name]
