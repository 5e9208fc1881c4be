"""Expands a config's `sweep` into points.

A sweep is a grid, which maps keys to lists of values, or a list of named points.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from frida_jax.config.overrides import flatten_config, to_dotted_keys
from frida_jax.config.schema import MAX_POINTS
from frida_jax.config.validation import format_value
from frida_jax.core.errors import InputError

_NAME_COLUMN = "point"


class SweepPoint(NamedTuple):
    """One combination of swept values.

    Attributes:
        overrides: The values, under dotted keys.
        name: The name of a named point, or None for a point of a grid.
    """

    overrides: dict[str, Any]
    name: str | None = None

    @property
    def columns(self) -> dict[str, Any]:
        """The values that label the point's results: any name under "point", then `overrides`."""
        return self.overrides if self.name is None else {_NAME_COLUMN: self.name} | self.overrides


def expand_sweep(sweep: Any) -> list[SweepPoint]:
    """Return the points of a sweep. A config without a sweep has one point.

    Args:
        sweep: The config's value for `sweep`.

    Raises:
        InputError: If `sweep` has neither form, has too many points, or has a key that cannot be swept.
    """
    if not sweep:
        return [SweepPoint({})]
    if isinstance(sweep, dict):
        points = _expand_grid(flatten_config(sweep))
    elif _is_named_point_list(sweep):
        _check_point_count(len(sweep))
        points = [_make_named_point(entry) for entry in sweep]
    else:
        raise InputError(
            f"sweep must be a mapping from keys to lists, or a list of objects with a name, got {format_value(sweep)}"
        )
    for point in points:
        for key in point.overrides:
            if key == _NAME_COLUMN or key.partition(".")[0] in ("seeds", "sweep"):
                raise InputError(f"{key} cannot be swept. To run more seeds, set seeds to their count.")
    return points


def list_swept_keys(points: Iterable[SweepPoint]) -> list[str]:
    """Return the keys of all points' `columns`, in order of first appearance.

    Args:
        points: The points of a sweep.
    """
    return list(dict.fromkeys(key for point in points for key in point.columns))


def pin_sweep_keys(sweep: Any, overrides: Mapping[str, Any]) -> Any:
    """Return `sweep` with each overridden key fixed at its new value, which the sweep would otherwise replace.

    Args:
        sweep: The config's value for `sweep`. An invalid one is returned unchanged, for `expand_sweep` to refuse.
        overrides: New values under plain or dotted keys.
    """
    pinned = to_dotted_keys(overrides)
    if isinstance(sweep, dict):
        return {key: [pinned[key]] if key in pinned else values for key, values in flatten_config(sweep).items()}
    if not _is_named_point_list(sweep):
        return sweep
    return [{key: pinned.get(key, value) for key, value in flatten_config(entry).items()} for entry in sweep]


def _expand_grid(grid: Mapping[str, Any]) -> list[SweepPoint]:
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"sweep.{key} must be a list of at least one value, got {format_value(values)}")
    _check_point_count(math.prod(map(len, grid.values())))
    return [SweepPoint(dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())]


def _make_named_point(entry: Mapping[str, Any]) -> SweepPoint:
    overrides = {key: value for key, value in entry.items() if key != "name"}
    return SweepPoint(flatten_config(overrides), entry["name"])


def _is_named_point_list(sweep: Any) -> bool:
    return isinstance(sweep, list) and all(
        isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in sweep
    )


def _check_point_count(point_count: int) -> None:
    if point_count > MAX_POINTS:
        raise InputError(f"sweep must have at most {MAX_POINTS:,} points, got {point_count:,}")
