"""The arena as one figure."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def draw_arena(worst_scores: pd.DataFrame, path: Path) -> None:
    """Save heatmaps of F1 and the false-positive rate. Darker cells are worse."""
    fpr = worst_scores["fpr"]
    detectors = fpr.columns
    has_attack = worst_scores["f1"].notna().any(axis=1)
    f1 = worst_scores["f1"].loc[has_attack, detectors]
    figure = Figure((0.52 * len(detectors) + 2, 0.18 * (len(f1) + len(fpr)) + 2.2), layout="constrained")
    fpr_rows = pd.concat([fpr[~has_attack], fpr[has_attack].mean().to_frame("Beside the attacks, mean").T])
    f1_axes, fpr_axes = figure.subplots(2, height_ratios=[len(f1), len(fpr_rows)])
    _draw_heatmap(f1_axes, f1, shades=1 - f1, title="F1 against 2 free-riders in 8")
    _draw_heatmap(fpr_axes, fpr_rows, shades=np.sqrt(fpr_rows), title="Fraction of honest client-rounds flagged")
    f1_axes.xaxis.tick_top()
    f1_axes.set_xticks(range(len(detectors)), detectors, rotation=40, ha="left", rotation_mode="anchor", fontsize=9)
    figure.savefig(path, dpi=100)


def _draw_heatmap(axes: Axes, values: pd.DataFrame, shades: pd.DataFrame, title: str) -> None:
    axes.imshow(shades, "Oranges", vmin=0, vmax=1.25, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        text = "–" if np.isnan(value) else f"{value:.2f}"
        axes.text(column, row, text, ha="center", va="center", fontsize=8)
    axes.set_yticks(range(len(values)), values.index, fontsize=9)
    axes.set_xticks([])
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
