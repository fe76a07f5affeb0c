"""The public names, and the manual's examples, links and tables."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import translution
from translution.layers import registry

ROOT = Path(__file__).resolve().parents[1]
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
REFERENCE = runpy.run_path(str(ROOT / "docs" / "generate.py"))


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


def offline_examples(page):
    return [
        code for code in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL) if "from_pretrained" not in code
    ]


@pytest.mark.parametrize("page", [*filter(offline_examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mixers = dict(registry.MIXERS)
    try:
        for example in offline_examples(page):
            exec(f"{REFERENCE['PRELUDE'] * (page.name == 'api.md')}\n{example}", {})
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


def test_the_reference_is_that_of_the_docstrings_and_has_an_example_of_every_name():
    assert [path.name for path, text in REFERENCE["generated"]().items() if PAGES[path] != text] == []
    assert [name for name in translution.__all__ if "Example:" not in getattr(translution, name).__doc__] == []


@pytest.mark.slow
@pytest.mark.parametrize("link", ["nowhere.md", "data.md#nowhere"])
def test_the_site_does_not_build_with_a_broken_link(tmp_path, link):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    (tmp_path / "docs" / "index.md").write_text(f"[broken]({link})")
    done = subprocess.run([sys.executable, "-m", "mkdocs", "build"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "nowhere" in done.stderr
