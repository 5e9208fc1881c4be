"""Measures the free memory of the host and of accelerators, from which a sweep's budget follows."""

import contextlib
import ctypes
import re
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jaxtyping import PyTree

from frida_jax.core.errors import InputError

# The rest is left for what a program's memory analysis does not count: kernels' scratch space and fragmentation.
_USABLE_FRACTION = 0.85
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS_FILE = Path("/proc/self/cgroup")
_BYTE_UNITS = ("bytes", "KiB", "MiB", "GiB")


def get_memory_budget(limit: int | str | None) -> int:
    """Return the bytes that a program may use on each accelerator, or on all CPU devices together.

    Args:
        limit: The user's `execution.memory_limit`, which can only lower the budget.

    Raises:
        InputError: If `limit` is None and the accelerator reports no memory.
    """
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        free_bytes = min(_list_host_bounds())
    elif bounds := [bound for device in devices for bound in _list_accelerator_bounds(device)]:
        free_bytes = min(bounds)
    elif limit is not None:
        return parse_bytes(limit)
    else:
        raise InputError("JAX does not report this device's memory; set execution.memory_limit, to 8GiB for example")
    usable_bytes = int(_USABLE_FRACTION * free_bytes)
    return usable_bytes if limit is None else min(usable_bytes, parse_bytes(limit))


def reserve_memory(byte_count: int, devices: Sequence[jax.Device]) -> bool:
    """Grow each accelerator's pool, so that other processes see the memory as used.

    Args:
        byte_count: The bytes to allocate and release on each device.
        devices: The devices. CPUs are skipped.

    Returns:
        Whether every allocation succeeded.
    """
    try:
        for device in devices:
            if device.platform != "cpu":
                jnp.zeros((byte_count // 2**20, 2**20), jnp.uint8, device=device).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            return False
        raise
    return True


@contextlib.contextmanager
def report_memory_errors() -> Iterator[None]:
    """Raise an `InputError` with the numbers in place of an allocation failure that the plan did not foresee."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        if not isinstance(error, MemoryError) and not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        limits = "".join(f", and ulimit allows {format_bytes(bound)} more" for bound in _list_ulimit_bounds())
        raise InputError(
            f"out of memory ({cause}). The process holds {format_bytes(psutil.Process().memory_info().rss)}{limits}. "
            "Free some memory, or set a lower execution.memory_limit; the same command continues from what was saved."
        ) from error


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is XLA's report of a failed allocation.

    Args:
        error: Any exception. XLA identifies the cause only in the message.
    """
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def get_program_bytes(compiled: jax.stages.Compiled, devices: Sequence[jax.Device]) -> int:
    """Return the bytes that a program needs on each accelerator, or on all CPU devices together.

    Args:
        compiled: The program.
        devices: The devices on which it runs.
    """
    analysis: Any = compiled.memory_analysis()
    resident_bytes = analysis.argument_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    device_bytes = resident_bytes + analysis.temp_size_in_bytes
    return device_bytes * len(devices) if devices[0].platform == "cpu" else device_bytes


def get_peak_bytes() -> int | None:
    """Return this process's peak usage of main memory or of any one accelerator, or None if it is not reported."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak_bytes = max((device.memory_stats() or {}).get("peak_bytes_in_use", -1) for device in devices)
    return peak_bytes if peak_bytes >= 0 else None


def count_bytes(tree: PyTree) -> int:
    """Return the total size of the leaves of `tree`.

    Args:
        tree: Arrays, or their shapes and dtypes.
    """
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def parse_bytes(size: int | str) -> int:
    """Return `size` as a number of bytes.

    Args:
        size: A number of bytes, or a string with a decimal or binary unit, such as "1.5 GB" or "8GiB".

    Raises:
        InputError: If `size` has neither form.
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match:
        raise InputError(f"execution.memory_limit must be a number of bytes or a string such as 8GiB, got {size!r}")
    number, prefix, binary_marker = match.groups()
    base = 1024 if binary_marker else 1000
    exponent = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * base**exponent)


def format_bytes(size: float) -> str:
    """Return `size` in the largest binary unit that it fills, such as "977 KiB" or "1.50 GiB".

    Args:
        size: A number of bytes.
    """
    exponent = min(len(_BYTE_UNITS) - 1, max(0, int(size).bit_length() - 1) // 10)
    unit = _BYTE_UNITS[exponent]
    decimal_count = 2 if unit == "GiB" else 0
    return f"{size / 1024**exponent:,.{decimal_count}f} {unit}"


def _list_host_bounds() -> Iterator[int]:
    """Yield upper bounds on the main memory that this process can still allocate."""
    resident_bytes = psutil.Process().memory_info().rss
    yield psutil.virtual_memory().available
    for limit in _list_cgroup_limits():
        yield limit - resident_bytes
    yield from _list_ulimit_bounds()


def _list_accelerator_bounds(device: jax.Device) -> Iterator[int]:
    """Yield upper bounds on what this process can allocate on `device`. JAX's limit ignores other processes."""
    statistics = device.memory_stats() or {}
    used_bytes = statistics.get("bytes_in_use", 0)
    if statistics.get("bytes_limit", -1) > 0:
        yield statistics["bytes_limit"] - used_bytes
    if "cuda" in device.client.platform_version.lower():
        # A program's temporaries are one buffer, which cannot span the pool and a new region.
        yield max(_query_cuda_free_bytes(device.local_hardware_id), statistics.get("pool_bytes", 0) - used_bytes)


def _query_cuda_free_bytes(ordinal: int) -> int:
    """Ask the driver, whose ordinals follow CUDA_VISIBLE_DEVICES and MIG as JAX's do."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call_driver(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status} on device {ordinal}")

    device = ctypes.c_int()
    context = ctypes.c_void_p()
    free_bytes = ctypes.c_size_t()
    total_bytes = ctypes.c_size_t()
    call_driver("cuDeviceGet", ctypes.byref(device), ordinal)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call_driver("cuCtxPushCurrent_v2", context)
    call_driver("cuMemGetInfo_v2", ctypes.byref(free_bytes), ctypes.byref(total_bytes))
    call_driver("cuCtxPopCurrent_v2", ctypes.byref(context))
    call_driver("cuDevicePrimaryCtxRelease_v2", device)
    return free_bytes.value


def _list_ulimit_bounds() -> Iterator[int]:
    """Yield what `ulimit -v` and `ulimit -d` leave to this process."""
    usage = psutil.Process().memory_info()
    for kind, used_bytes in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, getattr(usage, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield max(limit - used_bytes, 0)


def _list_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's control group and of its ancestors, as Docker and Slurm set them."""
    if not _PROCESS_CGROUPS_FILE.exists():
        return
    for line in _PROCESS_CGROUPS_FILE.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):  # Version 2 names no controller.
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group_path = Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            path = _CGROUP_ROOT / controllers / directory / file_name
            if path.exists() and (text := path.read_text().strip()).isdigit():
                yield int(text)
