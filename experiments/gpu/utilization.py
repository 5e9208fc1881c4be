"""Measures how much of a sweep's time, once compiled, the device spends in dispatches and in kernels."""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import frida_jax
from experiments.speed import data
from experiments.speed.workload import Workload, make_config
from frida_jax.config.build import build_experiment
from frida_jax.store.result_directory import ResultDirectory
from frida_jax.store.tables import Tables
from frida_jax.sweep.execute import execute_groups
from frida_jax.sweep.plan import plan_groups
from frida_jax.sweep.program import Program

_UTILIZATION_COMMAND = [
    "nvidia-smi",
    "--id=0",
    "--query-gpu=utilization.gpu",
    "--format=csv,noheader,nounits",
    "-lms",
    "100",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    frida_jax.configure()
    with tempfile.TemporaryDirectory() as directory:
        data_path = data.save_dataset("patterns", Path(directory, "images.npz"))
        config = make_config(Workload("sweep", "lenet", data_path))
        experiment = build_experiment(
            config, {"seeds": arguments.seeds, "rounds": arguments.rounds, "execution.backend": "gpu"}
        )
        result_directory = ResultDirectory(Path(directory, "results"))
        manifest = result_directory.write_manifest(experiment.make_manifest(), experiment.config)
        tables = Tables(result_directory, manifest)
        (group,) = plan_groups(experiment.list_runs(), tables, lambda *_: None)
        durations = _record_dispatch_durations(group.program)
        sampler = subprocess.Popen(_UTILIZATION_COMMAND, stdout=subprocess.PIPE) if shutil.which("nvidia-smi") else None
        started_at = time.perf_counter()
        try:
            execute_groups([group], tables, lambda _: None)
        finally:
            seconds = time.perf_counter() - started_at
            if sampler:
                sampler.terminate()
    print(f"{arguments.seeds} seeds of {arguments.rounds} rounds, {group.execution['convolution']}: {seconds:.1f} s")
    print(f"in dispatches: {sum(durations) / seconds:.0%}")
    if sampler:
        print(f"in kernels, by nvidia-smi: {statistics.mean(map(int, sampler.communicate()[0].split())):.0f}%")


def _record_dispatch_durations(program: Program) -> list[float]:
    """Return a list to which each later call of `program.advance` appends its seconds."""
    advance = program.advance
    durations = []

    def advance_and_record(*args: Any) -> Any:
        started_at = time.perf_counter()
        result = advance(*args)
        durations.append(time.perf_counter() - started_at)
        return result

    program.advance = advance_and_record
    return durations


if __name__ == "__main__":
    main()
