"""The global model's accuracy by round, with the curves of several sweep points overlaid in each panel."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from frida_jax.core.errors import make_unknown_name_error
from frida_jax.report import canvas
from frida_jax.report.cells import get_point_keys
from frida_jax.store.manifest import PointRecord, format_setting

AccuracyCurves = Mapping[int, Float[np.ndarray, "seeds rounds"]]  # By point index.

_PANELS_PER_FIGURE = 12


class Overlay(NamedTuple):
    """The points in one panel.

    Attributes:
        title: The swept values that they share.
        labels: By point index, the value in which they differ.
    """

    title: str
    labels: dict[int, str]


def select_overlay_key(point: PointRecord, key: str | None) -> str | None:
    """Return the swept key whose values share a panel, or None without a sweep.

    Args:
        point: Any point of the sweep.
        key: The user's choice. None selects `policy.name` if it is swept, and otherwise the last swept key.

    Raises:
        InputError: If `key` is not swept.
    """
    keys = get_point_keys(point)
    if key is None:
        return "policy.name" if "policy.name" in keys else next(reversed(keys), None)
    if key not in keys:
        raise make_unknown_name_error("swept key to overlay", key, keys)
    return key


def group_points(points: Sequence[PointRecord], key: str | None) -> list[Overlay]:
    """Return the groups of points that differ only in `key`. A group with more points than colors is split.

    Args:
        points: The sweep points to draw.
        key: What `select_overlay_key` returned.
    """
    groups: dict[str, dict[int, str]] = {}
    for index, point in enumerate(points):
        values = {name: format_setting(point.swept[name]) for name in get_point_keys(point)}
        title = ", ".join(f"{name}={value}" for name, value in values.items() if name != key)
        groups.setdefault(title, {})[index] = values[key] if key else ""
    return [
        Overlay(title, dict(batch))
        for title, labels in groups.items()
        for batch in itertools.batched(labels.items(), len(canvas.COLORS), strict=False)
    ]


def draw_accuracy_figures(
    points: Sequence[PointRecord], curves: AccuracyCurves, key: str | None
) -> list[canvas.RenderedFigure]:
    """Return the figures, all with the same y axis.

    Args:
        points: The sweep points to draw.
        curves: The accuracy of each point that has results, with NaN in the rounds without a test.
        key: What `select_overlay_key` returned.
    """
    overlays = group_points(points, key)
    labels = [label for overlay in overlays for label in canvas.format_labels(list(overlay.labels.values()))]
    size = canvas.PanelSize()
    if key:
        entry_width = canvas.LEGEND_HANDLE_WIDTH + canvas.estimate_text_width(labels)
        title_width = size.right_margin + canvas.estimate_text_width(canvas.format_labels([key]))
        size = size._replace(right_margin=max(entry_width, title_width))
    pages = list(itertools.batched(overlays, _PANELS_PER_FIGURE, strict=False))
    with canvas.use_report_style():
        figures = [canvas.make_panel_grid([overlay.title for overlay in page], size) for page in pages]
        panels = zip((axes for figure in figures for axes in figure.axes), overlays, strict=True)
        drawn_axes = [axes for axes, overlay in panels if _draw_overlay(axes, overlay, curves, key)]
        limits = np.clip([axes.get_ylim() for axes in drawn_axes], 0, 1)
        for axes in drawn_axes:
            axes.set_ylim(limits.min(), limits.max())
        return [canvas.render_figure(figure, "accuracy", index, len(pages)) for index, figure in enumerate(figures)]


def _draw_overlay(axes: Axes, overlay: Overlay, curves: AccuracyCurves, key: str | None) -> bool:
    """Draw one panel, and return whether it has a curve."""
    lines = {}
    labels = canvas.format_labels(list(overlay.labels.values()))
    for index, label, color in zip(overlay.labels, labels, canvas.COLORS, strict=False):
        if index in curves and not np.isnan(curves[index]).all():
            round_numbers = np.arange(curves[index].shape[1]) + 1
            lines[label] = canvas.draw_mean_with_band(axes, round_numbers, curves[index], {"color": color})
    if not lines:
        canvas.draw_placeholder(axes, "No results")
        return False
    canvas.label_round_axis(axes)
    axes.set_ylabel("Test accuracy")
    if key:
        (title,) = canvas.format_labels([key])
        axes.legend(lines.values(), lines, title=title, loc="upper left", bbox_to_anchor=(1, 1), borderaxespad=0)
    return True
