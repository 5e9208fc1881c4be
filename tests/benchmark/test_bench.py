import json

import jax.numpy as jnp
import numpy as np
import pytest

import frida_jax
from experiments.speed.comparison import list_mismatches
from experiments.speed.workload import WorkloadSummary
from frida_jax import runner
from frida_jax.benchmark import measure
from frida_jax.cli.main import main
from frida_jax.config.build import build_experiment
from frida_jax.detectors import CalibratedDetector
from frida_jax.models import LeNet
from frida_jax.simulation.calibration import calibrate_detector
from tests.fixtures import Recurrent, write_config_file


@pytest.fixture(autouse=True)
def fix_seconds_per_call(monkeypatch):
    monkeypatch.setattr(measure, "measure_seconds_per_call", lambda call, _: 0.5)


def sum_first_bias(update):
    return jnp.sum(update["Dense_0"]["bias"])


def test_command_prints_rates_of_every_run_client_and_epoch_and_writes_traces(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("frida_jax.cli.bench.configure", lambda cache: None)
    config = tiny | {"seeds": 2, "clients": 10, "execution": {"devices": 2}}
    command = ["bench", write_config_file(tmp_path, config), "--config.train.epochs=3"]
    assert main([*command, "--json", f"--profile={tmp_path / 'traces'}"]) == 0
    throughput = json.loads(capsys.readouterr().out)
    (point,) = throughput["points"]
    assert point["rounds"]["per_second"] == 2 / 0.5
    assert point["training"]["per_second"] == 2 * 10 * 40 * 3 / 0.5
    assert point["detectors"]["l2"]["per_second"] == 2 * 10 / 0.5
    flop_count = 2 * (2 * 6 * 8) + 3 * (2 * 8 * 4)
    assert point["training"]["share_of_peak"] == pytest.approx(4_800 * flop_count / throughput["peak_flops"])
    assert {"jax", "device", "processor", "cores"} <= throughput["environment"].keys()
    assert len(list(tmp_path.glob("traces/**/*.xplane.pb"))) == 3

    monkeypatch.setattr(runner, "bench_experiment", lambda *_: throughput)
    assert main(command) == 0
    assert ["training", "samples", "4,800"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]


def test_detectors_alone_are_ranked_from_the_fastest(tiny, monkeypatch):
    seconds = iter([1.0] * 5 + [2.0, 0.5])  # The matrix products are timed first.
    monkeypatch.setattr(measure, "measure_seconds_per_call", lambda call, _: next(seconds))
    detectors = ["l2", sum_first_bias]
    (point,) = frida_jax.bench(tiny, detectors=detectors, repeats=1, detectors_only=True, progress=False)["points"]
    assert "rounds" not in point
    rates = [(label, timing["per_second"]) for label, timing in point["detectors"].items()]
    assert rates == [("sum_first_bias", 8), ("l2", 2)]


def test_zero_repeats_is_refused(tiny):
    with pytest.raises(frida_jax.InputError, match="repeats must be from 1 to 10,000, got 0"):
        frida_jax.bench(tiny, repeats=0)


def test_training_flop_count():
    first_layer = 28 * 28 * 75 * 6
    other_layers = 10 * 10 * 150 * 16 + 400 * 120 + 120 * 84 + 84 * 10
    assert frida_jax.Network(LeNet(10), (32, 32, 3)).training_flop_count == 2 * (2 * first_layer + 3 * other_layers)
    recurrent = frida_jax.Network(Recurrent(), (7,), jnp.int32).training_flop_count
    assert recurrent == 2 * 3 * (7 * 3 * (3 * 5 + 5 * 5) + 5 * 4)  # The embedding needs every input's gradient.


def test_speed_comparison_reports_different_workloads():
    reference = WorkloadSummary(100, 4_000, 0.8)
    assert list_mismatches(WorkloadSummary(100, 4_096, 0.78), reference) == []
    assert len(list_mismatches(WorkloadSummary(101, 3_000, 0.5), reference)) == 3


@pytest.mark.exhaustive
def test_calibration_for_timing_trains_one_round_and_has_the_usual_shapes(tiny):
    class StoredFeatures(CalibratedDetector):
        def measure(self, view, update, size):
            return sum_first_bias(update)

        def calibrate(self, features, present, key):
            return self.replace(calibration=features)

    (point,) = build_experiment(tiny).points
    arguments = StoredFeatures(runs=2, rounds=3), point.federation, point.dataset.train, point.make_partition
    expected = calibrate_detector(*arguments).calibration
    repeated = calibrate_detector(*arguments, max_round_count=1).calibration
    assert np.unique(expected).size == 2 * 3 * 4
    np.testing.assert_array_equal(repeated, np.broadcast_to(expected[0, 0], (2, 3, 4)), strict=True)
