import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import frida_jax
from frida_jax.cli.main import main
from tests.numpy_federation import HONEST, save_rounds, simulate_rounds


@pytest.fixture(autouse=True)
def skip_process_configuration(monkeypatch):
    monkeypatch.setattr("frida_jax.cli.detect.configure", lambda: None)


def write_files(directory, *names, content=b"content"):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def add_prefix(weights, prefix):
    return {prefix + name: tensor for name, tensor in weights.items()}


def test_command_prints_verdicts_and_writes_findings_with_escaped_names(tmp_path, capsys):
    names = {"alice": "=1+1", "bob": "[bold]b\x1b[2J\r@ob", "carol": "carol", "lin": "lin"}
    history = [
        (model, {names[name]: weights for name, weights in returned.items()}) for model, returned in simulate_rounds()
    ]
    directory = save_rounds(tmp_path / "rounds", history, first_round=8)
    assert main(["detect", str(directory), f"--out={tmp_path / 'findings.csv'}"]) == 0
    output = capsys.readouterr().out
    assert "\x1b" not in output and "[bold]b\\x1b[2J" in output
    free_rider_rows = [line.split()[:4] for line in output.splitlines() if " free-rider  " in line]
    assert free_rider_rows == [["lin", "free-rider", "4", "4"]]
    findings = pd.read_csv(tmp_path / "findings.csv")
    assert list(findings) == ["round", "client", "detector", "score", "flagged", "status", "reason"]
    assert findings["round"].tolist() == np.repeat([8, 9, 10, 11], 4).tolist()
    assert "'=1+1" in set(findings["client"])
    assert (findings["flagged"] == (findings["client"] == "lin")).all()


def test_mixed_formats_and_auxiliary_files_give_same_findings(tmp_path):
    expected = frida_jax.detect(save_rounds(tmp_path / "npz", simulate_rounds())).findings
    directory = save_rounds(tmp_path / "safetensors", simulate_rounds(), ".safetensors")
    (directory / "logs").mkdir()
    write_files(directory, "notes.txt", "round-1/.DS_Store", "round-1/._bob.safetensors", "round-2/metrics.json")
    (directory / "round-3/bob.safetensors").unlink()
    _, returned = simulate_rounds()[2]
    big_endian_weights = {name: tensor.astype(">f8") for name, tensor in returned["bob"].items()}
    np.savez_compressed(directory / "round-3/bob.npz", **big_endian_weights)
    (directory / "meta.json").write_text(json.dumps({"samples": {"bob": 16, "round-2": {"bob": 20}}}), "utf-8-sig")
    pd.testing.assert_frame_equal(frida_jax.detect(directory).findings, expected)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_bfloat16_copy_of_global_model_is_unchanged(tmp_path, suffix):
    history = [
        (model, {"bob": {name: tensor.astype(jnp.bfloat16) for name, tensor in model.items()}})
        for model, _ in simulate_rounds()
    ]
    findings = frida_jax.detect(save_rounds(tmp_path, history, suffix)).findings
    assert findings["reason"].str.contains("nothing new").all()


def test_bad_file_makes_its_client_invalid_and_changes_no_other_finding(tmp_path):
    class UnpicklingProbe:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    expected = frida_jax.detect(save_rounds(tmp_path, simulate_rounds())).findings
    directory = tmp_path / "round-1"
    _, returned = simulate_rounds()[0]
    weights = returned["alice"]
    # Each client's name is a substring of its expected reason.
    (directory / "truncated.npz").write_bytes((directory / "bob.npz").read_bytes()[:-100])
    (directory / "not valid.safetensors").write_bytes(safetensors.numpy.save(weights)[:-100])
    (directory / "pickled or.npz").write_bytes(pickle.dumps(UnpicklingProbe()))
    (directory / "nothing is unpickled.pt").write_bytes(pickle.dumps(UnpicklingProbe()))
    np.savez(directory / "array that is pickled.npz", **weights | {"conv/bias": np.array([UnpicklingProbe()])})
    np.savez_compressed(directory / "far more than the model.npz", **weights | {"conv/bias": np.zeros(10**6)})
    with (directory / "the limit is.safetensors").open("wb") as file:
        file.truncate(2**32)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(directory / "truncated or not in.npz", "w") as archive:
        archive.writestr("conv/bias.npy", header.getvalue())
    (directory / "broken link.npz").symlink_to(tmp_path / "missing")
    for name in ("two files.npz", "two files.safetensors", "declares -5.npz"):
        (directory / name).write_bytes((directory / "bob.npz").read_bytes())
    (tmp_path / "meta.json").write_text(json.dumps({"samples": {"declares -5": -5}}))
    findings, verdicts = frida_jax.detect(tmp_path)
    invalid = verdicts.query("verdict == 'invalid'")
    assert len(invalid) == 11 and all(row.client in row.reason for row in invalid.itertuples())
    pd.testing.assert_frame_equal(findings.query("status != 'invalid'").reset_index(drop=True), expected)
    assert not (tmp_path / "unpickled").exists()


