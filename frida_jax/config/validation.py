"""Validates a config's values against the annotations and bounds of a dataclass."""

import contextlib
import dataclasses
import json
import math
import numbers
import operator
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from frida_jax.core.errors import InputError, make_unknown_name_error
from frida_jax.core.strings import truncate


class _Comparison(NamedTuple):
    symbol: str
    holds: Callable[[Any, Any], bool]


_COMPARISONS = {
    "above": _Comparison(">", operator.gt),
    "at_least": _Comparison(">=", operator.ge),
    "below": _Comparison("<", operator.lt),
    "at_most": _Comparison("<=", operator.le),
}
_TYPE_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "a string", type(None): "null"}
_SEQUENCE_TYPES = (tuple, list, Sequence)
_MAX_FLOAT32 = 3.4e38
_MAX_EXACT_INTEGER = 2**53  # From here on, a float has lost the last digits of the integer that was meant.


def get_option_fields(cls: Any) -> dict[str, dataclasses.Field]:
    """Return the fields that a config may set, by name.

    Args:
        cls: A dataclass, or an instance of one. The `parent` and `name` that Flax adds to a module are omitted.
    """
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    if "parent" in fields:
        return {name: field for name, field in fields.items() if name not in ("parent", "name")}
    return fields


def validate_options(
    cls: type, values: Mapping[str, Any], prefix: str, ignored_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the values for a dataclass's fields, converted to the fields' types.

    Args:
        cls: The dataclass. Its fields may have bounds, as `frida_jax.option` declares them.
        values: Values by field name.
        prefix: What the keys start with in error messages, such as "train.".
        ignored_keys: The keys that `values` may have although they are not fields.

    Raises:
        InputError: If a key is unknown, or a value has the wrong type or is out of bounds.
    """
    fields = get_option_fields(cls)
    annotations = {name: field.type for name, field in fields.items()}
    with contextlib.suppress(NameError):  # A user's class may name types that exist only for the type checker.
        annotations |= typing.get_type_hints(cls)
    options = {}
    for name, value in values.items():
        if name in fields:
            bounds = fields[name].metadata.get("bounds", {})
            options[name] = _validate_value(prefix + name, value, annotations[name], bounds)
        elif name not in ignored_keys:
            known_keys = [prefix + key for key in dict.fromkeys([*ignored_keys, *fields])]
            raise make_unknown_name_error("key", f"{prefix}{name}", known_keys)
    return options


def build_settings[T](cls: type[T], values: Mapping[str, Any], prefix: str) -> T:
    """Return an instance of a settings class, from values that `validate_options` accepts.

    Args:
        cls: The dataclass.
        values: Values by field name. The other fields have their defaults.
        prefix: What the keys start with in error messages, such as "train.".
    """
    return cls(**validate_options(cls, values, prefix))


def broadcast_setting(value: Any, key: str, count: int, count_key: str) -> tuple[Any, ...]:
    """Return `count` values from a setting that is one value for all items, or a tuple with one per item.

    Args:
        value: The validated setting.
        key: Its config key, for the error message.
        count: The number of items.
        count_key: The config key that gives `count`, for the error message.

    Raises:
        InputError: If `value` is a tuple of another length.
    """
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise InputError(f"{key} must be one value or a list of length {count_key} ({count}), got {len(value)} values")
    return value


def format_value(value: Any) -> str:
    """Return `value` as JSON, truncated for an error message.

    Args:
        value: Any value. An object that JSON cannot represent is shown by its `repr`.
    """
    return truncate(json.dumps(value, default=repr, ensure_ascii=False))


def _validate_value(key: str, value: Any, annotation: Any, bounds: Mapping[str, float]) -> Any:
    bounds = dict(bounds)
    max_length = bounds.pop("longest", math.inf)
    if isinstance(value, list | tuple) and len(value) > max_length:
        raise InputError(f"{key} must have at most {max_length:,} values, got {len(value):,}")
    with contextlib.suppress(ValueError, OverflowError):
        return _convert_value(value, annotation, bounds)
    raise InputError(f"{key} must be {_describe_type(annotation, bounds)}, got {format_value(value)}")


def _convert_value(value: Any, annotation: Any, bounds: Mapping[str, float]) -> Any:
    """Return `value` in the type `annotation`, or raise `ValueError`. Lists become tuples."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Union:
        for member in arguments:
            with contextlib.suppress(ValueError):
                return _convert_value(value, member, bounds)
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin in _SEQUENCE_TYPES:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert_value(item, _get_item_type(arguments), bounds) for item in items)
    elif annotation in (int, float):
        has_type = _is_number(value) if annotation is float else _is_integer(value)
        if has_type and all(_COMPARISONS[name].holds(value, bound) for name, bound in bounds.items()):
            return annotation(value)
    elif annotation not in _TYPE_NAMES:  # Other annotations are not checked.
        return tuple(value) if isinstance(value, list) else value
    elif isinstance(value, annotation):
        return value
    raise ValueError


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(float(value)) < _MAX_FLOAT32


def _is_integer(value: Any) -> bool:
    if not _is_number(value):
        return False
    return isinstance(value, numbers.Integral) or (value == math.floor(value) and abs(value) < _MAX_EXACT_INTEGER)


def _get_item_type(type_arguments: tuple[Any, ...]) -> Any:
    item_types = set(type_arguments) - {...}
    return item_types.pop() if len(item_types) == 1 else Any


def _describe_type(annotation: Any, bounds: Mapping[str, float]) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Union:
        return ", or ".join(_describe_type(member, bounds) for member in arguments)
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin in _SEQUENCE_TYPES:
        return f"a list in which every item is {_describe_type(_get_item_type(arguments), bounds)}"
    type_name = _TYPE_NAMES.get(annotation, "any value")
    if not bounds or annotation not in (int, float):
        return type_name
    conditions = " and ".join(f"{_COMPARISONS[name].symbol} {bound:,}" for name, bound in bounds.items())
    return f"{type_name} {conditions}"
