"""Times whole sweeps, from process launch to exit. The compilation cache starts empty."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import frida_jax
from experiments.speed.comparison import print_comparison
from experiments.speed.implementation import ALLOCATOR_VARIABLES
from experiments.speed.workload import Workload, WorkloadSummary, make_config


def compare_sweeps(workload: Workload, arguments: argparse.Namespace) -> None:
    timings = []
    summaries: dict[str, WorkloadSummary | None] = {}
    for _ in range(arguments.repeats):
        seconds = {}
        for name, run_sweep in (("frida-jax", _run_frida_sweep), ("PyTorch", _run_torch_sweep)):
            with tempfile.TemporaryDirectory() as directory:
                seconds[name], accuracy = run_sweep(workload, arguments, Path(directory))
            summaries[name] = WorkloadSummary(parameter_count=None, trained_sample_count=None, accuracy=accuracy)
        timings.append(seconds)
    title = f"{workload}, {arguments.seeds} seeds of {arguments.rounds} rounds"
    print_comparison(title, timings, summaries, peak_bytes={})


def _run_frida_sweep(workload: Workload, arguments: argparse.Namespace, directory: Path) -> tuple[float, float]:
    """Return the seconds and the mean final accuracy."""
    config_path = directory / "sweep.json"
    output_directory = directory / "out"
    config_path.write_text(json.dumps(make_config(workload) | {"seeds": arguments.seeds, "rounds": arguments.rounds}))
    command = ["frida_jax", "run", f"--config={config_path}", f"--out={output_directory}"]
    seconds = _time_module(command, {"JAX_COMPILATION_CACHE_DIR": str(directory / "programs")})
    return seconds, frida_jax.load(output_directory).summary["accuracy"].mean()


def _run_torch_sweep(workload: Workload, arguments: argparse.Namespace, directory: Path) -> tuple[float, float]:
    """Return the seconds and the mean final accuracy."""
    output_path = directory / "out.json"
    options = {
        "seed_count": arguments.seeds,
        "round_count": arguments.rounds,
        "process_count": min(arguments.seeds, arguments.process_count),
        "output_path": str(output_path),
    }
    seconds = _time_module(["experiments.speed.torch_sweep", json.dumps([workload, options])], ALLOCATOR_VARIABLES)
    return seconds, np.mean([run[-1]["accuracy"] for run in json.loads(output_path.read_bytes())])


def _time_module(command: list[str], variables: dict[str, str]) -> float:
    started_at = time.perf_counter()
    subprocess.run([sys.executable, "-m", *command], env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started_at
