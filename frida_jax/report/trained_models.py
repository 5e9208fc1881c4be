"""Loads the global model of a finished run."""

from collections.abc import Mapping, Sequence
from typing import Any

from frida_jax.config.loader import to_builtin_types, to_json_types
from frida_jax.config.overrides import to_dotted_keys
from frida_jax.core.errors import InputError, error_context, make_unknown_name_error
from frida_jax.models.fine_tuning import unflatten_variables
from frida_jax.store.checkpoints import RunFiles
from frida_jax.store.manifest import PointRecord, format_setting
from frida_jax.store.model_files import complete_variables
from frida_jax.store.run_results import get_run_name
from frida_jax.store.tables import Tables

_MAX_LISTED_POINTS = 5


def load_trained_model(tables: Tables, seed: int, swept_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's last global model as the module's variables, with any adapters merged into their kernels.

    Args:
        tables: The tables of the result directory.
        seed: The run's seed.
        swept_values: Values of swept keys, which must select one point.

    Raises:
        InputError: If there is no such run, it is unfinished, or its model is missing or damaged.
    """
    point = _select_point(tables.manifest.points, swept_values)
    seeds = point.seed_range
    if seed not in seeds:
        raise InputError(f"seed must be an integer from {seeds[0]} to {seeds[-1]}, got {seed!r}")
    seed = int(seed)
    with error_context(f"cannot load the model of {point.title or 'the run'} with seed {seed}"):
        if (round_count := tables.count_written_rounds(point, seed)) < point.rounds:
            raise InputError(f"the run has finished {round_count} of {point.rounds} rounds")
        try:
            arrays = RunFiles(tables.directory, get_run_name(point, seed)).load_model(point.rounds)
        except FileNotFoundError as error:
            raise InputError(
                f"{tables.directory.path / 'models'} has no file for it. "
                "None is written if execution.keep_checkpoints is false, or by release 0.1.0"
            ) from error
        return unflatten_variables(complete_variables(arrays, tables.directory.path))


def _select_point(points: Sequence[PointRecord], swept_values: Mapping[str, Any]) -> PointRecord:
    swept_keys = list(points[0].swept)
    expected: dict[str, Any] = {}
    for key, value in to_builtin_types(swept_values).items():
        expected |= to_json_types({key: value} if key in swept_keys else to_dotted_keys({key: value}))
    for key in expected:
        if key not in swept_keys:
            raise make_unknown_name_error("swept key", key, swept_keys)
    matches = [point for point in points if expected.items() <= point.swept.items()]
    if len(matches) != 1:
        titles = "; ".join(point.title for point in (matches or points)[:_MAX_LISTED_POINTS])
        raise InputError(
            f"the swept values must select 1 point, got {len(matches):,} for {format_setting(expected)}. "
            f"Points include: {titles}"
        )
    return matches[0]
