"""The paper's result figures. Each is a row of panels, and each panel has curves over the rounds."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from experiments.paper.results import SettingResults
from experiments.paper.settings import CONVERGENCE_SETTINGS, FRIDA_DETECTORS, SPLITS, Setting

_IS_FREE_RIDER = {"honest": False, "free-rider": True}
_OVERVIEW_DETECTORS = ("combined", *FRIDA_DETECTORS, "l2")
_MAX_PLOTTED_VALUE = 1_000  # Only a diverged run exceeds it.
_NOISE_SETTINGS = [Setting(clients=8, noise_scale=scale, noise_decay=decay) for scale in (1, 10) for decay in (1, 0)]


class Curve(NamedTuple):
    setting: Setting
    frame_name: str  # An attribute of `Results`.
    reduce_by_round: Callable[[pd.DataFrame], pd.Series]
    split: str = "IID"


def _make_accuracy_curve(setting: Setting, split: str = "IID") -> Curve:
    return Curve(setting, "rounds", lambda rows: rows.groupby("round")["accuracy"].mean(), split)


def _make_mean_curve(setting: Setting, detector: str, role: str, column: str = "score", split: str = "IID") -> Curve:
    def reduce_by_round(rows: pd.DataFrame) -> pd.Series:
        mask = (rows["detector"] == detector) & (rows["free_rider"] == _IS_FREE_RIDER[role])
        return rows[mask].groupby("round")[column].mean()

    return Curve(setting, "detections", reduce_by_round, split)


def _make_f1_curve(setting: Setting, detector: str, split: str) -> Curve:
    def reduce_by_round(rows: pd.DataFrame) -> pd.Series:
        rows = rows[rows["detector"] == detector]
        rows = rows.assign(true_positive=rows["flagged"] & rows["free_rider"])
        counts = rows.groupby(["round", "seed"])[["true_positive", "flagged", "free_rider"]].sum()
        return (2 * counts["true_positive"] / (counts["flagged"] + counts["free_rider"])).groupby("round").mean()

    return Curve(setting, "detections", reduce_by_round, split)


FIGURES: dict[str, dict[str, dict[str, Curve]]] = {
    "1": {
        "Accuracy, 10 clients": {
            f"{setting.free_riders} free-riders": _make_accuracy_curve(setting, "Dirichlet 1.0")
            for setting in CONVERGENCE_SETTINGS
        }
    },
    "3": {
        "Canary loss": {
            f"honest, {count} epochs": _make_mean_curve(Setting(canary_epochs=count), "loss", "honest")
            for count in (1, 3, 5)
        }
        | {"free-rider": _make_mean_curve(Setting(), "loss", "free-rider")},
        **{
            f"Mean cosine, {role}": {
                name: _make_mean_curve(Setting(), name, role) for name in ("members", "non_members")
            }
            for role in _IS_FREE_RIDER
        },
    },
    "4": {
        "Accuracy": {
            f"{count} canary epochs": _make_accuracy_curve(Setting(canary_epochs=count)) for count in (0, 1, 3, 5)
        }
    },
    "5": {
        name: {role: _make_mean_curve(Setting(), name, role) for role in _IS_FREE_RIDER}
        for name in ("consistency", "diversity")
    },
    "6": {
        f"F1 of {name}": {split: _make_f1_curve(Setting(), name, split) for split in SPLITS}
        for name in (*FRIDA_DETECTORS, *(f"{name}_vote" for name in FRIDA_DETECTORS))
    },
    "7": {
        f"Accuracy, {data}, 8 clients": {
            split: _make_accuracy_curve(Setting(data=data, clients=8), split) for split in SPLITS
        }
        for data in ("cifar10", "cifar100")
    },
    "8": {
        f"Honest clients flagged, {count} free-riding": {
            name: _make_mean_curve(Setting(free_riders=count), name, "honest", column="flagged")
            for name in ("loss", "loss_server", "combined")
        }
        for count in (0, 1)
    },
    "9": {
        f"The free-rider's {name}": {
            f"scale {setting.noise_scale}, decay {setting.noise_decay}": _make_mean_curve(setting, name, "free-rider")
            for setting in _NOISE_SETTINGS
        }
        for name in ("loss", "consistency", "diversity")
    },
    "overview": {  # Not the paper's.
        **{
            f"F1, {count} of 8 free-riding": {
                name: _make_f1_curve(Setting(clients=8, free_riders=count), name, "Dirichlet 1.0")
                for name in _OVERVIEW_DETECTORS
            }
            for count in (1, 4)
        },
        "Honest clients flagged, 0 of 4 free-riding": {
            name: _make_mean_curve(Setting(free_riders=0), name, "honest", column="flagged", split="Dirichlet 1.0")
            for name in _OVERVIEW_DETECTORS
        },
    },
}


def list_settings(figure_name: str) -> list[Setting]:
    return [curve.setting for curves in FIGURES[figure_name].values() for curve in curves.values()]


def draw_figure(figure_name: str, results: SettingResults, path: Path) -> None:
    panels = FIGURES[figure_name]
    column_count = min(len(panels), 4)
    row_count = math.ceil(len(panels) / column_count)
    has_shared_legend = len({tuple(curves) for curves in panels.values()}) == 1
    figure = Figure((3.4 * column_count + 1.4, 2.7 * row_count), layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes, (title, curves) in zip(grid.flat, panels.items(), strict=True):
        for label, curve in curves.items():
            frame = results.load_frame(curve.setting, curve.frame_name)
            style = {"color": "black", "linewidth": 2.5, "zorder": 3} if label == "combined" else {"linewidth": 1.2}
            values = curve.reduce_by_round(frame[frame["split"] == curve.split])
            axes.plot(values.where(values < _MAX_PLOTTED_VALUE), label=label, **style)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("Round")
        if not has_shared_legend:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.25), ncols=2, fontsize=8, frameon=False)
    if has_shared_legend:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize=9, frameon=False)
    figure.savefig(path, dpi=80)
