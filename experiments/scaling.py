"""How time and peak memory grow with seeds, rounds, clients and decisions: `python -m experiments.scaling`.

Each measurement is one whole command. Its program is precompiled, so that compile time does not bias the ratio.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from frida_jax.config.build import build_experiment
from frida_jax.store.history import RunHistory
from frida_jax.store.result_directory import ResultDirectory
from frida_jax.store.run_results import RunResults, Split
from frida_jax.store.tables import Tables

_DATA_CONFIG = {"generated": 240_000, "samples_per_client": 100, "server_samples": 110_000}
# For each config key that grows: the other settings, and the key's values.
_SCALED_KEYS = {
    "seeds": ({"rounds": 20}, (8, 80)),
    "rounds": ({"data": _DATA_CONFIG}, (100, 1_000)),
    "clients": ({"data": _DATA_CONFIG, "rounds": 10}, (100, 1_000)),
}
_RUNS_PER_SAVE = 256
_REPORT_DECISION_COUNT = 10_000_000
_REPORT_ROUND_COUNT = 100
_REPORT_CLIENT_COUNT = 4


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "config.json")
        for key, (config, values) in _SCALED_KEYS.items():
            for value in values:
                config_path.write_text(json.dumps(config | {key: value}))
                output_directory = Path(directory, f"{key}-{value}")
                command = ["run", f"--config={config_path}", f"--out={output_directory}"]
                measure_command([*command, "--dry-run"])
                print(f"{value:,} {key}: {measure_command(command)}", flush=True)
        for point_count in (1, 50):
            output_directory = Path(directory, f"report-{point_count}")
            decision_count = write_random_results(ResultDirectory(output_directory), point_count)
            measurement = measure_command(["report", str(output_directory)])
            print(f"report on {decision_count:,} decisions, {point_count} points: {measurement}", flush=True)


def measure_command(arguments: list[str]) -> str:
    """Run `frida-jax` with `arguments`, and return its formatted wall time and peak memory."""
    started_at = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "frida_jax", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"frida-jax {' '.join(arguments)} exited with status {os.waitstatus_to_exitcode(status)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - started_at:.1f} s, {peak_bytes / 2**30:.2f} GiB"


def write_random_results(directory: ResultDirectory, point_count: int) -> int:
    """Write random scores in the demo's shape, for timing only, and return the number of decisions."""
    detector_count = len(build_experiment({}).points[0].record.detectors)
    shape = (_REPORT_ROUND_COUNT, detector_count, _REPORT_CLIENT_COUNT)
    seed_count = math.ceil(_REPORT_DECISION_COUNT / (point_count * math.prod(shape)))
    experiment = build_experiment(
        {"seeds": seed_count, "rounds": _REPORT_ROUND_COUNT, "sweep": {"data.alpha": range(1, point_count + 1)}}
    )
    tables = Tables(directory, directory.write_manifest(experiment.make_manifest(), experiment.config))
    tables.create()
    generator = np.random.default_rng(0)
    split = Split(np.ones((_REPORT_CLIENT_COUNT, 1), int), range(_REPORT_CLIENT_COUNT), range(1))
    results = [
        RunResults(run.point.record, run.seed, split, first_round=1, history=_make_random_history(generator, shape))
        for run in experiment.list_runs()
    ]
    for batch in itertools.batched(results, _RUNS_PER_SAVE, strict=False):
        tables.append(batch)
    return len(results) * math.prod(shape)


def _make_random_history(generator: np.random.Generator, shape: tuple[int, int, int]) -> RunHistory:
    round_count, _, client_count = shape
    is_free_rider = np.broadcast_to(np.arange(client_count) == client_count - 1, shape)
    scores = generator.standard_normal(shape, np.float32) + is_free_rider
    accuracy = generator.random(round_count, np.float32)
    return RunHistory(
        score=scores,
        suspicion=scores,
        flagged=scores > 1,
        free_rider=is_free_rider,
        valid=np.ones(shape, bool),
        present=np.ones(shape, bool),
        evicted=np.zeros(shape, bool),
        accuracy=accuracy,
        loss=accuracy,
        diverged=np.zeros(round_count, bool),
    )


if __name__ == "__main__":
    main()
