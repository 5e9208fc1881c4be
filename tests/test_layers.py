import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import frida_jax

ORDER = """__main__ __init__ cli api runner integrations monitor benchmark report config sweep store games simulation
federation server attacks detectors detection client models data backends core"""
ROOT = Path(frida_jax.__file__).parent
SOURCES = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def list_imports(module):
    """Yield the package's modules that `module` imports: in any form, at any depth, and for type checking too."""
    for node in ast.walk(ast.parse(SOURCES[module].read_bytes())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names = [f"{base}.{alias.name}" for alias in node.names]
            names = [name if resolve_module(name) else base for name in names]
        else:
            continue
        yield from filter(None, map(resolve_module, names))


def resolve_module(name):
    return next((module for module in (name, f"{name}.__init__") if module in SOURCES), None)


def test_imports_point_down_without_a_cycle():
    graph, order = {module: set(list_imports(module)) for module in SOURCES}, ORDER.split()
    assert len(graph) > 50
    for module, imported_modules in graph.items():
        for imported in imported_modules:
            assert order.index(imported.split(".")[1]) >= order.index(module.split(".")[1]), (module, imported)
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_backends_and_the_planner_ask_for_the_platform():
    def find_modules(pattern):
        modules = {module for module, path in SOURCES.items() if re.search(pattern, path.read_text())}
        return {module for module in modules if not module.startswith("frida_jax.backends.")}

    assert find_modules(r"default_backend\(|\.platform [=!]= .[cg]pu") == {"frida_jax.sweep.layout"}
    planner = {"frida_jax.sweep.autotune", "frida_jax.sweep.layout", "frida_jax.sweep.plan"}
    assert find_modules(r"\.backend_name [=!]= .[cg]pu") == planner


@pytest.mark.process
def test_importing_changes_no_jax_setting_and_starts_no_backend():
    script = """
import jax, flax.linen
before = dict(jax.config.values)
from frida_jax import *
assert dict(jax.config.values) == before
jax.config.update("jax_num_cpu_devices", 5)
assert len(jax.devices("cpu")) == 5
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def list_public_functions(node):
    for child in node.body:
        if isinstance(child, ast.ClassDef) and not child.name.startswith("_"):
            yield from list_public_functions(child)
        elif isinstance(child, ast.FunctionDef) and (not child.name.startswith("_") or child.name == "__call__"):
            yield child


def test_public_docstrings_have_an_args_section():
    """Ruff checks that such a section is complete, but not that there is one."""
    undocumented = [
        f"{module}.{function.name}"
        for module, path in SOURCES.items()
        for function in list_public_functions(ast.parse(path.read_bytes()))
        if {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} - {"self", "cls"}
        and "override" not in map(ast.unparse, function.decorator_list)
        and "Args:" not in (ast.get_docstring(function) or "")
    ]
    assert undocumented == []


def list_constructor_parameters(class_node):
    """An option has its own description, and `Scorer` describes the field `rule` of every detector."""
    for child in class_node.body:
        if isinstance(child, ast.FunctionDef) and child.name == "__init__":
            yield from (node.arg for node in ast.walk(child.args) if isinstance(node, ast.arg) and node.arg != "self")
        elif isinstance(child, ast.AnnAssign) and not re.search(r"option\(|ClassVar|^rule:", ast.unparse(child)):
            yield child.target.id


def test_public_class_docstrings_name_their_parameters():
    undocumented = [
        f"{module}.{node.name}.{name}"
        for module, path in SOURCES.items()
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
        for name in list_constructor_parameters(node)
        if not name.startswith("_") and f"{name}:" not in ast.get_docstring(node)
    ]
    assert undocumented == []
