import json

import pandas as pd
import pytest

from experiments.arena import sweeps
from experiments.paper import __main__ as paper
from experiments.paper.settings import BASE_CONFIG_PATH, Setting, load_published_cells
from frida_jax.config.build import build_experiment

PUBLISHED_CELLS = load_published_cells()
QUICK_SETTINGS = {Setting(canary_epochs=0), Setting(canary_epochs=1)}
QUICK_PARTS = {"rivals", "eviction"}


def mark_exhaustive(cases, quick_cases):
    """Building a config traces its user-defined components, which takes seconds."""
    return [case if case in quick_cases else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


@pytest.mark.usefixtures("no_downloads")
@pytest.mark.parametrize(
    "setting",
    mark_exhaustive(dict.fromkeys(PUBLISHED_CELLS["setting"]), QUICK_SETTINGS),
    ids=lambda setting: setting.name,
)
def test_paper_setting_covers_published_detectors_and_splits(setting):
    cells = PUBLISHED_CELLS.groupby("setting").get_group(setting)
    points = build_experiment(BASE_CONFIG_PATH, setting.make_overrides("cpu")).points
    assert len(points) == 3
    assert set(cells["detector"]) <= set(points[0].federation.detectors)


@pytest.mark.usefixtures("no_downloads")
@pytest.mark.parametrize("name", mark_exhaustive(sweeps.PARTS, QUICK_PARTS))
def test_arena_part_builds_all_points(name):
    overrides = {"data.name": "cifar10"} | sweeps.PARTS[name]()
    assert len(build_experiment(sweeps.BASE_CONFIG, overrides).points) == len(overrides["sweep"])


@pytest.mark.exhaustive
def test_paper_report_compares_finished_split_with_published_f1(tmp_path, blobs_file, monkeypatch):
    overrides = {
        "model.name": "mlp",
        "model.hidden": [8],
        "data.samples_per_client": 40,
        "data.test_samples": 50,
        "rounds": 2,
        "seeds": 1,
        "detectors": ["l2", {"name": "std", "label": "combined"}],  # `std` compiles much faster than `combined`.
    }
    arguments = ["A-10-4-1-L-1-1-0", f"--out={tmp_path}", f"--data=cifar10={blobs_file}", "--shard", "0", "3"]
    arguments += [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    monkeypatch.setattr("sys.argv", ["paper", *arguments])
    monkeypatch.setattr("frida_jax.configure", lambda: None)
    paper.main()
    summary = pd.read_csv(tmp_path / "cpu/summary.csv", index_col="detector")
    assert summary["split"].tolist() == ["IID", "IID"]
    assert f"| IID | 1 | {summary['f1']['l2']:.2f} (0.86) |" in (tmp_path / "cpu/tables.md").read_text()
