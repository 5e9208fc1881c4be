"""Checks the GPU backend on the default device against the CPU backend on a CPU.

Training amplifies rounding, so it compares two short rounds, with products at full precision.
"""

import sys
import tempfile
from pathlib import Path

import frida_jax
from experiments.gpu.commands import start_run, wait_for_success
from experiments.speed import data

_CONFIG = {
    "seeds": 2,
    "rounds": 2,
    "canary": {"size": 16, "epochs": 1},
    "detectors": ["combined", "loss", "cosine", "orthogonality", "consistency", "l2", "std"],
}
_CONVOLUTION_FORMS = ("cudnn", "matmul")
_FULL_PRECISION = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
_TOLERANCE = 1e-2


def main() -> int:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        data_path = data.save_dataset("patterns", directory / "images.npz")
        config = _CONFIG | {"data": {"name": data_path, "samples_per_client": 64, "test_samples": 64}}
        processes = [start_run(config, directory / "cpu", JAX_PLATFORMS="cpu", **_FULL_PRECISION)]
        for form in _CONVOLUTION_FORMS:
            execution = {"backend": "gpu", "convolution": form}
            processes.append(start_run(config | {"execution": execution}, directory / form, **_FULL_PRECISION))
        wait_for_success(processes)
        expected = frida_jax.load(directory / "cpu").detections
        scale = expected["score"].abs().groupby(expected["detector"]).transform("max")
        errors = []
        for form in _CONVOLUTION_FORMS:
            results = frida_jax.load(directory / form)
            errors.append(((results.detections["score"] - expected["score"]).abs() / scale).max(skipna=False))
            print(f"{results.manifest.environments[0]['device']}, {form}: scores differ by {errors[-1]:.0e}")
    return 0 if all(error <= _TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
