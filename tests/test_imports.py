"""Imports point one way: nnx -> _ops -> kernels, ffi -> _formats -> _core."""

import ast
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BELOW_OPS = {"_core", "_formats", "kernels", "ffi"}
MAY_IMPORT = {
    "jax_dsa/_core": {"_core"},
    "jax_dsa/_formats": {"_core", "_formats"},
    "kernels": {"_core", "_formats", "kernels"},
    "ffi": {"_core", "_formats", "ffi"},
    "jax_dsa/_ops": BELOW_OPS | {"_ops"},
    "jax_dsa/nnx": {"_core", "_formats", "_ops", "nnx", "_moved"},
}


def imported_parts(source):
    """The parts of the package that a module imports, also inside its functions."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = "jax_dsa.<relative>" if node.level else node.module
            names += [f"{package}.{alias.name}" for alias in node.names]
    paths = (name.split(".") for name in names)
    return {path[:2][-1] for path in paths if path[0] == "jax_dsa"}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_part_imports_only_from_below(folder):
    parts = {path: imported_parts(path.read_text()) for path in (ROOT / folder).rglob("*.py")}
    assert set().union(*parts.values())
    assert {path: wrong for path in parts if (wrong := parts[path] - MAY_IMPORT[folder])} == {}


def test_every_form_of_import_is_seen():
    source = """
import jax_dsa, jax_dsa.ffi.calls, numpy
from jax_dsa import nnx
def late():
    from jax_dsa._ops.top_k import reference
    from .. import other
"""
    assert imported_parts(source) == {"jax_dsa", "ffi", "nnx", "_ops", "<relative>"}


def test_an_op_has_one_name_everywhere():
    def folders(path):
        return {each.parent.name for each in (ROOT / path).glob("*/__init__.py")}

    assert folders("jax_dsa/_ops") == folders("tests/ops") >= folders("kernels") - {"common"}


def test_the_wheel_holds_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    modules = (x for top in ("jax_dsa", "kernels", "ffi") for x in (ROOT / top).rglob("*.py"))
    found = {".".join(module.parent.relative_to(ROOT).parts) for module in modules}
    assert {name.removeprefix("jax_dsa.") for name in listed} == {
        name.removeprefix("jax_dsa.") for name in found
    }
