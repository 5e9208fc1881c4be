"""Process-wide settings. The command applies them at startup, and importing the library changes none."""

import ctypes
import importlib
import os
import platform
from pathlib import Path

import jax
from threadpoolctl import threadpool_limits

from frida_jax.core.cache import delete_truncated_programs, evict_old_entries, get_cache_directory

# By default, XLA ends the process when a CPU device has waited 40 seconds for another.
COLLECTIVE_TIMEOUT_FLAGS = " ".join(
    f"--xla_cpu_collective_call_{action}_timeout_seconds={10**8}" for action in ("warn_stuck", "terminate")
)
# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def configure(cache: bool = True) -> None:
    """Apply the process-wide performance settings that the `frida-jax` command uses.

    Call it before JAX computes anything. It makes these changes, and overrides no JAX or XLA setting of the user's:

    - JAX gets one CPU device for each core, so that runs execute in parallel, and BLAS is limited to one thread.
    - GPU memory is allocated on demand, so that several processes can use one GPU.
    - glibc's allocator retains freed memory for reuse.
    - Compiled programs are cached on disk.

    Args:
        cache: Whether to enable JAX's persistent compilation cache, and delete its truncated entries. Unless
            `jax_compilation_cache_dir` is set, the cache is in the user's cache directory, and is trimmed to 2 GiB.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "platform_device_count" not in flags:
        jax.config.update("jax_num_cpu_devices", os.process_cpu_count())
        os.environ["XLA_FLAGS"] = f"{flags} {COLLECTIVE_TIMEOUT_FLAGS}".strip()
        # JAX takes LAPACK from SciPy, whose idle threads would spin on the cores that the runs need.
        importlib.import_module("scipy.linalg")
        threadpool_limits(1, "blas")
    if platform.libc_ver()[0] == "glibc":  # Saves page faults, though not those of a worker thread's largest buffers.
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    if cache and jax.config.values["jax_compilation_cache_dir"] is None:
        default_directory = get_cache_directory() / "programs"
        jax.config.update("jax_compilation_cache_dir", str(default_directory))
        evict_old_entries(default_directory)
    if cache and (directory := get_compilation_cache_directory()):
        delete_truncated_programs(directory)


def get_compilation_cache_directory() -> Path | None:
    """Return JAX's compilation cache directory, or None if it is unset or not on a local file system."""
    directory = jax.config.values["jax_compilation_cache_dir"]
    return Path(directory) if directory and "://" not in directory else None
