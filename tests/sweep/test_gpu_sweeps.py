"""Sweeps under the GPU backend, on the default device."""

import jax
import numpy as np
import pandas as pd
import pytest

import frida_jax
from frida_jax import InputError
from frida_jax.config.build import build_experiment
from frida_jax.sweep import autotune, plan
from frida_jax.sweep.progress import ProgressDisplay
from tests.fixtures import assert_same_results


@pytest.fixture
def signals():
    """A config with convolutions and max pooling."""
    data = {"samples_per_client": 24, "generated": 400, "test_samples": 16}
    return {
        "seeds": 2,
        "rounds": 2,
        "data": data,
        "train": {"batch_size": 16},
        "canary": {"size": 0},
        "detectors": ["l2"],
    }


@pytest.fixture
def gpu_sweep(tiny):
    return tiny | {"seeds": 7, "execution": {"backend": "gpu", "devices": 1, "checkpoint_seconds": 0}}


def get_execution_values(results, key):
    return [record[key] for record in results.manifest.executions.values()]


def interrupt_run(config, directory, monkeypatch, dispatch_count):
    dispatches = iter(range(dispatch_count, -1, -1))

    def advance(*_):
        if not next(dispatches):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressDisplay, "advance", advance)
        frida_jax.run(config, directory)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"canary": {"size": 8, "epochs": 1}, "detectors": ["combined", "loss", "cosine", "diversity"]},
    ],
)
def test_backends_agree_on_scores(signals, overrides):
    config = signals | overrides
    actual = frida_jax.run(config, execution={"backend": "gpu", "convolution": "cudnn", "devices": 1})
    expected = frida_jax.run(config, execution={"backend": "cpu", "devices": 1})
    assert get_execution_values(actual, "blocks")[0]["equal_sizes"] and get_execution_values(actual, "vmapped") == [
        True
    ]
    pd.testing.assert_frame_equal(actual.detections, expected.detections, rtol=1e-2, atol=1e-3)
    pd.testing.assert_frame_equal(actual.rounds, expected.rounds, rtol=1e-4)


def test_equal_and_unequal_sizes_share_a_masked_program(tiny):
    config = tiny | {"sweep": {"data.samples_per_client": [40, [40, 9, 17, 40]]}}
    results = frida_jax.run(config, execution={"backend": "gpu"})
    assert [blocks["equal_sizes"] for blocks in get_execution_values(results, "blocks")] == [False]
    assert_same_results(results, frida_jax.run(config, execution={"backend": "cpu"}), exact=False)


def test_fastest_convolution_is_chosen_and_timed_once(signals, monkeypatch, tmp_path):
    time_training, seconds_by_form = autotune._time_training, []

    def favor_cudnn(learner, *arguments):
        form, seconds = learner.network.plan.convolution, time_training(learner, *arguments)
        seconds_by_form.append((form, seconds))
        return seconds + 1e3 * (form != "cudnn")

    monkeypatch.setattr(autotune, "_time_training", favor_cudnn)
    monkeypatch.setattr(autotune, "get_compilation_cache_directory", lambda: tmp_path)
    (point,) = build_experiment(signals, {"execution": {"backend": "gpu"}}).points
    assert [autotune.choose_convolution(point, 2).plan.convolution for _ in range(2)] == ["cudnn", "cudnn"]
    assert [form for form, _ in seconds_by_form] == ["cudnn", "matmul"]
    assert all(0 < seconds < 1e3 for _, seconds in seconds_by_form)


@pytest.mark.exhaustive
def test_run_records_the_chosen_convolution(signals, monkeypatch, tmp_path):
    seconds = {"cudnn": 1, "matmul": 2}
    monkeypatch.setattr(autotune, "_time_training", lambda learner, *_: seconds[learner.network.plan.convolution])
    monkeypatch.setattr(autotune, "get_compilation_cache_directory", lambda: tmp_path)
    results = frida_jax.run(signals, execution={"backend": "gpu", "devices": 1})
    assert get_execution_values(results, "convolution") == ["cudnn"]


def test_resumed_sweep_keeps_its_batch_width_and_rows(gpu_sweep, tmp_path, monkeypatch):
    gpu_sweep["execution"]["chunk_size"] = 4
    interrupt_run(gpu_sweep, tmp_path, monkeypatch, dispatch_count=4)
    assert frida_jax.load(tmp_path).missing["rounds_done"].tolist() == [1, 1, 1]
    resumed = frida_jax.run(gpu_sweep, tmp_path)
    assert get_execution_values(resumed, "runs_per_device") == [4]
    assert_same_results(resumed, frida_jax.run(gpu_sweep))


@pytest.mark.exhaustive
def test_new_seeds_get_a_new_width_and_stored_runs_keep_theirs(gpu_sweep, tmp_path):
    frida_jax.run(gpu_sweep, tmp_path, seeds=1)
    results = frida_jax.run(gpu_sweep, tmp_path, seeds=5, rounds=4)
    (point,), records = results.manifest.points, results.manifest.executions
    widths = [records[results.tables.get_execution_id(point, seed)]["runs_per_device"] for seed in range(5)]
    assert widths == [1, 4, 4, 4, 4]


@pytest.mark.exhaustive
def test_recorded_width_that_exceeds_the_budget_is_rejected(gpu_sweep, tmp_path, monkeypatch):
    gpu_sweep["seeds"] = 4
    interrupt_run(gpu_sweep, tmp_path, monkeypatch, dispatch_count=1)
    message = r"started with 4 runs per device.*execution\.chunk_size"
    with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
        patch.setattr(plan, "get_memory_budget", lambda _: 1_000)
        frida_jax.run(gpu_sweep, tmp_path)
    assert frida_jax.run(gpu_sweep, tmp_path, execution={"chunk_size": 1}).missing.empty


@pytest.mark.exhaustive
def test_plan_shrinks_if_memory_reservation_fails(gpu_sweep, monkeypatch):
    reserved_bytes = []

    def reserve_memory(byte_count, devices):
        reserved_bytes.append(byte_count)
        return len(reserved_bytes) > 1

    monkeypatch.setattr(plan, "reserve_memory", reserve_memory)
    results = frida_jax.run(gpu_sweep, seeds=64, rounds=1)
    assert get_execution_values(results, "runs_per_device")[0] < 32 and reserved_bytes[1] <= reserved_bytes[0] // 2


@pytest.mark.exhaustive
def test_execution_record_of_other_points_skips_no_client(tiny, tmp_path):
    frida_jax.run(tiny, tmp_path, sweep={"attack.count": [1]}, execution={"backend": "cpu"})
    config = tiny | {"sweep": {"attack.count": [1, 3]}, "execution": {"backend": "gpu"}}
    frida_jax.run(config, tmp_path)
    assert_same_results(frida_jax.run(config, tmp_path, rounds=4), frida_jax.run(config, rounds=4), exact=False)


@pytest.mark.exhaustive
def test_lower_returns_one_round_of_all_seeds(tiny):
    lowered = frida_jax.lower(tiny, jax.local_devices()[0], seeds=5, execution={"backend": "gpu"})
    states, metrics = lowered.compile().out_info
    assert states.round.shape == (5,) and metrics.score.shape == (5, 1, 4) and metrics.score.dtype == np.float32
    with pytest.raises(InputError, match="share one program, got 2"):
        frida_jax.lower(tiny, sweep={"clients": [3, 4]})
