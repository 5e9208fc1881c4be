import json
import shutil

import numpy as np
import pandas as pd
import pytest

import frida_jax
from frida_jax import InputError, option
from frida_jax.attacks import ATTACKS
from frida_jax.config.build import build_experiment
from frida_jax.config.schema import SECTIONS
from frida_jax.detectors import DETECTORS
from frida_jax.runner import choose_default_directory
from frida_jax.server.canaries import CanarySettings
from frida_jax.store.format_1 import migrate_manifest
from frida_jax.sweep.progress import ProgressDisplay
from tests.fixtures import read_files
from tests.numpy_federation import HONEST, simulate_rounds
from tests.store.releases import MONITORED, STORED, get_checkpoint_layouts, get_defaults


def test_format_1_directory_loads_and_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(directory := shutil.copytree(STORED, tmp_path / "stored"))
    results = frida_jax.load(directory)
    stored_summary = pd.read_csv(STORED / "summary.csv")
    pd.testing.assert_frame_equal(results.summary[list(stored_summary)], stored_summary, check_dtype=False)
    assert (len(results.detections), len(results.rounds), len(results.splits)) == (96, 12, 64)
    round_counts = []
    monkeypatch.setattr(ProgressDisplay, "advance", lambda self, count: round_counts.append(count))
    longer = frida_jax.run("config.json", directory, rounds=4)
    pd.testing.assert_frame_equal(longer.rounds.query("round < 4").reset_index(drop=True), results.rounds)
    assert len(longer.rounds) == 16
    assert [point.id for point in longer.manifest.points] == [point.id for point in results.manifest.points]
    assert json.loads((directory / "manifest.json").read_text())["format"] == 2
    assert read_files(directory).items() >= {
        (name, data) for name, data in read_files(STORED).items() if name.endswith(".parquet")
    }
    assert len(pd.read_parquet(directory / "detections")) == len(longer.detections) == 128
    assert sum(round_counts) == 4  # Each run continued from its checkpoint.


def test_format_1_rejects_changed_code_or_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(directory := shutil.copytree(STORED, tmp_path / "stored"))
    source = (directory / "own.py").read_text()
    (directory / "own.py").write_text(source.replace("nn.relu", "nn.tanh"))
    with pytest.raises(InputError, match=r"your code \(.*model.*\) no longer gives.*from round 1"):
        frida_jax.run("config.json", directory)
    (directory / "own.py").write_text(source)
    arrays = dict(np.load("data.npz"))
    np.savez("data.npz", **arrays | {name: arrays[name] + 10 for name in ("y_train", "y_test")})
    with pytest.raises(InputError, match=r"data\.labels is"):
        frida_jax.run("config.json", directory)
    assert (directory / "manifest.json").read_bytes() == (STORED / "manifest.json").read_bytes()


