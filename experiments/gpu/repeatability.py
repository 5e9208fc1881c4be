"""Checks that one command gives the same rows twice and after a kill, and that two shards can share the device."""

import sys
import tempfile
import time
from pathlib import Path

import frida_jax
from experiments.gpu.commands import load_rows, start_run, wait_for_success
from experiments.speed import data

_CONFIG = {
    "seeds": 6,
    "rounds": 12,
    "canary": {"size": 16, "epochs": 1},
    "detectors": ["combined", "loss", "cosine", "l2"],
    "execution": {"backend": "gpu", "chunk_size": 4, "checkpoint_seconds": 0},
}
_PARTS_BEFORE_KILL = 4


def main() -> int:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        data_path = data.save_dataset("patterns", directory / "images.npz")
        config = _CONFIG | {"data": {"name": data_path, "samples_per_client": 64, "test_samples": 64}}
        wait_for_success([start_run(config, directory / "first", JAX_COMPILATION_CACHE_DIR=str(directory / "cache"))])
        # The others reuse the cached choice of convolution, but compile their programs again.
        variables = {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache"), "JAX_ENABLE_COMPILATION_CACHE": "false"}
        processes = [start_run(config, directory / "repeated", **variables)]
        processes += [start_run(config, directory / "sharded", f"--shard={index}/2", **variables) for index in (0, 1)]
        killed_process = start_run(config, directory / "killed", **variables)
        while killed_process.poll() is None and len(list(directory.glob("killed/rounds/*"))) < _PARTS_BEFORE_KILL:
            time.sleep(0.002)
        killed_process.kill()
        killed_process.wait()
        checks = {"the kill left runs unfinished": not frida_jax.load(directory / "killed").missing.empty}
        wait_for_success([*processes, start_run(config, directory / "killed", **variables)])
        expected = load_rows(directory / "first")
        for case in ("repeated", "killed"):
            pairs = zip(load_rows(directory / case), expected, strict=True)
            checks[f"{case}: the same rows"] = all(actual.equals(table) for actual, table in pairs)
        checks["two shards at once finished every run"] = frida_jax.load(directory / "sharded").missing.empty
    for description, passed in checks.items():
        print(f"{description}: {'yes' if passed else 'NO'}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
