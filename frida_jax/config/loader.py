"""Parses config files and command-line values into built-in types."""

import ast
import contextlib
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict, FieldReference

from frida_jax.config.user_code import get_import_name, run_file
from frida_jax.core.errors import InputError, error_context

type Config = dict[str, Any]
type ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | ConfigDict | None

_MAX_BYTES = 16 * 2**20
# The YAML parser is written in Python, and an alias can repeat any amount of content.
_MAX_YAML_BYTES = 2**20
_MAX_YAML_NODES = 1_000_000


def read_config(source: ConfigSource) -> Config:
    """Return a copy of a config in built-in types, with any `FieldReference` unresolved.

    Args:
        source: A mapping, or the path of a JSON, YAML, TOML or Python file. `file.py:argument` passes the argument to
            the file's `get_config`. None is an empty config.

    Raises:
        InputError: If the file is missing, too large or invalid, or the config is not a mapping.
    """
    if isinstance(source, str | os.PathLike):
        with error_context(f"config {os.fspath(source)}"):
            path, arguments = split_config_path(source)
            return _to_config(_read_file(path, arguments))
    return _to_config({} if source is None else source)


def split_config_path(source: str | os.PathLike[str]) -> tuple[Path, list[str]]:
    """Return a config file's path, and the arguments for its `get_config`.

    Args:
        source: A path, which has no arguments, or `file.py:argument`, which has one.
    """
    if match := re.fullmatch(r"(.*?\.py):(.*)", os.fspath(source), re.DOTALL):
        return Path(match[1]).expanduser(), [match[2]]
    return Path(source).expanduser(), []


def parse_values(texts: Mapping[str, str]) -> dict[str, Any]:
    """Return command-line overrides with `parse_value` applied to each value.

    Args:
        texts: The unparsed values, by key.
    """
    return {key: parse_value(text) for key, text in texts.items()}


def parse_value(text: str) -> Any:
    """Parse a command-line value as JSON, else as a number or Python literal, else as a string.

    Args:
        text: The value as the shell passed it. The strings in a flat list need no quotes.
    """
    for parse in (json.loads, float, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return to_builtin_types(parse(text))
    if text[:1] + text[-1:] in ("[]", "()"):  # What a shell leaves of ["lin", "zero"].
        return [parse_value(item.strip(" '")) for item in text[1:-1].rstrip(", ").split(",")]
    return text


def to_builtin_types(value: Any) -> Any:
    """Return a copy of `value` in which containers are dicts and lists, numbers are Python's, and paths are strings.

    Args:
        value: A config, or a part of one. Other objects in it, such as components and references, are not copied.
    """
    if isinstance(value, ConfigDict):
        value = dict(value.items(preserve_field_references=True))
    if isinstance(value, Mapping):
        return {str(key): to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_builtin_types(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, FieldReference) and issubclass(value.get_type(), ConfigDict | Mapping):
        return to_builtin_types(value.get())
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def to_json_types(value: Any) -> Any:
    """Return `value` as it is read back from JSON, with each component or function replaced by its import name.

    Args:
        value: A config, or a part of one.
    """
    return json.loads(json.dumps(value, default=get_import_name))


def _read_file(path: Path, arguments: list[str]) -> Any:
    if not path.is_file():
        raise InputError(f"there is no file {path.absolute()}")
    parse = _PARSERS.get(path.suffix.lower(), _parse_json)
    max_bytes = _MAX_YAML_BYTES if parse is _parse_yaml else _MAX_BYTES
    if (size := path.stat().st_size) > max_bytes:
        raise InputError(f"the file must have at most {max_bytes:,} bytes, got {size:,}")
    if path.suffix.lower() != ".py":
        return parse(path)
    module = run_file(path)
    if not hasattr(module, "get_config"):
        raise InputError("a Python config must define get_config()")
    return module.get_config(*arguments)


def _parse_json(path: Path) -> Any:
    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = {}
        for key, value in pairs:
            if key in result:
                raise InputError(f"keys must be unique, got {key!r} twice")
            result[key] = value
        return result

    return json.loads(path.read_bytes(), object_pairs_hook=make_object)


def _parse_yaml(path: Path) -> Any:
    from ruamel.yaml import YAML, YAMLError  # Other formats need not wait for the import.

    try:
        config = YAML(typ="safe", pure=True).load(path.read_bytes())
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f" in line {mark.line + 1}" if mark else ""
        raise InputError(f"invalid YAML{location}: {getattr(error, 'problem', error)}") from error
    _check_node_count(config)
    return config


def _check_node_count(root: Any) -> None:
    stack = [root]
    node_count = 0
    while stack:
        node_count += 1
        if node_count > _MAX_YAML_NODES:
            raise InputError(f"the YAML aliases expand to more than {_MAX_YAML_NODES:,} values")
        node = stack.pop()
        if isinstance(node, dict):
            stack.extend(node.values())
        elif isinstance(node, list):
            stack.extend(node)


def _parse_toml(path: Path) -> Any:
    def restore_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restore_nulls(item) for key, item in value.items()}
        if isinstance(value, list):
            return [restore_nulls(item) for item in value]
        return None if value == "null" else value  # TOML has no null.

    if not (config := tomllib.loads(path.read_text("utf-8-sig"))):
        raise InputError("the TOML file has no keys")
    return restore_nulls(config)


_PARSERS: dict[str, Callable[[Path], Any]] = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".toml": _parse_toml}


def _to_config(value: Any) -> Config:
    if not isinstance(value, Mapping | ConfigDict):
        raise InputError(f"expected a mapping of keys, such as a JSON object or ConfigDict, got {type(value).__name__}")
    return to_builtin_types(value)