@pytest.mark.exhaustive
def test_damage_to_format_1_is_recomputed(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(directory := shutil.copytree(STORED, tmp_path / "stored"))
    shutil.copy(*sorted(directory.glob("rounds/*-*"))[:2])
    shutil.copy(*sorted(directory.glob("checkpoints/*"))[1::-1])
    max(directory.glob("detections/*-*")).unlink()
    results, expected = frida_jax.run("config.json", directory, rounds=4), frida_jax.run("config.json", rounds=4)
    for table in ("detections", "rounds"):
        frames = (getattr(source, table).sort_values("data.alpha", kind="stable") for source in (results, expected))
        pd.testing.assert_frame_equal(*(frame.reset_index(drop=True) for frame in frames), rtol=1e-3)
    assert "another seed" in caplog.text and "belongs to seed 1" in caplog.text


def test_format_1_rows_with_a_wrong_step_count_are_not_continued():
    names = {"detectors.a.name": "diversity", "detectors.b.name": "l2"}
    for samples_per_round, expected in ((8, {"a": 0, "b": 1}), (None, {"a": 1, "b": 1})):
        point = {"settings": names | {"train.samples_per_round": samples_per_round}, "detectors": ["a", "b"]}
        assert migrate_manifest({"points": [point]})["points"][0]["detector_versions"] == expected


def test_stored_monitor_loads_after_a_later_version_adds_keys(monkeypatch):
    class LaterCanaries(CanarySettings):
        spare: int = option(0, "a new key")

    monkeypatch.setitem(SECTIONS, "canary", LaterCanaries)
    monkeypatch.setattr("frida_jax.monitor.server_context.CanarySettings", LaterCanaries)
    verdicts = frida_jax.Monitor.load(file := STORED / "monitor.safetensors", MONITORED).verdicts()
    assert {name: each.verdict for name, each in verdicts.items()} == dict.fromkeys(HONEST, "ok") | {
        "lin": "free-rider"
    }
    for cause, options in {"spare is unset there": {"canary": {"spare": 1}}, "another secret": {"secret": 2}}.items():
        with pytest.raises(InputError, match=cause):
            frida_jax.Monitor.load(file, MONITORED, **options)


@pytest.mark.exhaustive
def test_format_1_monitor_continues_with_the_new_method(tmp_path):
    monitor = frida_jax.Monitor.load(STORED / "monitor.safetensors", MONITORED)
    findings = monitor.observe(*simulate_rounds()[3])
    assert findings.flagged == ["lin"] and findings.with_status("ok") == HONEST
    assert monitor.verdicts()["lin"].counts == {"flagged": 4}
    monitor.save(tmp_path / "state")
    assert frida_jax.Monitor.load(tmp_path / "state", MONITORED).verdicts() == monitor.verdicts()


def test_released_defaults_and_checkpoint_layouts_are_unchanged():
    promised = json.loads((STORED / "promises.json").read_text())
    # No run continues across a change of method, so these layouts are free.
    for name in (name for name, kind in DETECTORS.items() if kind.method_version > 1):
        del promised["layouts"][f"detector {name}"]
    for part, now in {"defaults": get_defaults(), "layouts": get_checkpoint_layouts()}.items():
        assert {key: now.get(key, "gone") for key in promised[part]} == promised[part]


@pytest.mark.exhaustive
def test_directory_continues_after_a_later_version_adds_keys(tiny, tmp_path, monkeypatch):
    class LaterCanaries(CanarySettings):
        spare: int = option(0, "a new key")

    class LaterLin(ATTACKS["lin"]):
        __module__ = "frida_jax.attacks.basic"
        delay: tuple[int, ...] = option((1, 2), "another")

    class OtherDefault(LaterCanaries):
        epochs: int = option(5, "an old key with a new default")

    frida_jax.run(tiny, tmp_path)
    before, name = read_files(tmp_path), choose_default_directory(build_experiment(tiny), "x").path
    monkeypatch.setitem(SECTIONS, "canary", LaterCanaries)
    monkeypatch.setitem(ATTACKS, "lin", LaterLin)
    results = frida_jax.run(tiny, tmp_path)
    assert results.manifest.points[0].settings["attack.delay"] == [1, 2]
    assert build_experiment(tiny).points[0].record.id == results.manifest.points[0].id
    assert choose_default_directory(build_experiment(tiny), "x").path == name
    assert read_files(tmp_path).keys() == before.keys() and results.missing.empty
    with pytest.raises(InputError, match=r"canary\.spare is 0 there and 1 here"):
        frida_jax.run(tiny, tmp_path, canary={"spare": 1})
    monkeypatch.setitem(SECTIONS, "canary", OtherDefault)
    with pytest.raises(InputError, match=r"canary\.epochs is 3 there and 5 here"):
        frida_jax.run(tiny, tmp_path)
    assert len(frida_jax.run(tmp_path / "config.json", tmp_path, rounds=4).rounds) == 4


def test_later_format_is_rejected(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        frida_jax.load(tmp_path)
