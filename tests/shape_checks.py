"""Checks the package's jaxtyping annotations against the shapes and dtypes that its functions get and return.

Only shapes and dtypes are checked, so a NumPy array may stand for a JAX array. `sys.monitoring` needs no wrapper, and
so leaves the functions, and JAX's caches of them, as they are.
"""

import gc
import importlib
import sys
import threading
import types
import typing
from annotationlib import Format, get_annotations
from pathlib import Path

from jaxtyping import AbstractArray, jaxtyped

import frida_jax

_ROOT = Path(frida_jax.__file__).parent
_TOOL_ID = 4
_annotations_by_code = {}
_calls = threading.local()


def enable_shape_checks():
    for path in _ROOT.rglob("*.py"):
        if "import jax" in (source := path.read_text()) or "jaxtyping" in source:
            importlib.import_module(".".join(path.relative_to(_ROOT.parent).with_suffix("").parts))
    events = sys.monitoring.events
    sys.monitoring.use_tool_id(_TOOL_ID, "shape checks")
    sys.monitoring.register_callback(_TOOL_ID, events.PY_START, _record_arguments)
    sys.monitoring.register_callback(_TOOL_ID, events.PY_RETURN, _check_call)
    for function in gc.get_objects():
        if type(function) is types.FunctionType and function.__code__.co_filename.startswith(str(_ROOT)):
            watch_function(function)


def watch_function(function):
    annotations = get_annotations(function, format=Format.FORWARDREF)
    shaped = {name: shape_type for name, value in annotations.items() if (shape_type := _to_shape_annotation(value))}
    if shaped:
        _annotations_by_code[function.__code__] = shaped
        events = sys.monitoring.events.PY_START | sys.monitoring.events.PY_RETURN
        sys.monitoring.set_local_events(_TOOL_ID, function.__code__, events)


def _to_shape_annotation(annotation):
    if isinstance(annotation, typing.TypeAliasType):
        return _to_shape_annotation(annotation.__value__)
    if typing.get_origin(annotation) is typing.Union:  # Also what `Float[ArrayLike, ...]` expands to.
        return next(filter(None, map(_to_shape_annotation, typing.get_args(annotation))), None)
    if isinstance(annotation, type) and issubclass(annotation, AbstractArray):
        return annotation.dtype[typing.Any, annotation.dim_str]
    return None


def _record_arguments(code, offset):
    frame = sys._getframe(1)
    vars(_calls)[id(frame)] = {name: frame.f_locals.get(name) for name in _annotations_by_code[code]}


def _check_call(code, offset, result):
    values = vars(_calls).pop(id(sys._getframe(1)), {}) | {"return": result}
    with jaxtyped("context"):
        for name, annotation in _annotations_by_code[code].items():
            if hasattr(value := values.get(name), "shape") and not isinstance(value, annotation):
                shapes = {name: getattr(value, "shape", None) for name, value in values.items()}
                raise TypeError(f"{code.co_qualname}: {name} must be {annotation}, got {value.dtype} in {shapes}")
