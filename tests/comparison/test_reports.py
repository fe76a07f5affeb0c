"""The page, in a real browser, and the CSV, with names that try to be markup or formulas."""

import csv
import json
import re
import shutil
import sys
from html import unescape
from itertools import combinations
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from training import tiny
from translution import compare
from translution.comparison.charts import Series, chart
from translution.comparison.page import page as render
from translution.comparison.results import read_results
from translution.comparison.verdict import verdict

MARKUP = "<img src=x onerror=document.title='run'></script>&amp;"
NAMES = [MARKUP, "=HYPERLINK(1)", "@a;-1+2", "plain"]


@pytest.fixture
def out(tmp_path, untimed, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mixers = ["attention", "gmlp", "fnet", "lightconv:taps=0"]
    entries = [f"[[entry]]\nname = {json.dumps(n)}\nmixer = '{m}'" for n, m in zip(NAMES, mixers, strict=True)]
    (tmp_path / "study.toml").write_text("\n".join(["version = 1", f"title = {json.dumps(MARKUP)}", *entries]))
    tiny.write_reviews(tmp_path / "+<b>.csv", labels=(MARKUP, "=1+1"))
    sizes = {"dim": 8, "depth": 1, "heads": 2, "context": 16, "steps": 4, "eval_every": 2}
    compare("+<b>.csv", "out", study="study.toml", seeds=2, quiet=True, **sizes)
    return tmp_path / "out"


@pytest.mark.parametrize("separator", ",;")
def test_no_cell_of_the_csv_is_a_formula(out, separator):
    with open(out / "results.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter=separator))
    assert len(rows) == 5 and not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]
    assert separator == ";" or [row[0].replace("'", "") for row in rows[2:]] == NAMES[1:]


@pytest.mark.parametrize("name", ["$\\frac{1$ and $x^2$", '<g id="entry-7-name">', "#010203 --> &lt;", "漢字", "_a"])
@pytest.mark.filterwarnings("error")
def test_a_name_in_a_chart_stays_text(name):
    svg = chart([Series(0, name, [(1, 2)], 0.5), Series(1, "a\n\udcff", [(1, 0), (2, 3)])], "x", "y", log_x=True)
    shown = re.findall(r'class="name"><title>[^<]*</title><text [^>]*>([^<]*)</text>', svg)
    assert [*map(unescape, shown)] == [name, "a\\n\\udcff"] and 'data-entry="7"' not in svg


@pytest.mark.parametrize("diverged", [1e300, float("inf"), float("nan")])
@pytest.mark.filterwarnings("error")
def test_a_diverged_figure_is_left_out_of_a_chart(diverged):
    svg = chart([Series(0, "a", [(1, diverged)]), Series(1, "b", [(1, 2), (2, 1), (3, diverged)])], "x", "y")
    assert {*re.findall(r'data-entry="(\d)"', svg)} == {"1"}


def test_without_matplotlib_the_page_says_what_its_charts_need(monkeypatch, request):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    out = request.getfixturevalue("out")
    page = (out / "index.html").read_text("utf-8")
    assert page.count("needs the plots extra") == 5 and "<svg" not in page and "<table>" in page
    assert [entry["status"] for entry in read_results(out / "results.json")["entries"]] == ["done"] * 3 + ["failed"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(out):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, faults = browser.new_page(viewport={"width": 400, "height": 800}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.goto((out / "index.html").as_uri())
        names = page.locator("tbody th")

        assert page.title() == page.inner_text("h1") == MARKUP and names.all_inner_texts() == NAMES
        assert page.locator("img, b").count() == 0 and "+<b>.csv" in page.inner_text("body")
        assert "plain failed: taps must be" in page.inner_text(".error")
        assert page.locator("svg").count() == 5 and page.locator(".marks use").count() == 9
        assert page.locator("h1 + .verdict p").all_inner_texts() == verdict(read_results(out / "results.json"))
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        for order in ([2, 1, 0, 3], [0, 1, 2, 3]):  # the failed entry has no figure, and stays last
            page.get_by_role("button", name="parameters").click()
            assert names.all_inner_texts() == [NAMES[index] for index in order]

        names.nth(1).hover()
        assert page.locator("svg .marks.lit title").all_text_contents() == [NAMES[1]] * 5
        assert requests == [page.url] and faults == []
        browser.close()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_every_dot_of_a_crowded_chart_has_a_label_that_covers_no_other():
    results = read_results(Path(__file__).parents[2] / "studies" / "figures" / "mixers-mnist.json")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.set_content(render(results))
        for drawn in page.locator("svg").all()[:3]:
            boxes = [label.bounding_box() for label in drawn.locator(".name text").all()]
            assert len(boxes) == len(results["entries"]) and all(boxes)
            for a, b in combinations(boxes, 2):
                sides = ("x", "width"), ("y", "height")
                assert any(a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in sides)
        browser.close()
