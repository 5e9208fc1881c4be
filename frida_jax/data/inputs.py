"""Detects whether input arrays are images, and converts them to the form that models read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FLOAT16_TOLERANCE = 5e-4  # Relative. Bytes are often divided by 255 and stored as float16.
_MAX_CHANNELS = 4  # RGBA. A grid with this many rows or fewer is a signal of shape (channels, time).
_MAX_ASPECT_RATIO = 4
_MIN_ELONGATED_SIDE = 16
_BRIGHT_LEVEL = 128  # Images reach the upper half of the byte range. Counts and small vocabularies do not.
_MAX_OVERSHOOT = 32  # Bicubic and Lanczos resizing of float images leaves the range from 0 to 255.
_FULL_SCALES = tuple(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16))
_MIN_FLATTENED_WIDTH = 8 * 8
_MIN_FLATTENED_BRIGHT_FRACTION = 0.01


class ConvertedInputs(NamedTuple):
    """The result of `convert_inputs`.

    Attributes:
        splits: The converted arrays. `uint8` arrays hold pixels, which `Samples.inputs` scales.
        interpretation: How the arrays were read, as a phrase that follows "read as".
    """

    splits: list[np.ndarray]
    interpretation: str


def convert_inputs(splits: Sequence[np.ndarray], images: bool | None) -> ConvertedInputs:
    """Scale pixels to [−1, 1] and move the channels of images last. Other inputs keep their values.

    Args:
        splits: The training and test inputs: finite, non-empty, and of shape (samples, features...).
        images: Whether the inputs are images, or None to detect it from their shape, dtype and values.

    Returns:
        The converted splits, and a description of the conversion.
    """
    if images is False:
        return _convert_features(splits)
    train, test = splits
    # Features that were scaled to [0, 1] by the training set may leave that range in the test set.
    are_pixels = images or (_are_pixels(train) and (train.max() > 1 or _are_pixels(test)))
    if not are_pixels and not (train.ndim == 4 and _has_image_shape(train)):
        is_binary = all(x.min() >= 0 and x.max() <= 1 and are_integers(x) for x in splits)
        return _convert_features([x.astype(np.int32) for x in splits] if is_binary else splits)
    steps = ["channels moved last"] if _has_channels_first(train) else []
    splits = [_move_channels_last(x) for x in splits]
    if are_pixels and (full_scale := _find_full_scale(splits)):
        steps.append(f"pixels from 0 to {_get_split_scale(train, full_scale):,} scaled to [-1, 1]")
        splits = _scale_pixels(splits, full_scale)
    else:
        splits = _convert_features(splits).splits
        steps.append(f"{splits[0].dtype} with no scaling")
    return ConvertedInputs(splits, f"{'flattened images' if train.ndim == 2 else 'images'}: {', '.join(steps)}")


def describe_values(values: np.ndarray) -> str:
    """Describe how `Samples.inputs` reads `values`.

    Args:
        values: The stored inputs, of shape (samples, features...).

    Returns:
        A phrase that follows "read as".
    """
    if values.dtype == np.uint8:
        return "images: pixels from 0 to 255 scaled to [-1, 1]"
    return f"{'a table' if values.ndim == 2 else 'arrays'} of {values.dtype} with no scaling"


def are_integers(x: np.ndarray, tolerance: float = 0) -> bool:
    """Test whether an array of any dtype holds only integers.

    Args:
        x: The array.
        tolerance: The largest distance from an integer, relative to the value.

    Returns:
        Whether every value is within `tolerance` of an integer.
    """
    return x.dtype.kind != "f" or all(
        (np.abs(chunk - np.rint(chunk)) <= tolerance * np.abs(chunk)).all() for chunk in np.array_split(x, 64)
    )


def _convert_features(splits: Sequence[np.ndarray]) -> ConvertedInputs:
    fit_int32 = all(x.dtype.kind in "iu" and x.min() >= -(2**31) and x.max() < 2**31 for x in splits)
    converted = [x.astype(np.int32 if fit_int32 else np.float32) for x in splits]
    return ConvertedInputs(converted, describe_values(converted[0]))


def _are_pixels(x: np.ndarray) -> bool:
    if x.ndim == 2:
        return _are_flattened_pixels(x)
    if not _has_image_shape(x) or not (full_scale := _find_full_scale([x])):
        return False
    if full_scale > 255:
        return x.dtype.kind == "u" and x.itemsize == 2  # Other large integers may be tokens.
    if x.max() <= 1:
        return x.max() > 0.5 or are_integers(x * np.float32(255), _FLOAT16_TOLERANCE)
    return x.max() >= _BRIGHT_LEVEL or (x.ndim > 3 and are_integers(x))


def _are_flattened_pixels(x: np.ndarray) -> bool:
    """Accept wide rows of bytes, also if divided by 255. Rows of other integer dtypes may be tokens."""
    if x.shape[1] < _MIN_FLATTENED_WIDTH:
        return False
    if x.dtype.kind == "f" and x.min() >= 0 and x.max() <= 1 and not are_integers(x):
        return are_integers(x * np.float32(255), _FLOAT16_TOLERANCE)
    if x.dtype != np.uint8:
        return False
    return bool(np.count_nonzero(x >= _BRIGHT_LEVEL) > _MIN_FLATTENED_BRIGHT_FRACTION * np.count_nonzero(x))


def _has_image_shape(x: np.ndarray) -> bool:
    shape = _move_channels_last(x).shape[1:]
    if len(shape) > 3 or (shape[2] == 3 and min(shape[:2]) > 1):  # Videos, volumes and RGB.
        return True
    short_side, long_side = sorted(shape[:2])
    if long_side <= _MAX_ASPECT_RATIO * short_side:
        return short_side > _MAX_CHANNELS
    # An elongated grid is usually a signal, but lines of text and spectrograms are saved as bytes or from 0 to 1.
    return short_side >= _MIN_ELONGATED_SIDE and (x.dtype == np.uint8 or bool(x.min() >= 0 and x.max() <= 1))


def _has_channels_first(x: np.ndarray) -> bool:
    if x.ndim != 4:
        return False
    channels, height, width = x.shape[1:]
    return width > _MAX_CHANNELS and (channels <= _MAX_CHANNELS or channels < height == width)


def _move_channels_last(x: np.ndarray) -> np.ndarray:
    """Return a view of `x` with a last axis of channels, unless `x` holds flattened images."""
    if x.ndim == 3:
        return x[..., None]
    return np.moveaxis(x, 1, 3) if _has_channels_first(x) else x


def _find_full_scale(splits: Sequence[np.ndarray]) -> int | None:
    """Return the value of a white pixel, or None if the values fit no range of pixels."""
    minimum = min(float(x.min()) for x in splits)
    maximum = max(float(x.max()) for x in splits)
    if splits[0].dtype.kind == "f" and minimum >= -_MAX_OVERSHOOT and _BRIGHT_LEVEL <= maximum <= 255 + _MAX_OVERSHOOT:
        return 255
    return next((scale for scale in _FULL_SCALES if minimum >= 0 and maximum <= scale), None)


def _get_split_scale(x: np.ndarray, full_scale: int) -> int:
    """Return 1 for floats that were divided by 255, which augmentation may have pushed above 1."""
    return 1 if x.dtype.kind in "bf" and x.max() < 2 else full_scale


def _scale_to_byte_range(x: np.ndarray, scale: int) -> np.ndarray:
    return x if scale == 255 else x.astype(np.float32) * (255 / scale)


def _scale_pixels(splits: Sequence[np.ndarray], full_scale: int) -> list[np.ndarray]:
    """Return bytes if they can hold the pixels; or else floats that are already scaled to [−1, 1]."""
    levels = [_scale_to_byte_range(x, _get_split_scale(x, full_scale)) for x in splits]
    if all(x.min() >= 0 and x.max() < 255.5 and are_integers(x, _FLOAT16_TOLERANCE) for x in levels):
        return [(np.rint(x) if x.dtype.kind == "f" else x).astype(np.uint8, copy=False) for x in levels]
    return [x.astype(np.float32) / 127.5 - 1 for x in levels]
