"""The public names, and the manual's examples, links and tables."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import translution
from translution.mixers import registry

ROOT = Path(__file__).resolve().parents[1]
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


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


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mixers = dict(registry.MIXERS)
    examples = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    offline = [example for example in examples if "from_pretrained" not in example]
    assert offline
    try:
        for example in offline:
            exec(example, {})
    finally:
        registry.MIXERS.clear()
        registry.MIXERS.update(mixers)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), f"{page.name} links to {file}"
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = ["", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_the_tables_and_pictures_of_results_are_those_of_the_stored_figures():
    generated = dict(runpy.run_path(str(ROOT / "studies" / "tables.py"))["generated"]())
    assert generated.keys() >= PAGES.keys()
    assert [path.name for path, text in generated.items() if path.read_text(encoding="utf-8") != text] == []
