"""Next-character prediction on a user's text files, with a client for each file."""

import unicodedata
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from frida_jax.core.errors import InputError, error_context
from frida_jax.core.natural_sort import get_natural_sort_key
from frida_jax.core.strings import decode_file_name
from frida_jax.data.dataset import MAX_LABELS, Dataset, make_host_samples
from frida_jax.data.samples import Samples

_MAX_FILES = 10_000
_MAX_TOTAL_BYTES = 2**26
# Every character is stored once for each sample whose context holds it, in 2 bytes. So this is 1 GiB.
_MAX_STORED_TOKENS = 2**29
_TEST_DIVISOR = 10  # The test set is the last tenth of each file.


def read_texts(path: Path, context: int) -> Dataset:
    """Return a natural split with a client for each file, and a sample for each position in it.

    Args:
        path: A directory of UTF-8 files, or a path whose last component is a glob pattern. Hidden files are ignored.
        context: The number of characters in a sample. Its label is the next character.

    Raises:
        InputError: If a file is too short or not UTF-8 text, or the files exceed a limit.
    """
    texts = {name: _read_text(file, context) for name, file in _list_files(path, context).items()}
    characters = sorted(set().union(*texts.values()))
    if not 2 <= len(characters) <= MAX_LABELS:
        raise InputError(f"the files must have 2 to {MAX_LABELS:,} distinct characters, got {len(characters):,}")
    vocabulary = _to_code_points("".join(characters))
    train_windows = {}
    test_windows = []
    for name, text in texts.items():
        tokens = np.searchsorted(vocabulary, _to_code_points(text)).astype(np.int16)
        windows = sliding_window_view(tokens, context + 1)
        test_count = max(len(windows) // _TEST_DIVISOR, 1)
        train_windows[name] = windows[:-test_count]
        test_windows.append(windows[-test_count:])
    return Dataset(
        train=_concatenate_windows(list(train_windows.values())),
        test=_concatenate_windows(test_windows),
        label_names=tuple(characters),
        client_sample_counts={name: len(windows) for name, windows in train_windows.items()},
        is_text=True,
        interpretation="text: one token per character",
    )


def _list_files(path: Path, context: int) -> dict[str, Path]:
    """Return the files by client name, in natural order, after checking their count and total size."""
    entries = path.iterdir() if path.is_dir() else path.parent.glob(path.name)
    files = {decode_file_name(file.name): file for file in entries if not file.name.startswith(".") and file.is_file()}
    if not 1 <= len(files) <= _MAX_FILES:
        raise InputError(f"{path.absolute()} must have 1 to {_MAX_FILES:,} files, got {len(files):,}")
    total_bytes = sum(file.stat().st_size for file in files.values())
    max_bytes = min(_MAX_TOTAL_BYTES, _MAX_STORED_TOKENS // context)
    if total_bytes > max_bytes:
        raise InputError(f"the files must total <= {max_bytes:,} bytes for data.context={context}, got {total_bytes:,}")
    return {name: files[name] for name in sorted(files, key=get_natural_sort_key)}


def _read_text(path: Path, context: int) -> str:
    """Return a file's text, with its Unicode form, line endings and trailing whitespace normalized."""
    hint = "save it as UTF-8, or exclude it with a pattern such as DIRECTORY/*.txt"
    with error_context(f"cannot read {path.name!r} ({hint})"):
        text = unicodedata.normalize("NFC", path.read_text("utf-8-sig")).replace("\N{NO-BREAK SPACE}", " ")
        text = "\n".join(line.rstrip() for line in text.strip().split("\n"))
        if "\0" in text:
            raise InputError("the file contains a NUL byte, as binary files and UTF-16 do")
    min_length = context + 2  # One training sample and one test sample.
    if len(text) < min_length:
        raise InputError(
            f"{path.name!r} must have >= {min_length} characters for data.context={context}, got {len(text)}"
        )
    return text


def _to_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _concatenate_windows(windows_by_file: list[np.ndarray]) -> Samples:
    contexts = np.concatenate([windows[:, :-1] for windows in windows_by_file])
    labels = np.concatenate([windows[:, -1] for windows in windows_by_file])
    return make_host_samples(contexts, labels)
