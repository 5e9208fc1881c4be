"""Compares the measured F1 scores with the paper's."""

import pandas as pd

from experiments.paper.settings import SCALES, load_published_cells


def join_published_cells(summary: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each of the paper's cells that has been run, with `combined` on the same runs."""
    cells = load_published_cells()
    cells["setting"] = [setting.name for setting in cells["setting"]]
    combined = summary[summary["detector"] == "combined"].set_index(["setting", "split"])["f1"]
    return cells.merge(summary).join(combined.rename("combined"), on=["setting", "split"])


def format_markdown(cells: pd.DataFrame, scale: str) -> str:
    lines = [
        "# F1: ours, and the paper's in brackets\n",
        "A setting is model, CIFAR labels, clients, free-riders, attack, noise scale, noise decay and canary epochs.",
        f"Ours are at the `{scale}` scale, which changes: {SCALES[scale] or 'nothing'}.",
        "Each setting's `config.json` has its data set, and any further changes.",
    ]
    for name, table in cells.groupby("table"):
        detectors = list(dict.fromkeys(table["detector"]))
        lines += [f"\n## Table {name}\n", _format_row("Setting", "Split", "Seeds", *detectors, "combined")]
        lines.append(_format_row("---", "---", *["--:"] * (len(detectors) + 2)))
        for keys, rows in table.groupby(["setting", "split", "seeds"], sort=False):
            texts = {cell.detector: f"{_format_f1(cell.f1, 2)} ({cell.paper:.2f})" for cell in rows.itertuples()}
            lines.append(_format_row(*keys, *map(texts.get, detectors), _format_f1(rows["combined"].iloc[0], 3)))
    return "\n".join(lines) + "\n"


def _format_f1(f1: float, digit_count: int) -> str:
    return "diverged" if pd.isna(f1) else f"{f1:.{digit_count}f}"


def _format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
