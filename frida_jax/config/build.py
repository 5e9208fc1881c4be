"""Builds an experiment from a config, and refuses a config that cannot run."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from frida_jax.config import user_code
from frida_jax.config.loader import Config, ConfigSource, read_config, to_json_types
from frida_jax.config.overrides import apply_overrides
from frida_jax.config.point_builder import PointBuilder, PointSpecification
from frida_jax.config.references import ConfigTemplate, store_dependent_values
from frida_jax.config.schema import MAX_RUNS, Settings
from frida_jax.config.sweep import expand_sweep, list_swept_keys, pin_sweep_keys
from frida_jax.config.unused_options import remove_unused_options
from frida_jax.core.errors import InputError
from frida_jax.core.precision import disable_x64
from frida_jax.sweep.experiment import Experiment, Point


@disable_x64
@user_code.open_session()
def build_experiment(
    source: ConfigSource = None, overrides: Mapping[str, Any] | None = None, device: jax.Device | None = None
) -> Experiment:
    """Return the experiment that a config describes, with its data loaded and all its settings validated.

    Args:
        source: A config, the path of a config file, or None for the defaults.
        overrides: New values under plain or dotted keys. They also replace the values that the sweep gives a key.
        device: The device for which to plan the execution, by default the first local one.

    Raises:
        InputError: If the config, a file that it names or a user-defined component is invalid.
    """
    overrides = overrides or {}
    template = ConfigTemplate(read_config(source), overrides)
    config = template.resolve()
    config["sweep"] = pin_sweep_keys(config["sweep"], overrides)

    # All points are validated before any data is loaded.
    sweep_points = expand_sweep(config["sweep"])
    dependent_values = template.list_dependent_values(sweep_points)
    specifications = []
    for sweep_point, dependent in zip(sweep_points, dependent_values, strict=True):
        point_config = apply_overrides(config | {"sweep": {}}, dependent | sweep_point.overrides)
        specifications.append(PointSpecification(sweep_point, point_config, Settings.from_config(point_config)))
    _check_run_count(specifications)

    builder = PointBuilder(list_swept_keys(sweep_points), device)
    resolved_points = [builder.build_point(specification) for specification in specifications]
    config = remove_unused_options(config, overrides, resolved_points)
    points = [resolved.point for resolved in resolved_points]
    _check_unique_titles(points)

    resolved_config = _merge_point_configs([resolved.config for resolved in resolved_points], fallback=config)
    resolved_config["sweep"] = config["sweep"]
    resolved_config["execution"]["trust_user_code"] = False  # It applies to one command only.
    return Experiment(points, to_json_types(store_dependent_values(resolved_config, sweep_points, dependent_values)))


def _check_run_count(specifications: Sequence[PointSpecification]) -> None:
    run_count = sum(specification.settings.size.seeds for specification in specifications)
    if run_count > MAX_RUNS:
        raise InputError(f"sweep must have at most {MAX_RUNS:,} runs, got {run_count:,} runs")


def _check_unique_titles(points: Sequence[Point]) -> None:
    for title, count in collections.Counter(point.record.title for point in points).items():
        if count > 1:
            raise InputError(f"sweep points must be distinct, got {title} for {count:,} points")


def _merge_point_configs(point_configs: Sequence[Config], fallback: Config) -> Config:
    """Return the values on which all `point_configs` agree, and the values of `fallback` for the other keys."""
    merged = {}
    for key in point_configs[0] | fallback:
        values = [config[key] for config in point_configs if key in config]
        is_in_all_points = len(values) == len(point_configs)
        if is_in_all_points and all(isinstance(value, dict) for value in values):
            merged[key] = _merge_point_configs(values, fallback.get(key, {}))
        elif is_in_all_points and all(value == values[0] for value in values):
            merged[key] = values[0]
        elif key in fallback:
            merged[key] = fallback[key]
    return merged
