"""Disk caches: one for values that depend only on the installed code, and the upkeep of JAX's compilation cache."""

import contextlib
import hashlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path

import platformdirs

from frida_jax.core.files import write_atomically

MAX_CACHE_BYTES = 2 * 2**30
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_VERSIONED_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy")


def get_cache_directory() -> Path:
    """Return this package's directory in the user's cache, such as `~/.cache/frida-jax`. It may not exist."""
    return platformdirs.user_cache_path("frida-jax")


def has_source_changed() -> bool:
    """Return whether this package's files were modified since the import, so that no cache key identifies the code."""
    return _read_source_timestamps() != _TIMESTAMPS_AT_IMPORT


def load_or_compute(directory: Path, key: str, compute: Callable[[], bytes]) -> bytes:
    """Return the bytes cached under `key`; call `compute` on a miss.

    An entry is a miss if it is corrupt, or if this package's source or a numerical library's version has changed.

    Args:
        directory: The cache directory, which is created if necessary.
        key: Identifies all inputs of `compute`.
        compute: Returns the bytes to cache.
    """
    if has_source_changed():
        return compute()
    path = directory / f"{_compute_checksum((VERSION_AT_IMPORT + key).encode()).decode()}.entry"
    with contextlib.suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == _compute_checksum(content):
            return content
    content = compute()
    with contextlib.suppress(OSError):  # A full or read-only cache costs only time.
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _compute_checksum(content) + b"\n" + content)
    return content


def delete_truncated_programs(directory: Path) -> None:
    """Delete the truncated entries of JAX's compilation cache, which JAX never replaces.

    Args:
        directory: The compilation cache. Only entries that were modified since the last call are read.
    """
    marker = directory / ".checked"
    with contextlib.suppress(OSError):
        checked_at = marker.stat().st_mtime if marker.exists() else 0
        marker.touch()
        for path in directory.glob("*-cache"):
            if path.stat().st_mtime >= checked_at and _is_truncated(path.read_bytes()):
                path.unlink()


def evict_old_entries(directory: Path) -> None:
    """Delete the least recently used files until at most `MAX_CACHE_BYTES` remain.

    Args:
        directory: The cache. Its hidden files and subdirectories are ignored.
    """
    with contextlib.suppress(OSError):
        entries = {path: path.stat() for path in directory.glob("[!.]*") if path.is_file()}
        total_bytes = 0
        for path in sorted(entries, key=lambda path: max(entries[path].st_atime, entries[path].st_mtime), reverse=True):
            total_bytes += entries[path].st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()


def _is_truncated(content: bytes) -> bool:
    if not content.startswith(_ZSTD_MAGIC):  # JAX uses zlib in a Python that lacks the optional module zstd.
        return len(content) < len(_ZSTD_MAGIC)
    from compression import zstd

    try:
        zstd.get_frame_size(content)
    except zstd.ZstdError:
        return True
    return False


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _list_source_paths() -> list[Path]:
    return sorted(Path(__file__).parents[1].rglob("*.py"))


def _read_source_timestamps() -> list[int]:
    return [path.stat().st_mtime_ns for path in _list_source_paths()]


def _compute_code_version() -> str:
    checksums = [_compute_checksum(path.read_bytes()) for path in _list_source_paths()]
    return repr([checksums, *map(importlib.metadata.version, _VERSIONED_PACKAGES)])


_TIMESTAMPS_AT_IMPORT = _read_source_timestamps()
VERSION_AT_IMPORT = _compute_code_version()
