import gc
import os

# The programs here are tiny, so compiling them is what takes the time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_ACCURATE_ERF_INV", "0")  # It changes normal draws by up to 2e-5. test-extended sets 1.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
import pytest
from hypothesis import settings

from frida_jax.core.cache import delete_truncated_programs, evict_old_entries
from frida_jax.core.runtime import COLLECTIVE_TIMEOUT_FLAGS
from frida_jax.data import Dataset, Samples, load_dataset
from tests.fixtures import make_blobs
from tests.shape_checks import enable_shape_checks

gc.set_threshold(50_000)  # As the command does.
jax.config.update("jax_num_cpu_devices", 3)
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {COLLECTIVE_TIMEOUT_FLAGS}".strip()
jax.config.update("jax_default_matmul_precision", "highest")  # So that the tolerances hold on a GPU too.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    enable_shape_checks()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def shared_cache(pytestconfig):
    """Tests, their subprocesses and later test runs share compiled programs, and leave the user's cache alone."""
    directory = pytestconfig.cache.mkdir("programs")
    evict_old_entries(directory)
    delete_truncated_programs(directory)
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": str(directory), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def blobs_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, **make_blobs())
    return str(path)


@pytest.fixture
def no_downloads(monkeypatch):
    """Blank images replace the public data sets."""

    def load_blank_dataset(name, *options):
        if name not in ("cifar10", "cifar100", "fashion_mnist"):
            return load_dataset(name, *options)
        samples = Samples(np.zeros((50_000, 21, 21, 1), np.uint8), np.arange(50_000) % 10)
        return Dataset(samples, samples.take(slice(10_000)), tuple(range(10)))

    monkeypatch.setattr("frida_jax.config.partitioning.load_dataset", load_blank_dataset)


@pytest.fixture
def tiny(blobs_file):
    """A config that compiles in a second or two."""
    return {
        "rounds": 3,
        "data": {"name": blobs_file, "samples_per_client": 40},
        "model": {"name": "mlp", "hidden": [8]},
        "train": {"batch_size": 16},
        "canary": {"size": 0},
        "detectors": ["l2"],
        "execution": {"devices": 1},  # So that any number of seeds uses the same program.
    }
