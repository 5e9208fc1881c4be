"""Runs an implementation in long-lived worker processes, so that timings of several can be interleaved.

An implementation is a module with `start_worker(workload, serve, **options)`, which initializes its state and then
calls `serve(run_step, get_summary)`. Requests and responses are lines of JSON on the worker's stdin and stdout.
"""

import contextlib
import functools
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, Self, TextIO

from experiments.speed.workload import Workload, WorkloadSummary

Serve = Callable[[Callable[[], object], Callable[[], WorkloadSummary | None]], None]

# Keeps glibc from returning large blocks to the system, which halves PyTorch's time on AlexNet.
ALLOCATOR_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}
_WORKER_VARIABLES = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "FLWR_TELEMETRY_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on the loopback address.
}
_LONG_STEP_SECONDS = 4
_EXIT_TIMEOUT_SECONDS = 20


class Implementation:
    """`process_count` workers of `module`, which together run the workload `run_count` times in each step."""

    def __init__(
        self,
        module: str,
        workload: Workload,
        *,
        run_count: int = 1,
        process_count: int = 1,
        python: str = sys.executable,
        **options: object,
    ) -> None:
        self._run_count = run_count
        command = [python, "-m", __name__, json.dumps([module, workload, options])]
        environment = os.environ | _WORKER_VARIABLES
        if module != "frida":
            environment |= ALLOCATOR_VARIABLES
        self._processes = [
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                text=True,
                start_new_session=True,
            )
            for _ in range(process_count)
        ]

    def warm_up(self, step_count: int) -> WorkloadSummary | None:
        values = self._send_request("warm_up", step_count)[0]
        return None if values is None else WorkloadSummary._make(values)

    def measure_seconds(self, min_seconds: float) -> float:
        """Return the seconds for one run's step, averaged over steps that take at least `min_seconds` in total."""
        return sum(self._send_request("measure_seconds", min_seconds)) / len(self._processes) / self._run_count

    def get_peak_bytes(self) -> int:
        return sum(self._send_request("get_peak_bytes"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        timeout = 0 if exception_type else _EXIT_TIMEOUT_SECONDS
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError):
                process.stdin.close()
                process.wait(timeout)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _send_request(self, method: str, *arguments: float) -> list[Any]:
        """Call `method` in all workers at the same time, and return their responses."""
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([method, arguments]), file=process.stdin, flush=True)
        responses = [process.stdout.readline() for process in self._processes]
        if not all(responses):
            raise ChildProcessError(f"a worker process exited during {method}, with the error above")
        return [json.loads(response) for response in responses]


def _serve_requests(
    output: TextIO, run_step: Callable[[], object], get_summary: Callable[[], WorkloadSummary | None]
) -> None:
    def warm_up(step_count: int) -> WorkloadSummary | None:
        for _ in range(step_count):
            run_step()
        return get_summary()

    def measure_seconds(min_seconds: float) -> float:
        # A short first step is discarded: it has cold caches after the other implementations, unlike a sweep's rounds.
        first_seconds = time_steps(0)
        return first_seconds if first_seconds >= _LONG_STEP_SECONDS else time_steps(min_seconds)

    def time_steps(min_seconds: float) -> float:
        step_count = 0
        started_at = time.perf_counter()
        while not step_count or time.perf_counter() - started_at < min_seconds:
            run_step()
            step_count += 1
        return (time.perf_counter() - started_at) / step_count

    def get_peak_bytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    handlers: dict[str, Callable[..., object]] = {
        "warm_up": warm_up,
        "measure_seconds": measure_seconds,
        "get_peak_bytes": get_peak_bytes,
    }
    for method, arguments in map(json.loads, sys.stdin):
        print(json.dumps(handlers[method](*arguments)), file=output, flush=True)


def main() -> None:
    module, workload_fields, options = json.loads(sys.argv[1])
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Redirects stdout to stderr, so that a peer's logging cannot corrupt the responses.
    serve = functools.partial(_serve_requests, output)
    importlib.import_module(f"experiments.speed.{module}").start_worker(
        Workload._make(workload_fields), serve, **options
    )


if __name__ == "__main__":
    main()
