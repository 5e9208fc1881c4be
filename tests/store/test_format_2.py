import dataclasses
import hashlib
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import frida_jax
from frida_jax.store import parts, tables
from frida_jax.store.history import RunHistory
from frida_jax.store.manifest import Manifest, PointRecord
from frida_jax.store.result_directory import ResultDirectory
from frida_jax.store.run_results import RunResults, Split
from frida_jax.store.tables import Tables
from frida_jax.sweep import execute
from tests.fixtures import assert_same_results

ROUND_COUNT = 6
POINT = PointRecord(
    swept={"x": 1},
    settings={"clients": 2},
    first_seed=0,
    seeds=3,
    rounds=ROUND_COUNT,
    detectors=["b", "a"],
    detector_versions={"b": 1, "a": 2},
)


def make_history(seed):
    random = np.random.default_rng(seed)
    decisions = [*random.random((2, ROUND_COUNT, 2, 2), "f"), *(random.random((5, ROUND_COUNT, 2, 2)) < 0.5)]
    return RunHistory(*decisions, *random.random((2, ROUND_COUNT), "f"), random.random(ROUND_COUNT) < 0.5)


def make_results(seed, first_round, last_round, point=POINT):
    history = make_history(seed).slice_rounds(first_round - 1, last_round)
    return RunResults(point, seed, Split(np.ones((2, 1), int), "cd", "e"), first_round, history)


def open_tables(directory):
    return Tables(ResultDirectory(directory), Manifest.from_points([POINT], {}))


intervals = st.lists(st.integers(1, ROUND_COUNT), min_size=2, max_size=2).map(sorted)


@given(saves=st.lists(st.dictionaries(st.integers(0, 2), intervals), max_size=5))
def test_overlapping_saves_store_each_row_once(saves, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    writers = open_tables(directory), open_tables(directory)
    writers[0].create()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "_ROW_GROUP_SIZE", 5)
        patch.setattr(tables, "_MAX_ROWS_PER_READ", 30)
        for index, save in enumerate([*saves, dict.fromkeys(range(3), (1, ROUND_COUNT))]):
            writers[index % 2].append([make_results(seed, *rounds) for seed, rounds in save.items()])
        stored = list(open_tables(directory).read_histories((POINT, seed) for seed in range(3)))
    assert [len(pd.read_parquet(directory / table)) for table in ("detections", "rounds", "splits")] == [72, 18, 6]
    np.testing.assert_equal(stored, [(POINT, seed, make_history(seed)) for seed in range(3)])


def test_adding_a_detector_leaves_other_rows_unchanged(tmp_path):
    old_point = dataclasses.replace(POINT, detectors=["b"], detector_versions={"b": 1})
    store = open_tables(tmp_path)
    store.append([make_results(0, 1, ROUND_COUNT, old_point)])
    assert (store.count_written_rounds(old_point, 0), store.count_written_rounds(POINT, 0)) == (ROUND_COUNT, 0)
    store.append([make_results(0, 1, ROUND_COUNT)])
    paths = sorted(tmp_path.glob("detections/*"))
    segments = [parts.read_segments(path.name, path.read_bytes(), store.get_schema("detections")) for path in paths]
    assert [segment.detectors for (segment,) in segments] == [{"b": 1}, {"a": 1}]
    np.testing.assert_equal(next(store.read_histories([(POINT, 0)]))[2], make_history(0))


def test_runs_share_one_part_and_keep_only_their_models(tiny, tmp_path):
    results = frida_jax.run(tiny, tmp_path, seeds=40)
    for table in ("detections", "rounds", "splits"):
        (path,) = tmp_path.glob(f"{table}/*-*.parquet")
        assert hashlib.sha256(path.read_bytes()).hexdigest().startswith(path.stem.partition("-")[2])
    assert len(list(tmp_path.glob("models/*"))) == 40 and not list(tmp_path.glob("checkpoints/*"))
    weights = safetensors.numpy.load_file(next(tmp_path.glob("models/*-s000007.safetensors")))
    with np.load(tiny["data"]["name"]) as data:
        hidden = np.maximum(data["x_test"] @ weights["params/Dense_0/kernel"] + weights["params/Dense_0/bias"], 0)
        logits = hidden @ weights["params/Dense_1/kernel"] + weights["params/Dense_1/bias"]
        assert np.mean(logits.argmax(1) == data["y_test"]) == pytest.approx(results.per_seed["accuracy"][7])
    assert_same_results(frida_jax.run(tiny, tmp_path, seeds=40, rounds=5), frida_jax.run(tiny, seeds=40, rounds=5))


def test_slow_run_keeps_its_state(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(execute, "_SLOW_RUN_SECONDS", 0)
    frida_jax.run(tiny, tmp_path)
    assert len(list(tmp_path.glob("checkpoints/*"))) == len(list(tmp_path.glob("models/*"))) == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path, _: path.write_bytes(path.read_bytes()[:-400] + bytes(400)), "checksum"),
        (lambda path, _: path.write_bytes(path.read_bytes()[:50]), "Cannot use"),
        (lambda path, other: shutil.copy(other, path), "belongs to the run"),
    ],
    ids=["zeroed", "truncated", "swapped"],
)
def test_damaged_checkpoint_is_logged_and_recomputed(tiny, tmp_path, caplog, damage, cause):
    config = tiny | {"seeds": 2, "execution": {"keep_checkpoints": True}}
    frida_jax.run(config, tmp_path)
    damage(*tmp_path.glob("checkpoints/*"))
    assert_same_results(frida_jax.run(config, tmp_path, rounds=5), frida_jax.run(config, rounds=5))
    assert cause in caplog.text


@pytest.mark.parametrize("table", ["detections", "rounds", "splits"])
def test_rows_of_a_deleted_part_are_recomputed(tiny, tmp_path, table, caplog):
    config = tiny | {"execution": {"checkpoint_seconds": 0, "keep_checkpoints": True}}
    frida_jax.run(config, tmp_path)
    next(tmp_path.glob(f"{table}/000001-*")).unlink()
    assert_same_results(frida_jax.run(config, tmp_path), frida_jax.run(config))
    assert "lack rows" in caplog.text