def test_invalid_directory_exits_with_status_2_and_cause(tmp_path, capsys):
    def get_error_output(*arguments):
        assert main(["detect", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    assert "there is no directory" in get_error_output(tmp_path / "missing")
    assert "contains no saved rounds" in get_error_output(tmp_path)
    save_rounds(tmp_path, simulate_rounds())
    assert ".csv" in get_error_output(tmp_path, f"--out={tmp_path / 'round-1/bob.npz'}")
    for metadata, cause in [({"sample": {}}, "Did you mean 'samples'"), ({"samples": {"alise": 3}}, HONEST[0])]:
        (tmp_path / "meta.json").write_text(json.dumps(metadata))
        assert cause in get_error_output(tmp_path)
    (tmp_path / "round-2/global.npz").unlink()
    assert "round-2" in get_error_output(tmp_path)


@pytest.mark.parametrize("detector", ["l2", pytest.param("structure", marks=pytest.mark.exhaustive)])
def test_audit_of_recorded_rounds_matches_simulator(detector, tiny, tmp_path):
    overrides = {"model": {"hidden": [200]}, "detectors": [detector], "clients": 6, "participation": 0.7, "seeds": 1}
    directory = frida_jax.record(tiny, out=tmp_path, **overrides)
    expected = pd.read_csv(directory / "simulated.csv")
    actual = frida_jax.detect(directory, detector).findings
    columns = ["round", "client", "detector", "flagged"]
    assert actual[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()
    np.testing.assert_allclose(actual["score"], expected["score"], rtol=1e-2, atol=1e-2)
    assert expected["flagged"].any() and len(expected) < 18
    with pytest.raises(frida_jax.InputError, match="not empty"):
        frida_jax.record(tiny, out=tmp_path, **overrides)


def test_directories_and_shards_give_same_findings(tmp_path):
    expected = frida_jax.detect(save_rounds(tmp_path / "files", simulate_rounds(2)), "l2").findings
    for round_number, (model, returned) in enumerate(simulate_rounds(2), 1):
        directory = tmp_path / f"directories/round-{round_number}"
        write_files(directory, "global/model.safetensors", content=safetensors.numpy.save(model))
        write_files(directory, "alice/adapter_model.safetensors", content=safetensors.numpy.save(returned["alice"]))
        write_files(directory, "alice/adapter_config.json", "alice/training_args.bin", "alice/optimizer.safetensors")
        write_files(directory, "bob/final/model.safetensors.index.json", "lin.pt", "lin/train.log")
        np.savez(directory / "lin.npz", **returned["lin"])
        for client, stem in (("bob", "bob/final/model"), ("carol", "carol")):
            for index, (name, tensor) in enumerate(returned[client].items(), 1):
                content = safetensors.numpy.save({name: tensor})
                write_files(directory, f"{stem}-{index:05}-of-00003.safetensors", content=content)
        write_files(directory, "train.log.1.gz", "metrics.csv", "events.out.tfevents.1.host", "stdout", "logs/a.dat")
        write_files(directory, "lin.npz.sha256", "curves/loss.png", ".cache/a.bin", "../notes/draft.odt")
        (directory / "_SUCCESS").touch()
    pd.testing.assert_frame_equal(frida_jax.detect(tmp_path / "directories", "l2").findings, expected)


def test_unsupported_format_makes_client_invalid_with_reason(tmp_path):
    cases = {
        "a": (["a.pth.tar"], "*/*.pth.tar"),
        "b": (["b.pt.gz"], "got 'b.pt.gz'"),
        "c": (["c.npz.gz"], "got 'c.npz.gz'"),
        "d": (["d.zip"], "got 'd.zip'"),
        "e": (["e.safetensors.tmp"], "got 'e.safetensors.tmp'"),
        "f.org": (["f.org.weights"], "got 'f.org.weights'"),
        "10.0.0.1": (["10.0.0.1"], "got '10.0.0.1'"),
        "g": (["g/config.json"], "got none"),
        "h": (["h/pytorch_model.bin", "h/optimizer.pt"], "*/*/pytorch_model.bin"),
        "i": (["i/model-00001-of-00002.safetensors"], "expected 2 safetensors shards, got 1"),
        "j": (["j/best.npz", "j/last.npz"], "'best.npz', 'last.npz'"),
        "k": (["k/$(id).pt"], "*/*/*id*.pt"),
        "l": (["l.tar.gz"], "got 'l.tar.gz'"),
    }
    save_rounds(tmp_path, simulate_rounds(2))
    for file_names, _ in cases.values():
        write_files(tmp_path / "round-1", *file_names)
    findings = frida_jax.detect(tmp_path, "l2").findings.query("status == 'invalid'")
    reasons = dict(zip(findings["client"], findings["reason"], strict=True))
    assert reasons.keys() == cases.keys()
    assert [client for client, (_, cause) in cases.items() if cause not in reasons[client]] == []


def test_pytorch_global_model_is_rejected_with_conversion_command(tmp_path):
    write_files(tmp_path, "round-1/global.pt", "round-1/alice.pt")
    with pytest.raises(frida_jax.InputError, match=r"global\.pt.*python -c .*weights_only=True.* \*/\*\.pt$"):
        frida_jax.detect(tmp_path, "l2")


def test_conversion_command_makes_pytorch_checkpoint_readable(tmp_path):
    torch = pytest.importorskip("torch")
    expected = frida_jax.detect(save_rounds(tmp_path, simulate_rounds(2)), "l2").findings
    for file in list(tmp_path.glob("*/bob.npz")):
        state_dict = {name: torch.tensor(tensor) for name, tensor in np.load(file).items()}
        torch.save({"epoch": 1, "state_dict": add_prefix(state_dict, "module.")}, file.with_suffix(".pth.tar"))
        file.unlink()
    reason = frida_jax.detect(tmp_path, "l2").findings.query("client == 'bob'")["reason"].iloc[0]
    environment = os.environ | {"PATH": str(Path(sys.executable).parent)}
    subprocess.run(reason[reason.index("python -c") :], shell=True, cwd=tmp_path, env=environment, check=True)
    pd.testing.assert_frame_equal(frida_jax.detect(tmp_path, "l2").findings, expected)


@pytest.mark.parametrize("model_prefixes", [("", ""), ("module.", "module."), ("_orig_mod.", "")])
def test_wrapper_prefixes_change_no_finding(tmp_path, model_prefixes):
    client_prefixes = {"alice": "module.", "bob": "_orig_mod.module.", "carol": "", "lin": "_orig_mod."}
    history = [
        (
            add_prefix(model, prefix),
            {client: add_prefix(returned[client], client_prefixes[client]) for client in returned},
        )
        for prefix, (model, returned) in zip(model_prefixes, simulate_rounds(2), strict=True)
    ]
    expected = frida_jax.detect(save_rounds(tmp_path / "plain", simulate_rounds(2)), "l2").findings
    pd.testing.assert_frame_equal(
        frida_jax.detect(save_rounds(tmp_path / "prefixed", history), "l2").findings, expected
    )


@pytest.mark.parametrize("pattern", ["module.conv/*", "conv/*"])
def test_monitor_with_prefixed_names_restores_and_matches_frozen_patterns(tmp_path, pattern):
    options = {"secret": 1, "frozen": [pattern]}
    plain = frida_jax.Monitor("l2", **options)
    prefixed = frida_jax.Monitor("l2", **options)
    for model, returned in simulate_rounds(2):
        assert prefixed.observe(add_prefix(model, "module."), returned) == plain.observe(model, returned)
        prefixed.save(tmp_path / "monitor.safetensors")
        prefixed = frida_jax.Monitor.load(tmp_path / "monitor.safetensors", "l2", **options)
    assert "model/module.conv/bias" in safetensors.numpy.load_file(tmp_path / "monitor.safetensors")


def test_global_model_may_gain_prefix_between_rounds():
    plain = frida_jax.Monitor("l2")
    prefixed = frida_jax.Monitor("l2")
    for prefix, (model, returned) in zip(("", "module."), simulate_rounds(2), strict=True):
        assert prefixed.observe(add_prefix(model, prefix), returned) == plain.observe(model, returned)
