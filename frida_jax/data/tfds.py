"""Data sets from tensorflow-datasets, which is imported only when one is requested."""

import importlib.util
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from frida_jax.core.errors import InputError

# The optional imports of TFDS whose distribution has another name than the module.
_PACKAGES = {"cv2": "opencv-python", "skimage": "scikit-image", "sklearn": "scikit-learn", "bs4": "beautifulsoup4"}


def read_tfds(name: str, data_directory: Path | None) -> list[np.ndarray]:
    """Return `x_train`, `y_train`, `x_test` and `y_test`, from the data set's `supervised_keys`.

    The test set is the split `test`, or `validation` if `test` is missing or has no public labels.

    Args:
        name: The data set's name in TFDS.
        data_directory: Where TFDS stores it, or None for its default.

    Raises:
        InputError: If a dependency is missing, or the data set is not a classification task with one input shape.
    """
    splits = _prepare_splits(name, data_directory)
    test_split_names = [split_name for split_name in ("test", "validation") if split_name in splits]
    if "train" not in splits or not test_split_names:
        raise InputError(f"the splits must include train, and test or validation, got {', '.join(splits)}")
    keys = splits["train"].dataset_info.supervised_keys
    if not keys or not all(isinstance(key, str) for key in keys[:2]):
        raise InputError(f"supervised_keys must name one input and one label, got {keys}")
    input_key, label_key = keys[:2]
    train = _read_labeled_pairs(splits["train"], input_key, label_key)
    if not train:
        raise InputError("the labels of train are not public")
    for split_name in test_split_names:
        if test := _read_labeled_pairs(splits[split_name], input_key, label_key):
            break
    else:
        raise InputError(f"the labels of {' and '.join(test_split_names)} are not public")
    shapes = {np.shape(inputs) for inputs, _ in train + test}
    if len(shapes) > 1:
        raise InputError(f"the inputs must have one shape, got {len(shapes)}; resize them and save an .npz file")
    return [np.array(column) for pairs in (train, test) for column in zip(*pairs, strict=True)]


def _prepare_splits(name: str, data_directory: Path | None) -> Mapping[str, Any]:
    """Return the data source of each split, after downloading and preparing the data set if necessary."""
    if importlib.util.find_spec("array_record") is None:
        raise InputError(
            "tfds: data sets need array-record, which has builds only for Linux and for macOS on Apple silicon. "
            "There, run `pip install array-record`; elsewhere, export the data set as an .npz file"
        )
    import tensorflow_datasets as tfds

    download = tfds.download.DownloadConfig(try_download_gcs=False)
    # Given a directory, TFDS would prepare TFRecords, which `data_source` cannot read.
    preparation = {"download_config": download, "file_format": "array_record"}
    try:
        return tfds.data_source(name, data_dir=data_directory, download_and_prepare_kwargs=preparation)
    except Exception as error:
        if not (module := _find_missing_module(error)):
            raise
        raise InputError(
            f"preparing the data set needs the module {module}, which is not installed: "
            f"run `pip install {_PACKAGES.get(module, module)}`"
        ) from error


def _find_missing_module(error: BaseException | None) -> str | None:
    """Return the top-level module whose import caused `error`. TFDS wraps import errors in several others."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return error.name.partition(".")[0]
        error = error.__cause__ or error.__context__
    return None


def _read_labeled_pairs(
    records: Iterable[Mapping[str, ArrayLike]], input_key: str, label_key: str
) -> list[tuple[ArrayLike, ArrayLike]]:
    """Return the (input, label) pairs, except for those with the label −1, which TFDS uses for an unpublished one."""
    return [(record[input_key], record[label_key]) for record in records if not np.array_equal(record[label_key], -1)]
