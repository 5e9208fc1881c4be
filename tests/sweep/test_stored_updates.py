import shutil

import numpy as np
import pytest
import safetensors.numpy

import frida_jax
from frida_jax import InputError
from frida_jax.sweep import program
from tests.fixtures import assert_same_results

DETECTORS = [{"name": "std", "vote": 3}, "l2"]


@pytest.fixture
def keep_updates_config(tiny):
    return tiny | {"execution": {"keep_updates": True, "devices": 1}}


def run_without_training(*arguments, **overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(program.Program, "advance")
        return frida_jax.run(*arguments, **overrides)


def test_stored_updates_are_those_that_the_server_averaged(keep_updates_config, tmp_path):
    results = frida_jax.run(keep_updates_config, tmp_path)
    first, second, _ = map(safetensors.numpy.load_file, sorted(tmp_path.glob("updates/*/*")))
    names = [name.removeprefix("updates/") for name in first if name.startswith("updates/")]
    for name in names:
        step = second[f"model/params/{name}"] - first[f"model/params/{name}"]
        np.testing.assert_allclose(step, first[f"updates/{name}"].mean(axis=0), atol=1e-6)
    norms = np.linalg.norm(np.hstack([second[f"updates/{name}"].reshape(4, -1) for name in names]), axis=1)
    np.testing.assert_allclose(results.detections.query("round == 2")["score"], norms, rtol=1e-5)


def test_added_detector_needs_no_training_and_the_run_continues(keep_updates_config, tiny, tmp_path):
    keep_updates_config["execution"]["keep_checkpoints"] = True
    frida_jax.run(keep_updates_config, tmp_path)
    calls = []
    results = run_without_training(tiny, tmp_path, detectors=DETECTORS, callback=calls.append)
    assert_same_results(results, frida_jax.run(tiny, detectors=DETECTORS), exact=False)
    assert [metrics["loss"] for metrics in calls] == results.rounds["loss"].tolist() and "l2/f1" not in calls[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(program.Program, "initialize")
        results = frida_jax.run(tiny, tmp_path, detectors=DETECTORS, rounds=5)
    assert_same_results(results, frida_jax.run(tiny, detectors=DETECTORS, rounds=5), exact=False)


@pytest.mark.exhaustive
def test_missing_and_damaged_updates_are_trained_again(keep_updates_config, tiny, tmp_path, caplog):
    frida_jax.run(tiny, tmp_path)
    frida_jax.run(keep_updates_config, tmp_path)
    _, path, _ = sorted(tmp_path.glob("updates/*/*"))
    path.write_bytes((content := path.read_bytes())[:-100] + bytes(100))
    expected = frida_jax.run(tiny, detectors=DETECTORS)
    assert_same_results(frida_jax.run(keep_updates_config, tmp_path, detectors=DETECTORS), expected, exact=False)
    assert f"Cannot use {path} (the checksum" in caplog.text
    np.testing.assert_equal(safetensors.numpy.load_file(path), safetensors.numpy.load(content))


def test_budget_covers_the_files_and_is_checked_before_writing(keep_updates_config, tmp_path, monkeypatch):
    directory = tmp_path / "out"
    for overrides, message in [
        ({"execution": {"keep_updates": "20KiB"}}, "need 24 KiB, but execution.keep_updates allows 20 KiB"),
        ({"execution": {"keep_updates": "all"}}, "execution.keep_updates must be true, false, .*got 'all'"),
        ({"secure_aggregation": True, "detectors": []}, "execution.keep_updates must be false with secure_aggregation"),
    ]:
        with pytest.raises(InputError, match=message):
            frida_jax.run(keep_updates_config, directory, **overrides)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"needs 24 KiB more.*but 1 KiB are free"):
        patch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=1_024))
        frida_jax.run(keep_updates_config, directory)
    assert not directory.exists()
    frida_jax.run(keep_updates_config, directory, execution={"keep_updates": "24KiB"})
    assert 8 * 1_024 < sum(path.stat().st_size for path in directory.glob("updates/*/*")) <= 24 * 1_024


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("overrides", "detectors"),
    [
        (
            {"clients": 12, "clients_per_round": 5, "tracked_clients": 6, "participation": 0.8, "canary": {"size": 8}},
            ["loss", "cosine", "diversity", {"name": "combined", "history": 2, "horizon": 2}],
        ),
        ({"canary": {"size": 4, "kind": "noise", "per_client": True}}, ["loss"]),
        ({"model": {"frozen": ["Dense_0/*"], "lora_rank": 2}}, ["std"]),
        (
            {"policy": {"name": "evict", "detector": "l2", "strikes": 2}, "seeds": 2, "execution.backend": "gpu"},
            [{"name": "delta_dagmm", "runs": 2, "rounds": 3}],
        ),
    ],
    ids=["cohorts", "private canaries", "lora", "calibration"],
)
def test_replayed_rows_equal_simulated_ones(keep_updates_config, tmp_path, overrides, detectors):
    overrides = overrides | {"rounds": 5}
    frida_jax.run(keep_updates_config, tmp_path, **overrides)
    results = run_without_training(keep_updates_config, tmp_path, detectors=["l2", *detectors], **overrides)
    assert results.detections.groupby("detector")["score"].count().min() > 0
    assert_same_results(
        results, frida_jax.run(keep_updates_config, detectors=["l2", *detectors], **overrides), exact=False
    )
