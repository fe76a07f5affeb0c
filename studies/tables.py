"""Rewrites the docs' tables and pictures of results from the files in figures/.

    python studies/tables.py [COMPARISON...]

Each folder of `translution compare` that is given is first copied to figures/, under the folder's name. A page asks
for a table with `<!-- figures: NAME -->` or `<!-- figures: NAME VIEW -->`, and for a picture by showing `NAME.svg`.
"""

import json
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from translution.comparison.charts import Series, chart, short
from translution.comparison.results import RESULTS, Record, read_results, summary
from translution.comparison.table import cells, quality_title
from translution.report.text import markdown_table

HERE = Path(__file__).resolve().parent
PAGES = [HERE.parent / "README.md", *sorted(HERE.parent.glob("docs/*.md"))]
TABLE = re.compile(r"(<!-- figures: ([\w-]+)(?: (\w+))? -->\n)(?:\|.*\n)*")
PICTURE = re.compile(r"\]\((?:docs/)?([\w-]+)\.svg\)")
STYLE = (
    "text{font:11px sans-serif;fill:currentColor}circle{fill:currentColor}"
    "path{stroke:currentColor;stroke-width:1.5}.grid{stroke:#ddd;stroke-width:1}"
    ".label text{font:10px monospace}.leader{stroke-width:.5}"
)

# Test accuracy in arXiv 2510.10060, for vit-a: static to static, dynamic to dynamic, and static to dynamic.
PUBLISHED = {"attention": (98.48, 92.64, 18.18), "alpha": (98.48, 97.31, 34.90), "translution": (98.60, 97.35, 36.40)}

HEADLINE = {
    "depthwise-bytes": "WikiText-2 bytes, dim 64 × 2 (perplexity)",
    "depthwise-larger": "the same, dim 128 × 4",
    "depthwise-muon": "the same, dim 64 × 2, with Muon",
    "depthwise-bpe": "WikiText-2 in 4,096 BPE tokens (perplexity)",
    "depthwise-cifar": "CIFAR-10, dim 48 × 3 (accuracy)",
}

Lines = list[list[str]]


def keep(comparison: Path) -> None:
    """Stores a comparison's results with an entry a line. Copied back as results.json, the file resumes it."""
    results = json.loads((comparison / RESULTS).read_bytes())
    entries = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in results.pop("entries"))
    text = f'{json.dumps(results).removesuffix("}")}, "entries": [\n{entries}\n]}}\n'
    (HERE / "figures" / f"{comparison.resolve().name}.json").write_text(text, encoding="utf-8")


def finished(name: str) -> Record:
    results = read_results(HERE / "figures" / f"{name}.json")
    return results | {"entries": [entry for entry in results["entries"] if entry["status"] == "done"]}


def whole(results: Record) -> Lines:
    """The table that `compare` prints, with each entry's epochs."""
    titles, rows = cells(results)
    lines = [titles, *([cell.text for cell in row] for row in rows)]
    epochs = ["epochs", *(f"{entry['epochs']:.2g}" for entry in results["entries"])]
    place = titles.index("steps")
    return [[*line[:place], n, *line[place:]] for line, n in zip(lines, epochs, strict=True)]


def paper(results: Record) -> Lines:
    """The MNIST study in the paper's layout, with the published figures in brackets."""
    entries = {entry["name"]: entry for entry in results["entries"]}
    columns = [("static", "test"), ("dynamic", "test"), ("static", "moved")]

    def cell(model: str, column: int) -> str:
        canvas, split = columns[column]
        found = (entry := entries.get(f"{model}, {canvas}")) and summary(entry, split, "accuracy")
        published = f" ({PUBLISHED[model][column]:.2f})" if model in PUBLISHED else ""
        return f"{100 * found[0]:.2f}{published}" if found else ""

    models = dict.fromkeys(name.rpartition(", ")[0] for name in entries)
    titles = ["model", "static → static", "dynamic → dynamic", "static → dynamic"]
    return [titles, *([model, *(cell(model, column) for column in range(3))] for model in models)]


def timed(results: Record) -> Lines:
    """A comparison at equal time, with the rates that were tried and the processor time that the runs took."""
    titles, rows = cells(results)
    kept = [*range(titles.index("seeds") + 1), titles.index("parameters"), titles.index("steps")]

    def more(entry: Record) -> list[str]:
        tried = sorted(trial["rate"] for trial in entry["search"]) or [entry["rate"]]
        rates = ", ".join(f"**{rate:g}**" if rate == entry["rate"] else f"{rate:g}" for rate in tried)
        return [rates, f"{statistics.fmean(run['cpu_seconds'] for run in entry['runs']):,.0f}"]

    lines = ([*(row[n].text for n in kept), *more(entry)] for row, entry in zip(rows, results["entries"], strict=True))
    return [[*(titles[n] for n in kept), "rates", "CPU seconds"], *lines]


def headline() -> Lines:
    """The depthwise layer and its rivals, with a row for each study that has figures."""
    mixers, lines = ["depthwise", "RoPE", "Primer"], []
    for name, title in HEADLINE.items():
        if (HERE / "figures" / f"{name}.json").exists():
            scores = {row[0].text: row[1].text for row in cells(finished(name))[1]}
            lines.append([title, *(scores.get(mixer, "") for mixer in mixers)])
    return [["data and model", *mixers], *lines]


def label(entry: Record) -> str:
    """A matched entry with a long name goes by what it was given."""
    given = {"time": f"{entry['steps']:,} steps", "parameters": f"dim {entry['dim']}"}.get(entry["options"]["match"])
    return f"{entry['mixer']}, {given}" if given and len(entry["name"]) > 25 else entry["name"]


def picture(results: Record) -> str:
    """Each entry's score against the time that its training took."""
    dots, cpu = [], all(run.get("cpu_seconds") for entry in results["entries"] for run in entry["runs"])
    for number, entry in enumerate(results["entries"]):
        score = summary(entry, results["split"], results["metric"])
        seconds = statistics.fmean(run["cpu_seconds" if cpu else "seconds"] for run in entry["runs"])
        if score and seconds:
            dots.append(Series(number, label(entry), [(seconds, score[0])], score[1]))
    show = (lambda y: f"{100 * y:.4g}%") if results["metric"] == "accuracy" else short
    opening, _, marks = chart(
        dots, f"{'CPU ' * cpu}seconds a run", quality_title(results), log_x=True, show_y=show
    ).partition(">")
    backdrop = f'<style>{STYLE}</style><rect width="100%" height="100%" fill="white"/>'
    return f'{opening} xmlns="http://www.w3.org/2000/svg" width="700" color="black">{backdrop}{marks}\n'


def generated() -> Iterator[tuple[Path, str]]:
    """Every page and picture, with the text that the stored figures give it."""

    def table(match: re.Match[str]) -> str:
        view = {None: whole, "paper": paper, "timed": timed}[match[3]]
        return match[1] + markdown_table(headline() if match[2] == "headline" else view(finished(match[2])), left=1)

    for path in PAGES:
        page = path.read_text(encoding="utf-8")
        yield path, TABLE.sub(table, page)
        for name in PICTURE.findall(page):
            yield HERE.parent / "docs" / f"{name}.svg", picture(finished(name))


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        keep(Path(folder))
    for path, text in generated():
        path.write_text(text, encoding="utf-8")
