import errno
import itertools
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import frida_jax
from frida_jax import InputError
from frida_jax.sweep.progress import ProgressDisplay
from tests.fixtures import assert_same_results, make_blobs, read_files


@pytest.fixture
def stateful(tiny):
    """A config whose attack, detector and rule all carry state between rounds."""
    config = tiny | {"canary": {"size": 8}, "attack": "zhu", "detectors": [{"name": "cosine", "vote": 3}]}
    return config | {"execution": {"keep_checkpoints": True, "devices": 1}}


@pytest.fixture
def round_counts(monkeypatch):
    """The number of rounds in each dispatch, summed over its runs."""
    counts = []
    monkeypatch.setattr(ProgressDisplay, "advance", lambda self, count: counts.append(count))
    return counts


@pytest.mark.exhaustive
def test_added_rounds_seeds_and_points_compute_only_missing_rounds(stateful, tmp_path, round_counts):
    frida_jax.run(stateful, tmp_path, rounds=3, sweep={"data.alpha": [None]})
    before = {name: (tmp_path / name).stat() for name in read_files(tmp_path) if name.endswith(".parquet")}
    round_counts.clear()
    extended = stateful | {"rounds": 6, "seeds": 2, "sweep": {"data.alpha": [1, None]}}
    results = frida_jax.run(extended, tmp_path)
    assert sum(round_counts) == 4 * 6 - 3
    assert all(os.path.samestat(stat, (tmp_path / name).stat()) for name, stat in before.items())
    frida_jax.run(extended, tmp_path)
    assert sum(round_counts) == 4 * 6 - 3
    assert_same_results(results, frida_jax.run(extended))


def test_resume_without_checkpoints_adds_no_duplicate_rows(tiny, tmp_path):
    frida_jax.run(tiny, tmp_path, execution={"keep_checkpoints": False})
    assert not list(tmp_path.glob("*/*.safetensors"))
    assert_same_results(frida_jax.run(tiny, tmp_path, rounds=5), frida_jax.run(tiny, rounds=5))


def test_full_disk_at_any_write_loses_no_rows(tiny, tmp_path, monkeypatch):
    duckdb = pytest.importorskip("duckdb")
    config = tiny | {"rounds": 2, "execution": {"checkpoint_seconds": 0}}
    expected = frida_jax.run(config)
    for failing_index in itertools.count():
        write_indices = itertools.count()

        def fsync(descriptor, failing_index=failing_index, write_indices=write_indices):
            if next(write_indices) == failing_index:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                frida_jax.run(config, tmp_path / str(failing_index))
                break
            except OSError:
                pass
        for table in (tmp_path / str(failing_index)).glob("*/0.parquet"):
            assert len(pd.read_parquet(table.parent)) == duckdb.read_parquet(f"{table.parent}/*.parquet").shape[0]
        assert_same_results(frida_jax.run(config, tmp_path / str(failing_index)), expected)
    assert failing_index == 14


def test_different_experiment_is_rejected_without_writing(tiny, tmp_path):
    directory, config = tmp_path / "out", tiny | {"seeds": 2, "sweep": {"attack.count": [1, 2]}}
    frida_jax.run(config, directory)
    np.savez(tmp_path / "other.npz", **make_blobs(samples=1_204))
    before = read_files(directory)
    for overrides, message in [
        ({"train": {"learning_rate": 0.02}}, "train.learning_rate is 0.01 there and 0.02 here"),
        ({"data": {"name": tmp_path / "other.npz"}}, "data.fingerprint is"),
        ({"policy": {"name": "evict", "detector": "l2"}}, "policy.name is fedavg there and evict here"),
        ({"rounds": 2}, "rounds must be at least the stored 3, got 2"),
        ({"seeds": 1}, "the stored seeds 0 to 1, got 0 to 0"),
        ({"sweep": {"attack.count": [1, 3]}}, "the stored point attack.count=2"),
        ({"sweep": {"clients": [4]}}, "sweeps attack.count, not clients"),
    ]:
        with pytest.raises(InputError, match=message):
            frida_jax.run(config, directory, **overrides)
    moved = shutil.copy(tiny["data"]["name"], tmp_path / "moved.npz")
    assert read_files(directory) == before
    assert frida_jax.run(config, directory, data={"name": moved}).missing.empty


def test_unrelated_files_are_not_overwritten(tiny, tmp_path):
    (tmp_path / "summary.csv").write_text("unrelated")
    for directory in (tmp_path, tmp_path / "summary.csv"):
        with pytest.raises(InputError, match=r"summary\.csv"):
            frida_jax.run(tiny, directory)
    assert read_files(tmp_path) == {"summary.csv": b"unrelated"}
