"""Runs the GPU kit's stages, the most valuable first: `python -m experiments.gpu [STAGE ...]`.

Each stage is stopped before 9 minutes, so that the others still run. Without a GPU, they run on small sizes.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from typing import NamedTuple

_TIMEOUT_SECONDS = 520
_GRACE_SECONDS = 10
_PAPER_COMMAND = "frida_jax run --config=configs/paper.py --config.data.name={data} --out={out}"


class _Stage(NamedTuple):
    """The arguments of `python -m`."""

    on_gpu: str
    on_cpu: str


_STAGES = {
    "agreement": _Stage("experiments.gpu.agreement", "experiments.gpu.agreement"),
    "repeatability": _Stage("experiments.gpu.repeatability", "experiments.gpu.repeatability"),
    "tests": _Stage(
        "pytest -q -n8 --dist=load tests/backends "
        "tests/client tests/detection tests/server tests/simulation tests/sweep",
        "pytest -q tests/backends/test_layer_forms.py -k lenet",
    ),
    "lenet": _Stage(
        "experiments.benchmark round:lenet --runs 1 64 --forms",
        "experiments.benchmark round:lenet:4:64 --runs 2 --repeats 1 --batched",
    ),
    "alexnet": _Stage(
        "experiments.benchmark round:alexnet:4:4000 --runs 1 5 --forms",
        "experiments.benchmark round:mlp:4:64 --runs 1 --repeats 1",
    ),
    "utilization": _Stage("experiments.gpu.utilization", "experiments.gpu.utilization --seeds 2 --rounds 2"),
    # It resumes: repeat this stage until it finishes.
    "paper": _Stage(_PAPER_COMMAND, f"{_PAPER_COMMAND} --config.seeds=1 --config.rounds=1 --config.model.name=lenet"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(_STAGES)}; by default all")
    parser.add_argument("--data", default="cifar10", help="the paper stage's data.name, such as an .npz of CIFAR-10")
    parser.add_argument("--out", default="results/gpu-paper", help="the paper stage's result directory")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(_STAGES):
        parser.error(f"unknown stages {sorted(unknown)}, expected any of {list(_STAGES)}")
    has_gpu = bool(shutil.which("nvidia-smi"))
    print(subprocess.getoutput("nvidia-smi -L") if has_gpu else "No GPU: the stages run on small sizes.")
    failure_count = 0
    for name in arguments.stages or _STAGES:
        template = _STAGES[name].on_gpu if has_gpu else _STAGES[name].on_cpu
        if not _run_stage([token.format(data=arguments.data, out=arguments.out) for token in template.split()]):
            failure_count += 1
    return failure_count


def _run_stage(command: list[str]) -> bool:
    """Run `python -m` with `command`, and return whether it succeeded in time."""
    print(f"\n== python -m {shlex.join(command)}", flush=True)
    started_at = time.monotonic()
    with subprocess.Popen([sys.executable, "-m", *command], start_new_session=True) as process:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TIMEOUT_SECONDS)
        finally:  # An interrupt lets a sweep save, and the benchmark stop its workers.
            for stop_signal in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, stop_signal)
                    process.wait(_GRACE_SECONDS)
    print(f"== {'FAILED' if process.returncode else 'done'} after {time.monotonic() - started_at:.0f} s", flush=True)
    return not process.returncode


if __name__ == "__main__":
    sys.exit(main())
