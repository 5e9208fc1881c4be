"""Validates a user's arrays of inputs, labels and client ids."""

import unicodedata

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from frida_jax.core.errors import InputError
from frida_jax.data.inputs import are_integers

_MISSING_IDS = ("", "nan", "None", "<NA>")


def parse_inputs(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` as a non-empty numeric array of shape (samples, features...).

    Args:
        name: The array's name in error messages.
        values: The inputs.

    Raises:
        InputError: If the dtype or the shape is invalid, or a value is not finite in float32.
    """
    inputs = np.asarray(values)
    if inputs.dtype.kind not in "biuf":
        raise InputError(f"{name} must have a boolean, integer or floating-point dtype, got {inputs.dtype}")
    if inputs.ndim < 2 or inputs.size == 0:
        raise InputError(f"{name} must have a non-empty shape (samples, features...), got {inputs.shape}")
    is_finite = _are_finite_in_float32(inputs)
    if not is_finite.all():
        raise InputError(
            f"{name} must be finite, got NaN, infinity or a number too large for float32, "
            f"first in sample {np.argmin(is_finite)}"
        )
    return inputs


def parse_labels(name: str, values: ArrayLike, sample_count: int) -> np.ndarray:
    """Return a vector of labels: int64, or normalized strings if any label is not a number.

    Args:
        name: The array's name in error messages.
        values: A vector or a column of integers or strings, or one-hot rows.
        sample_count: The expected number of labels.

    Raises:
        InputError: If the shape is invalid, or a numeric label is not an integer.
    """
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.shape != (sample_count,):
        raise InputError(
            f"{name} must have one label or one-hot row for each of {sample_count:,} samples, got shape {labels.shape}"
        )
    if labels.dtype.kind in "OSU":
        labels = _normalize_strings(labels)
        numbers = pd.to_numeric(labels, errors="coerce")
        if np.isnan(numbers).any():
            return labels
        labels = numbers  # Numeric strings sort as numbers.
    return _convert_to_integers(name, labels)


def parse_client_ids(values: ArrayLike, sample_count: int) -> np.ndarray:
    """Return a vector of client ids as strings. Unlike labels, ids keep their spelling: `007` and `7` are two clients.

    Args:
        values: The array `client_train`: a vector or a column of integers or strings.
        sample_count: The expected number of ids.

    Raises:
        InputError: If the shape is invalid, or an id is missing.
    """
    ids = np.asarray(values)
    if ids.shape not in ((sample_count,), (sample_count, 1)):
        raise InputError(f"client_train must have one id for each of {sample_count:,} samples, got shape {ids.shape}")
    if ids.dtype.kind not in "OSUiu":
        ids = _convert_to_integers("client_train", ids)
    ids = _normalize_strings(ids).ravel()
    is_missing = np.isin(ids, _MISSING_IDS)
    if is_missing.any():
        raise InputError(f"client_train has no id for sample {np.argmax(is_missing)}")
    return ids


def _are_finite_in_float32(inputs: np.ndarray) -> np.ndarray:
    """Return a flag for each sample. It reduces first, so as not to copy the inputs."""
    feature_axes = tuple(range(1, inputs.ndim))
    extremes = [inputs.min(axis=feature_axes).astype(float), inputs.max(axis=feature_axes).astype(float)]
    return np.abs(extremes).max(axis=0) <= np.finfo(np.float32).max


def _is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _normalize_strings(values: np.ndarray) -> np.ndarray:
    """Return stripped strings in Unicode form NFC, so that strings that look the same are equal."""
    strings = np.char.decode(values) if values.dtype.kind == "S" else values.astype(str)
    unique_strings, indices = np.unique(strings, return_inverse=True)
    return np.array([unicodedata.normalize("NFC", string).strip() for string in unique_strings])[indices]


def _convert_to_integers(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold integers or strings, got dtype {values.dtype}")
    if not (np.isfinite(values).all() and are_integers(values)):
        invalid = values[~np.isfinite(values) | (values != np.rint(values))]
        raise InputError(f"{name} must hold integers or strings, with none missing, got {invalid[0]}")
    return values.astype(np.int64)
