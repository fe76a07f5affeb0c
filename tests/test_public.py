"""The public names, and the examples in the README and the layers' manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import translution

ROOT = Path(__file__).resolve().parents[1]


def test_every_public_name_loads():
    assert all(getattr(translution, name).__name__ == name for name in translution.__all__)
    with pytest.raises(AttributeError, match="no attribute 'Transolution'"):
        translution.Transolution  # noqa: B018


def test_imports_are_lazy():
    program = """
import sys, translution
assert "torch" not in sys.modules
import torch
translution.AlphaTranslution(4, 2, 3)(torch.ones(1, 3, 4)).sum().backward()
heavy = {"torch._dynamo", "translution.data", "translution.models", "tyro", "triton"} & set(sys.modules)
assert not heavy, heavy
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/layers.md"])
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    names = {}
    for example in examples:
        exec(example, names)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
