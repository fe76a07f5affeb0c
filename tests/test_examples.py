"""The scripts in examples/ need downloads or hours, so they are not run here."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

SCRIPTS = sorted(Path(__file__).parents[1].glob("examples/*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_what_a_script_imports_from_the_library_exists(script):
    nodes = ast.walk(ast.parse(script.read_text(encoding="utf-8")))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("translution")]
    assert imports
    for node in imports:
        assert [alias.name for alias in node.names if not hasattr(import_module(node.module), alias.name)] == []
