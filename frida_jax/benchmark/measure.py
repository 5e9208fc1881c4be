"""Times the workloads of an experiment, and reports their throughput as JSON."""

import dataclasses
import functools
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from frida_jax.backends.memory import get_peak_bytes
from frida_jax.backends.plan import ExecutionPlan
from frida_jax.benchmark import workloads
from frida_jax.benchmark.workloads import Workload
from frida_jax.core.errors import InputError, error_context
from frida_jax.sweep.experiment import Experiment, Point, calibrate_points, get_environment
from frida_jax.sweep.layout import choose_widest_layout, count_run_devices

_MIN_SECONDS_PER_REPEAT = 0.2
_MIN_PEAK_REPEATS = 5
_MAX_REPEATS = 10_000


@dataclasses.dataclass(frozen=True)
class _Timer:
    repeat_count: int
    on_start: Callable[[str], None]
    profile_directory: Path | None = None

    def time_workload(
        self, name: str, make_workload: Callable[[], Workload], items_per_run: int
    ) -> tuple[dict[str, Any], Workload]:
        """Compile and time a workload. Return its rates, in items per second, and the workload."""
        self.on_start(name)
        start = time.perf_counter()
        workload = make_workload()
        compile_seconds = time.perf_counter() - start
        workload.call()  # The first call has one-time costs.
        rates = [
            items_per_run * workload.run_count / measure_seconds_per_call(workload.call, _MIN_SECONDS_PER_REPEAT)
            for _ in range(self.repeat_count)
        ]
        if self.profile_directory:
            with jax.profiler.trace(self.profile_directory / name.replace(os.sep, "_")):
                workload.call()
        timing = {
            "per_second": statistics.median(rates),
            "lowest": min(rates),
            "highest": max(rates),
            "runs_at_once": workload.run_count,
            "compile_seconds": compile_seconds,
            "memory_bytes": workload.memory_bytes,
        }
        return timing, workload


def measure_throughput(
    experiment: Experiment,
    repeats: int,
    profile_directory: Path | None,
    on_start: Callable[[str], None],
    detectors_only: bool = False,
) -> dict[str, Any]:
    """Return the throughput of each point's rounds, training and detectors, as `frida_jax.bench` describes it.

    Args:
        experiment: The points to measure.
        repeats: The number of timings of each workload.
        profile_directory: Where to write a JAX profiler trace of each workload, or None for no traces.
        on_start: Called with a workload's name before it is compiled.
        detectors_only: Whether to skip the whole rounds and the training.

    Raises:
        InputError: If `repeats` is out of range, or `profile_directory` cannot be created.
    """
    if not 1 <= repeats <= _MAX_REPEATS:
        raise InputError(f"repeats must be from 1 to {_MAX_REPEATS:,}, got {repeats}")
    if profile_directory:
        with error_context(f"cannot create the profile directory {profile_directory}"):
            profile_directory.mkdir(parents=True, exist_ok=True)
    peak_flops = _measure_peak_flops(_Timer(max(repeats, _MIN_PEAK_REPEATS), on_start))
    points = []
    for index, point in enumerate(calibrate_points(experiment.points, max_round_count=1).values(), 1):
        point_directory = profile_directory
        if profile_directory and len(experiment.points) > 1:
            point_directory = profile_directory / f"point-{index}"
        points.append(_measure_point(point, _Timer(repeats, on_start, point_directory), peak_flops, detectors_only))
    environment = get_environment() | {
        "processor": _get_processor_name(),
        "cores": os.process_cpu_count(),
        "devices": jax.local_device_count(),
        "python": platform.python_version(),
    }
    return {
        "environment": environment,
        "repeats": repeats,
        "peak_flops": peak_flops,
        "peak_memory_bytes": get_peak_bytes(),
        "points": points,
        "config": experiment.config,
    }


def measure_seconds_per_call(call: Callable[[], object], min_seconds: float) -> float:
    """Return the mean wall-clock time of a call.

    Args:
        call: The function to time, which must wait for its result. It is called at least once.
        min_seconds: For how long to keep calling it.
    """
    call_count = 0
    start = time.perf_counter()
    while not call_count or time.perf_counter() - start < min_seconds:
        call()
        call_count += 1
    return (time.perf_counter() - start) / call_count


def _measure_peak_flops(timer: _Timer) -> float:
    width = ExecutionPlan.for_device().backend.matmul_width
    make_workload = functools.partial(workloads.make_matmul_workload, width)
    timing, _ = timer.time_workload("matrix products", make_workload, items_per_run=2 * width**3)
    return timing["highest"]


def _measure_point(point: Point, timer: _Timer, peak_flops: float, detectors_only: bool) -> dict[str, Any]:
    timings: dict[str, Any] = {"title": point.record.title, "clients": point.federation.cohort_size}
    if detectors_only:
        device_count, blocks = count_run_devices(point, point.record.seeds), choose_widest_layout(point, 1).blocks
    else:
        make_rounds = functools.partial(workloads.make_round_workload, point, point.record.seeds)
        timings["rounds"], workload = timer.time_workload("rounds", make_rounds, items_per_run=1)
        device_count, blocks = workload.device_count, workload.blocks
        del workload  # Its states would count against the next workload's memory budget.
        timings["training"] = _measure_training(point, timer, peak_flops)
    detectors = {}
    for label in point.federation.detectors:
        make_detection = functools.partial(workloads.make_detection_workload, point, [label], device_count, blocks)
        detectors[label] = timer.time_workload(f"detector {label}", make_detection, timings["clients"])[0]
    return timings | {"detectors": dict(sorted(detectors.items(), key=lambda item: -item[1]["per_second"]))}


def _measure_training(point: Point, timer: _Timer, peak_flops: float) -> dict[str, Any]:
    learner = point.federation.learner
    mean_sample_count = float(learner.settings.count_gradients(jnp.asarray(point.make_partition(0).sizes)).mean())
    make_training = functools.partial(
        workloads.make_round_workload, workloads.isolate_training(point), point.record.seeds
    )
    timing, _ = timer.time_workload("training", make_training, round(mean_sample_count * point.federation.cohort_size))
    return timing | {"share_of_peak": timing["per_second"] * learner.network.training_flop_count / peak_flops}


def _get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
