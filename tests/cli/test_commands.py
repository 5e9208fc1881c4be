import subprocess

import pandas as pd
import pytest

# Importing submitit reconfigures logging, which closes the stream of absl's handler unless that is the current
# sys.stderr. Under capsys it is not, and pytest's own capture would be closed. So import it during collection.
import submitit  # noqa: F401

from frida_jax.attacks import ATTACKS
from frida_jax.cli.main import main
from frida_jax.detectors import DETECTORS
from frida_jax.federation import POLICIES
from frida_jax.models import MODELS
from tests.fixtures import COMMAND, write_config_file


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.process
def test_demo_detects_free_rider_and_accuracy_rises(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    process = subprocess.run([*COMMAND, "run"], check=True, capture_output=True, text=True)
    (out,) = tmp_path.glob("results/*")
    assert "free-rider" in process.stdout and str(out) in process.stdout and "40 of 40" in process.stderr
    assert pd.read_csv(out / "summary.csv", index_col="detector").loc[["cosine", "l2"], "f1"].min() > 0.8
    accuracy = pd.read_parquet(out / "rounds")["accuracy"]
    assert accuracy[35:].mean() > accuracy[15:20].mean() + 0.03


@pytest.mark.exhaustive
def test_default_directory_is_reused_only_for_more_rounds(tiny, tmp_path):
    command = ["run", write_config_file(tmp_path, tiny), "--config.data.alpha=null", "--config.detectors=std,l2"]
    for rounds in ("2", "3", "1"):
        assert main([*command, "--config.rounds", rounds]) == 0
    summaries = [pd.read_csv(path / "summary.csv") for path in sorted(tmp_path.glob("results/*"))]
    assert [summary["rounds_done"].tolist() for summary in summaries] == [[3, 3], [1, 1]]
    assert summaries[0]["detector"].tolist() == ["std", "l2"]


@pytest.mark.parametrize(
    ("settings", "expected_rows"),
    [
        (["seeds=5", "sweep.attack.name=[lin,zero]", "execution.devices=3"], ["1 1 5 2 3", "2 1 5 2 3"]),
        (["seeds=10", "execution.chunk_size=4", "execution.run_mapping=vmap"], ["1 1 10 3 4"]),
    ],
)
def test_dry_run_prints_plan_and_writes_nothing(settings, expected_rows, tiny, tmp_path, capsys):
    overrides = [f"--config.{setting}" for setting in settings]
    assert main(["run", write_config_file(tmp_path, tiny), *overrides, "--dry-run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [" ".join(line.split()[:5]) for line in lines[2 : 2 + len(expected_rows)]] == expected_rows
    assert "KiB" in lines[2] and not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--config.data.alpha=0"], "data.alpha must be a number > 0"),
        (["run", "--config=nowhere.json"], "nowhere.json"),
        (["run", "--config.execution.memory_limit=1MB"], "977 KiB are available"),
        (["submit", "--out=out", "--shards=2"], "number of runs, 1, got 2"),
        (["report", "."], "not a result directory"),
    ],
)
def test_invalid_input_exits_with_status_2(arguments, message, capsys, tmp_path):
    assert main(arguments) == 2
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out and not list(tmp_path.iterdir())


def test_shard_index_out_of_range_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--shard=3/3"])
    assert "0 <= I < N, got '3/3'" in capsys.readouterr().err


def test_list_names_components_and_options(capsys):
    assert main(["list"]) == 0
    words = capsys.readouterr().out.split()
    assert {*MODELS, *ATTACKS, *DETECTORS, *POLICIES, "frida_jax.Aggregator,"} <= set(words)
    assert {"cifar10", "noise_scale=1.0", "train.learning_rate=0.01"} <= set(words)
