"""Imports a user's classes and functions by name, and names them."""

import ast
import contextlib
import functools
import hashlib
import importlib
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frida_jax.core.errors import InputError, make_unknown_name_error
from frida_jax.core.source_paths import is_user_file

_MODULE_PREFIX = "frida_jax_user_"

# The files that the open session has run, or None outside a session.
_executed_files: dict[Path, types.ModuleType] | None = None
# Each directory that was added to `sys.path`, with the names that `sys.modules` had then. It stays until the next
# session, since a function may import when it is traced.
_added_directories: dict[Path, set[str]] = {}


@contextlib.contextmanager
def open_session() -> Iterator[None]:
    """Run each user's file at most once within the context, from its current source.

    Modules that an earlier session imported from such a file's directory are imported again. Sessions may be nested.

    Raises:
        InputError: If a file imports a module from its directory, and gets another module of that name.
    """
    global _executed_files
    if _executed_files is not None:
        yield
        return
    _unload_added_directories()
    _executed_files = {}
    try:
        yield
        sibling_files: dict[str, Path] = {}
        for path in _executed_files:
            _check_sibling_imports(path, path.parent, sibling_files)
    finally:
        _executed_files = None


def import_object(name: str) -> Any:
    """Import and return a user-defined object.

    Args:
        name: `package.module:Name` or `file.py:Name`. `Name` may be dotted, and a package may be in the working
            directory.

    Raises:
        InputError: If the file or the attribute does not exist.
    """
    location, _, attribute = name.rpartition(":")
    if location.endswith(".py"):
        result: Any = run_file(Path(location).expanduser())
    else:
        _add_to_path(Path.cwd())
        result = importlib.import_module(location)
    for part in attribute.split("."):
        if not hasattr(result, part):
            public_names = [key for key in vars(result) if not key.startswith("_")]
            raise make_unknown_name_error("name", part, public_names)
        result = getattr(result, part)
    return result


def make_absolute_name(name: str) -> str:
    """Return an import name that does not depend on the working directory.

    Args:
        name: `file.py:Name`, whose path is made absolute, or any other name, which is returned unchanged.
    """
    location, _, attribute = name.rpartition(":")
    return f"{Path(location).expanduser().absolute()}:{attribute}" if location.endswith(".py") else name


def get_import_name(value: Any) -> str:
    """Return the name that `import_object` resolves to `value`, provided that it is at the top level of its file.

    Args:
        value: A class or function. An instance stands for its class, and a `functools.partial` for its function.
    """
    value = value.func if isinstance(value, functools.partial) else value
    value = value if hasattr(value, "__qualname__") else type(value)
    location = value.__module__
    if location == "__main__" or location.startswith(_MODULE_PREFIX):
        location = getattr(sys.modules[location], "__file__", location)
    return f"{location}:{value.__qualname__}"


def run_file(path: Path) -> types.ModuleType:
    """Run a Python file, at most once in a session, and return it as a module.

    Args:
        path: The file. It may import the modules in its directory.

    Raises:
        InputError: If the file does not exist.
    """
    if not path.is_file():
        raise InputError(f"there is no file {path.absolute()}")
    path = path.absolute()
    executed_files = {} if _executed_files is None else _executed_files
    if path not in executed_files:
        name = _MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:16]
        module = sys.modules[name] = types.ModuleType(name)  # Dataclasses look their module up while it runs.
        module.__file__ = str(path)
        _add_to_path(path.parent)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        executed_files[path] = module
    return executed_files[path]


def _add_to_path(directory: Path) -> None:
    if (directory := directory.resolve()) not in (Path(entry).resolve() for entry in sys.path):
        _added_directories[directory] = set(sys.modules)
        sys.path.append(str(directory))


def _unload_added_directories() -> None:
    for directory, earlier_names in _added_directories.items():
        for name in [name for name in sys.modules if name.partition(".")[0] not in earlier_names]:
            location = directory.joinpath(*name.split("."))
            file = _get_module_file(name)
            if file in _list_source_files(location) or (file is None and location.is_dir()):  # Or a namespace package.
                del sys.modules[name]
        with contextlib.suppress(ValueError):
            sys.path.remove(str(directory))
    _added_directories.clear()
    importlib.invalidate_caches()


def _check_sibling_imports(path: Path, directory: Path, sibling_files: dict[str, Path]) -> None:
    """Raise `InputError` if an import in `path` resolves to another user file than the one in `directory`.

    Python has one module per name, so files in two directories cannot import two different `utils`.
    """
    for name in _list_imported_names(path):
        candidates = _list_source_files(directory.joinpath(*name.split(".")))
        sibling = next((file.resolve() for file in candidates if file.exists()), None)
        imported = _get_module_file(name) or sibling_files.get(name) or sibling  # A function may import it later.
        if not sibling or not imported or not is_user_file(str(imported)):
            continue
        if imported.resolve() != sibling:
            raise InputError(f"{path} imports {name} and gets {imported}, not {sibling}. Rename one of the two.")
        if name not in sibling_files:
            sibling_files[name] = sibling
            _check_sibling_imports(sibling, directory, sibling_files)


def _list_imported_names(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def _list_source_files(location: Path) -> tuple[Path, Path]:
    return location / "__init__.py", Path(f"{location}.py")


def _get_module_file(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")  # A lazy module would load on getattr.
    return Path(file) if file else None
