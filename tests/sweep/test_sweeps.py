import jax
import numpy as np
import pandas as pd
import pytest

import frida_jax
from frida_jax.config.build import build_experiment
from frida_jax.sweep import execute, program
from frida_jax.sweep.layout import compile_within_budget
from frida_jax.sweep.program_cache import get_retained_executables
from frida_jax.sweep.progress import ProgressDisplay
from tests.fixtures import assert_same_results, make_blobs

PROGRAMS_PER_GROUP = 2  # One initializes a chunk, and one advances it.
UNEVEN_STATEFUL_CLIENTS = {"clients": 5, "attack": {"name": "zhu", "count": 2}}
CANARY_DETECTORS = {"canary": {"size": 8}, "detectors": ["loss", "orthogonality", "l2"]}


@pytest.fixture
def tiny(tiny):
    """These tests use all devices."""
    return tiny | {"execution": {}}


@pytest.fixture
def compiled_names(tiny):
    """The names of the programs that are compiled, or loaded from the compilation cache."""
    # Single operations, such as a slice, are compiled once in a process.
    frida_jax.run(tiny, rounds=1, execution={"devices": 1})
    get_retained_executables.cache_clear()
    names = []

    def record_event(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


def test_each_group_compiles_once_for_all_seeds_and_traced_values(tiny, compiled_names):
    traced_values = {
        "data.alpha": [None, 0.1],
        "train.learning_rate": [0.01, 0.1],
        "attack.count": [0, 2],
        "detectors.l2.threshold": [1, 1.5],
    }
    results = frida_jax.run(tiny, seeds=2, rounds=2, sweep=traced_values | {"attack.name": ["lin", "zero"]})
    assert len(compiled_names) == 2 * PROGRAMS_PER_GROUP
    assert len(results.per_seed) == 64
    detections = results.detections
    assert (detections["flagged"] == (detections["suspicion"] > detections["detectors.l2.threshold"])).all()
    assert (detections["free_rider"] == (detections["client"] >= 4 - detections["attack.count"])).all()


def test_data_sets_of_one_shape_share_one_compilation(tiny, compiled_names, tmp_path):
    arrays = make_blobs()
    np.savez(other_file := tmp_path / "other.npz", **arrays | {"x_train": -arrays["x_train"]})
    paths = [tiny["data"]["name"], str(other_file)]
    swept = frida_jax.run(tiny, sweep={"data.name": paths}, execution={"devices": 1}).rounds
    assert len(compiled_names) == PROGRAMS_PER_GROUP
    assert swept["loss"].is_unique
    for path in paths:
        expected = frida_jax.run(tiny, data={"name": path}, execution={"devices": 1}).rounds
        assert swept["loss"][swept["data.name"] == path].tolist() == expected["loss"].tolist()


def test_padded_last_chunk_reuses_the_program(tiny, compiled_names):
    results = frida_jax.run(tiny, seeds=10, execution={"chunk_size": 4, "devices": 1, "run_mapping": "vmap"})
    assert len(compiled_names) == PROGRAMS_PER_GROUP
    assert results.per_seed["seed"].tolist() == list(range(10))
    assert results.rounds["loss"].nunique() == 30


@pytest.mark.parametrize(
    ("overrides", "execution", "shard"),
    [
        ({}, {"devices": 3}, (0, 2)),
        ({}, {"devices": 1, "chunk_size": 4, "run_mapping": "vmap"}, (0, 1)),
        pytest.param(CANARY_DETECTORS, {"devices": 3}, (0, 1), marks=pytest.mark.exhaustive),
        pytest.param(
            CANARY_DETECTORS,
            {"devices": 2, "chunk_size": 4, "run_mapping": "vmap", "clients_at_once": 4},
            (0, 1),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            CANARY_DETECTORS,
            {"devices": 1, "chunk_size": 3, "run_mapping": "map"},
            (0, 2),
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_run_is_independent_of_its_sweep_and_layout(tiny, overrides, execution, shard):
    config = tiny | overrides
    expected = frida_jax.run(config, first_seed=3, data={"alpha": 0.5}, train={"learning_rate": 0.02})
    sweep = {"data.alpha": [0.5], "train.learning_rate": [0.1, 0.02]}
    swept = frida_jax.run(config, seeds=5, sweep=sweep, execution=execution, shard=shard)
    for name in ("splits", "detections", "rounds"):
        rows = getattr(swept, name).query("seed == 3 and `train.learning_rate` == 0.02").drop(columns=list(sweep))
        pd.testing.assert_frame_equal(rows.reset_index(drop=True), getattr(expected, name), rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
def test_training_client_count_covers_every_point_of_a_group(tiny):
    def count_training_clients(**attack):
        return build_experiment(tiny, {"attack": attack}).points[0].federation.training_client_count

    assert count_training_clients(count=3) == 1
    assert count_training_clients(count=3, start=2) == 4
    assert count_training_clients(count=3, probability=[1, 0.9, 1]) == 3
    config = tiny | {"sweep": {"attack.count": [3, 1, 4]}}
    vmapped = frida_jax.run(config, execution={"clients_at_once": 4})
    assert_same_results(vmapped, frida_jax.run(config, execution={"clients_at_once": 1}), exact=False)


def test_diverged_run_is_marked_and_does_not_affect_other_runs(tiny):
    execution = {"devices": 1, "run_mapping": "vmap"}
    results = frida_jax.run(tiny, seeds=2, sweep={"train.learning_rate": [0.01, 1e30]}, execution=execution)
    assert results.summary[["seeds", "diverged"]].to_numpy().tolist() == [[2, 0], [0, 2]]
    assert results.summary["f1"].isna().tolist() == [False, True]
    assert "2 of 4 runs diverged" in results.caveats[0]
    expected = frida_jax.run(tiny, seeds=2, execution={"devices": 1})
    np.testing.assert_allclose(
        results.rounds.query("not diverged and `train.learning_rate` < 1")["loss"], expected.rounds["loss"], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("client_count", "free_rider_count"),
    [
        (4, 0),
        (4, 4),
        pytest.param(2, 1, marks=pytest.mark.exhaustive),
        pytest.param(1, 0, marks=pytest.mark.exhaustive),
    ],
)
def test_extreme_client_and_free_rider_counts(tiny, client_count, free_rider_count):
    results = frida_jax.run(tiny, clients=client_count, attack={"count": free_rider_count})
    row = results.summary.iloc[0]
    assert np.isfinite(results.detections["suspicion"]).all() and not results.rounds["diverged"].any()
    assert np.isnan(row["f1"]) == np.isnan(row["recall"]) == (free_rider_count == 0)
    assert np.isnan(row["fpr"]) == (free_rider_count == client_count)
    assert client_count > 2 or not results.detections["flagged"].any()


@pytest.mark.exhaustive
def test_named_points_have_independent_shapes_and_detectors(tiny):
    sweep = [
        {"name": "none", "detectors": [], "rounds": 2},
        {"name": "unequal", "data.samples_per_client": [3, 9, 40, 17]},
    ]
    results = frida_jax.run(tiny, sweep=sweep)
    assert results.summary[["point", "detector", "rounds_done"]].to_numpy().tolist() == [
        ["none", "", 2],
        ["unequal", "l2", 3],
    ]
    assert results.splits.query("point == 'unequal'").groupby("client")["samples"].sum().tolist() == [3, 9, 40, 17]


def test_evaluation_interval_only_skips_tests(tiny, tmp_path):
    expected, results = frida_jax.run(tiny, rounds=7), frida_jax.run(tiny, tmp_path, rounds=7, evaluation_interval=3)
    is_tested = results.rounds["round"].isin([3, 6, 7])
    pd.testing.assert_frame_equal(results.rounds[is_tested], expected.rounds[is_tested])
    assert results.rounds.loc[~is_tested, ["accuracy", "loss"]].isna().all(axis=None)
    assert not results.rounds["diverged"].any()
    pd.testing.assert_frame_equal(results.detections, expected.detections)
    pd.testing.assert_frame_equal(results.summary, expected.summary)


def test_multi_round_dispatch_is_bitwise_identical(tiny, monkeypatch):
    round_counts = []
    monkeypatch.setattr(ProgressDisplay, "advance", lambda self, count: round_counts.append(count))
    monkeypatch.setattr(execute, "_SECONDS_PER_DISPATCH", 1e6)
    results = frida_jax.run(tiny, rounds=70, execution={"checkpoint_seconds": 1e6})
    assert round_counts == [1, 64, 5]
    assert_same_results(results, frida_jax.run(tiny, rounds=70, execution={"checkpoint_seconds": 0}))


def test_union_of_shards_equals_the_unsharded_sweep(tiny, tmp_path):
    for index in (2, 0, 1):
        results = frida_jax.run(tiny, tmp_path, seeds=10, shard=(index, 3))
    assert_same_results(results, frida_jax.run(tiny, seeds=10))


@pytest.mark.parametrize(
    ("overrides", "block_size", "device_count"),
    [
        ({}, 1, 2),
        pytest.param(UNEVEN_STATEFUL_CLIENTS, 1, 3, marks=pytest.mark.exhaustive),
        pytest.param(UNEVEN_STATEFUL_CLIENTS, 2, 3, marks=pytest.mark.exhaustive),
    ],
)
def test_client_sharding_is_bitwise_identical(tiny, overrides, block_size, device_count):
    config = tiny | overrides | {"execution": {"clients_at_once": block_size}}
    (point,) = build_experiment(config).points
    blocks = compile_within_budget(point, 1, 2**30).layout.blocks
    assert blocks.client_device_count == (device_count if point.plan.platform == "cpu" else 1)
    assert_same_results(frida_jax.run(config), frida_jax.run(config, execution={"devices": 1}))


def test_process_retains_executables_until_arguments_jax_config_or_source_change(tiny, compiled_names, monkeypatch):
    def run_and_count_programs(**overrides):
        compiled_names.clear()
        results = frida_jax.run(tiny, execution={"devices": 1}, **overrides)
        return results.rounds["loss"].tolist(), len(compiled_names)

    losses, program_count = run_and_count_programs()
    assert program_count == PROGRAMS_PER_GROUP
    faster_losses, program_count = run_and_count_programs(train={"learning_rate": 0.1})
    assert program_count == 0 and faster_losses[0] < losses[0]
    assert run_and_count_programs() == (losses, 0)
    monkeypatch.setattr(program, "run_and_evaluate_round", None)
    with pytest.raises(TypeError, match="not callable"):
        run_and_count_programs(clients=7)
    with jax.default_matmul_precision("bfloat16"), pytest.raises(TypeError, match="not callable"):
        run_and_count_programs()
    monkeypatch.setattr("frida_jax.core.cache._TIMESTAMPS_AT_IMPORT", [])
    with pytest.raises(TypeError, match="not callable"):
        run_and_count_programs()


def test_export_cache_hits_for_traced_values_and_misses_for_other_components(tiny, monkeypatch):
    first = frida_jax.run(tiny)
    get_retained_executables.cache_clear()
    monkeypatch.setattr(program, "run_and_evaluate_round", None)
    assert_same_results(frida_jax.run(tiny), first)
    assert frida_jax.run(tiny, train={"learning_rate": 0.1}).rounds["loss"][0] < first.rounds["loss"][0]
    with pytest.raises(TypeError, match="not callable"):
        frida_jax.run(tiny, attack="fraboni")
