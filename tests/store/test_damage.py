import random
import shutil

import filelock
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load

import frida_jax
from frida_jax import InputError
from frida_jax.store import result_directory
from tests.fixtures import assert_same_results, make_blobs, read_files

TABLES = ("detections", "rounds", "splits")
STATEFUL_COMPONENTS = {"attack": "zhu", "detectors": [{"name": "l2", "vote": 3}]}


def delete_file(path, paths, generator):
    path.unlink()


def truncate_file(path, paths, generator):
    path.write_bytes(path.read_bytes()[: generator.randrange(path.stat().st_size)])


def zero_bytes(path, paths, generator):
    content = np.fromfile(path, np.uint8)
    content[(start := generator.randrange(len(content))) : start + generator.choice([1, 16, 2_000])] = 0
    content.tofile(path)


def swap_files(path, paths, generator):
    other = generator.choice([other for other in paths if other.suffix == path.suffix or generator.random() < 0.1])
    content = other.read_bytes()
    other.write_bytes(path.read_bytes())
    path.write_bytes(content)


def read_table(directory, table):
    frame = pd.read_parquet(directory / table)
    return frame.sort_values(list(frame), ignore_index=True)


@pytest.mark.parametrize(
    ("overrides", "case_count", "expected_rejection_counts"),
    [({}, 8, range(4)), pytest.param(STATEFUL_COMPONENTS, 40, range(1, 10), marks=pytest.mark.exhaustive)],
)
def test_randomly_damaged_directory_is_repaired(tiny, tmp_path, overrides, case_count, expected_rejection_counts):
    execution = {"checkpoint_seconds": 0, "keep_checkpoints": True}
    config = tiny | overrides | {"seeds": 2, "sweep": {"data.alpha": [None, 0.5]}, "execution": execution}
    expected = {rounds: frida_jax.run(config, tmp_path / f"rounds-{rounds}", rounds=rounds) for rounds in (3, 5)}
    rejection_count = 0
    for seed in range(case_count):
        generator, directory = random.Random(seed), shutil.copytree(tmp_path / "rounds-3", tmp_path / str(seed))
        for _ in range(generator.randint(1, 4)):
            paths = [directory / name for name, content in sorted(read_files(directory).items()) if content]
            damage_file = generator.choice([delete_file, truncate_file, zero_bytes, swap_files])
            damage_file(generator.choice(paths), paths, generator)
        reference = expected[rounds := generator.choice([3, 5])]
        if read_files(directory).get("manifest.json") != read_files(tmp_path / "rounds-3")["manifest.json"]:
            with pytest.raises(InputError, match=r"manifest\.json.*choose another --out"):
                frida_jax.run(config, directory, rounds=rounds)
            rejection_count += 1
            continue
        assert_same_results(frida_jax.run(config, directory, rounds=rounds), reference)
        for table in TABLES:
            pd.testing.assert_frame_equal(read_table(directory, table), read_table(reference.folder.path, table))
        for name, content in read_files(directory).items():
            if name.endswith(".csv"):
                assert content == read_files(reference.folder.path)[name]
            if name.startswith("models/"):
                np.testing.assert_equal(load(content), load(read_files(reference.folder.path)[name]))
    assert rejection_count in expected_rejection_counts


@pytest.mark.parametrize("damage_file", [delete_file, truncate_file])
def test_damaged_manifest_is_rejected(tiny, tmp_path, damage_file):
    frida_jax.run(tiny, tmp_path)
    damage_file(tmp_path / "manifest.json", [], random.Random(0))
    with pytest.raises(InputError, match=r"manifest\.json.*choose another --out"):
        frida_jax.run(tiny, tmp_path)


def test_damaged_part_is_reported_by_reader_and_quarantined_by_run(tiny, tmp_path, caplog):
    expected = frida_jax.run(tiny, tmp_path).detections
    (path,) = tmp_path.glob("detections/*-*")
    path.write_bytes(content := path.read_bytes().replace(b"l2", b"l3", 1))
    with pytest.raises(InputError, match=f"{path} is damaged: the checksum.*frida-jax run --config"):
        frida_jax.write_report(tmp_path)
    pd.testing.assert_frame_equal(frida_jax.run(tiny, tmp_path).detections, expected)
    assert f"{path} is damaged" in caplog.text and [*read_files(tmp_path / "damaged").values()] == [content]


def test_duplicate_and_foreign_parts_add_no_rows(tiny, tmp_path):
    expected, other = frida_jax.run(tiny, tmp_path).rounds, frida_jax.run(tiny, train={"learning_rate": 0.1})
    (path,) = tmp_path.glob("rounds/*-*")
    shutil.copy(path, path.with_name(path.name.replace("000001", "000002")))
    shutil.copy(path, tmp_path / "splits")
    shutil.copy(*other.folder.path.glob("rounds/*-*"), path.parent)
    frida_jax.run(tiny, tmp_path)
    pd.testing.assert_frame_equal(pd.read_parquet(path.parent), expected)
    assert len(read_files(tmp_path / "damaged")) == 3


def test_model_of_an_earlier_round_is_recomputed(tiny, tmp_path):
    frida_jax.run(tiny, tmp_path)
    (path,) = tmp_path.glob("models/*")
    earlier_content = path.read_bytes()
    frida_jax.run(tiny, tmp_path, rounds=5)
    expected = load(path.read_bytes())
    path.write_bytes(earlier_content)
    frida_jax.run(tiny, tmp_path, rounds=5)
    np.testing.assert_equal(load(path.read_bytes()), expected)


def test_renamed_labels_are_rejected(tiny, tmp_path):
    frida_jax.run(tiny, tmp_path / "out")
    arrays = make_blobs()
    renamed = {name: np.array(list("abcd"))[arrays[name]] for name in ("y_train", "y_test")}
    np.savez(tmp_path / "renamed.npz", **arrays | renamed)
    with pytest.raises(InputError, match=r"data\.labels is"):
        frida_jax.run(tiny, tmp_path / "out", seeds=2, data={"name": tmp_path / "renamed.npz"})


def test_unreleased_lock_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)  # As on a file system without flock.
    monkeypatch.setattr(result_directory, "_LOCK_TIMEOUT_SECONDS", 0.1)
    directory = result_directory.ResultDirectory(tmp_path)
    with directory.open_writer("a"):
        (path,) = tmp_path.glob(".staging/*.lock")
    path.write_text("1\nanother-host\n")
    with pytest.raises(TimeoutError, match=f"{path} was not released.*delete that file"):
        directory.write_file("a", b"content")
    path.unlink()
    directory.write_file("a", b"content")
    assert read_files(tmp_path) == {"a": b"content"}
