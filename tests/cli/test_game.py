import json

import numpy as np
import pytest

import frida_jax
from frida_jax import InputError
from frida_jax.cli.main import main
from frida_jax.games import read_rewards
from tests.fixtures import write_config_file

PAPER_EXAMPLE = ["game", "--rewards=0.5,0.8,0.9", "--cost=0.3"]


def solve_game(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_paper_example(capsys, tmp_path):
    summary = solve_game(capsys, *PAPER_EXAMPLE)
    assert summary["equilibria"][0] == {"p": [1, 1], "utility": 1}
    assert (summary["optimum"], summary["loss"]) == ({"p": [0.25, 0.25], "utility": 1.225}, pytest.approx(18 / 98))
    assert main([*PAPER_EXAMPLE, "--tpr=0.9", "--fpr=0.1", f"--out={tmp_path}"]) == 0
    output = capsys.readouterr().out
    assert "18.37%" in output and "an equilibrium is 0.1875" in output
    assert {path.stem for path in tmp_path.glob("figures/*.png")} == {
        "game_cost",
        "game_clients",
        "game_fictitious_play",
    }


def test_measured_rewards_equal_accuracies_of_smaller_federations(tiny, capsys, tmp_path, monkeypatch):
    # The figures are slow to draw, and test_paper_example checks them.
    monkeypatch.setattr("frida_jax.report.game_figures.draw_game_figures", lambda *_, **__: [])
    config = {key: tiny[key] for key in ("rounds", "data", "model", "train")} | {"clients": 2, "seeds": 3}
    summary = solve_game(
        capsys, "game", write_config_file(tmp_path, config), "--cost=0.05", f"--out={tmp_path / 'out'}"
    )
    single_client = frida_jax.run(tiny, clients=1, seeds=3, attack={"count": 0})
    assert summary["rewards"][1] == pytest.approx(single_client.summary["accuracy"][0])
    assert summary["rewards"][0] < summary["rewards"][2]
    assert (
        summary["intervals"]["nash_utility"][0] < summary["worst"]["utility"] < summary["intervals"]["nash_utility"][1]
    )
    assert solve_game(capsys, "game", f"--rewards={tmp_path / 'out' / 'rewards.csv'}", "--cost=0.05") == summary


@pytest.mark.exhaustive
def test_rates_are_read_from_result_directory(tiny, capsys, tmp_path):
    summary = frida_jax.run(tiny, tmp_path, seeds=2).summary
    detection = solve_game(capsys, *PAPER_EXAMPLE, f"--rates={tmp_path}", "--penalty=0.1")["detection"]
    assert detection == pytest.approx({"tpr": summary["recall"][0], "fpr": summary["fpr"][0], "penalty": 0.1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["game", "--cost=0.3"], "either --rewards"),
        (["game", "--rewards=0.5,nan,0.9"], "got nan"),
        (["game", "--rewards=0.5"], "too few"),
        (["game", "--rewards=0.5,x"], "'x'"),
        (["game", "--rewards=none.csv"], "no file"),
        (["game", "--rewards=0.5,0.8", "--cost=-1"], "got -1"),
        (["game", "--config.clients=3", "--cost=0.1,0.2"], "2 costs and 3 clients"),
        (["game", "--config.sweep.data.alpha=[1]"], "cannot have a sweep"),
        ([*PAPER_EXAMPLE, "--penalty=1"], "needs a detector's rates"),
        ([*PAPER_EXAMPLE, "--tpr=1"], "--tpr and --fpr"),
        ([*PAPER_EXAMPLE, "--tpr=90", "--fpr=1"], "got 90"),
    ],
)
def test_invalid_arguments_exit_with_status_2(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "participants,reward\n0,0.5\n1,0.8\n",
        "sep=;\nMy reward, by participants\nparticipants;reward\n0;0.5\n1;0.8\n",
        "\ufeffReward; Participants\r\n0,8;1\r\n\r\n0,5;0,0\r\n;\r\n",
        ',participants,note,reward\n0,0,"a, b",0.5\n1,1,,0.8',
    ],
)
def test_csv_dialects(text, tmp_path):
    (tmp_path / "rewards.csv").write_bytes(text.encode())
    assert read_rewards(tmp_path / "rewards.csv").tolist() == [[0.5, 0.8]]


def test_csv_with_per_client_rewards(tmp_path):
    rows = [f"{client},{count},{client + count / 10}" for client in (10, 9) for count in range(3)]
    (tmp_path / "rewards.csv").write_text("\n".join(["client,participants,reward", *rows]))
    np.testing.assert_allclose(read_rewards(tmp_path / "rewards.csv"), [[[9, 9.1, 9.2], [10, 10.1, 10.2]]])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,0.5\n2,0.9", "no reward for participants 1"),
        ("0,0.5\n1e18,0.9", "no reward for participants 1"),
        ("0,0.5\n0,0.6", "line 3.*already"),
        ("0,0,5\n1,0,8", "line 2.*no column"),
        ("0,0.5\n1,", "line 3.*reward must be.*got ''"),
        ('0,"1,000"', "line 2.*thousands"),
        ("0,NaN", "line 2.*NaN"),
        ("", "no rewards"),
    ],
)
def test_invalid_csv_is_refused_by_line(rows, message, tmp_path):
    (tmp_path / "rewards.csv").write_text(f"participants,reward\n{rows}")
    with pytest.raises(InputError, match=message):
        read_rewards(tmp_path / "rewards.csv")
