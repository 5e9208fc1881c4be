"""Keys for caches on disk, built from a value's types and fields.

A `repr` is no such key: it may omit a field, abbreviate an array, or contain an address or the order of a set.
"""

import dataclasses
import enum
import json
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import NamedSharding


class UnsupportedKeyError(TypeError):
    """A value has no encoding that is both complete and the same in every process."""


def make_cache_key(value: object) -> str:
    """Return a string that is the same in every process, and differs for values of different types or contents.

    Args:
        value: Any nesting of scalars, containers, dataclasses, enums, importable classes, dtypes, pytree structures,
            `jax.ShapeDtypeStruct`s, named shardings and devices. A class is identified by its name, and a device by
            its platform and kind.

    Raises:
        UnsupportedKeyError: If `value` contains anything else, such as a function or an array.
    """
    return json.dumps(_encode_value(value))


def _encode_value(value: object) -> object:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, type):
        return {"class": _get_import_name(value)}
    return [_get_import_name(type(value)), *map(_encode_value, _list_components(value))]


def _get_import_name(value_type: type) -> str:
    if "<locals>" in value_type.__qualname__:
        raise UnsupportedKeyError(f"the local class {value_type.__qualname__} has no unique name")
    return f"{value_type.__module__}:{value_type.__qualname__}"


def _list_components(value: object) -> list[object]:
    """Return all that distinguishes `value` from other instances of its type."""
    match value:
        case enum.Enum():
            return [value.value]
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return [sorted(map(make_cache_key, value))]
        case Mapping():
            return list(value.items())
        case np.number() | np.bool_():
            return [value.tobytes().hex()]
        case np.dtype() if value.fields is None:
            return [value.name]
        case jax.tree_util.PyTreeDef():
            return [value.node_data(), value.children()]
        case jax.ShapeDtypeStruct():
            return [value.shape, value.dtype, value.weak_type, value.sharding]
        case NamedSharding(mesh=jax.sharding.Mesh() as mesh):
            return [mesh.axis_names, mesh.axis_types, mesh.devices.tolist(), tuple(value.spec), value.memory_kind]
        case jax.Device():
            return [value.platform, value.device_kind]
        case _ if dataclasses.is_dataclass(value):
            return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    raise UnsupportedKeyError(f"a cache key cannot contain a value of type {type(value).__qualname__}")
