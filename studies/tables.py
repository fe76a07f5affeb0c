"""Rewrites the docs' tables and pictures of results from the files in figures/.

    python studies/tables.py [COMPARISON...]

Each folder of `translution compare` that is given is first copied to figures/, under the folder's name. A page asks
for a table with `<!-- figures: headline -->`, `<!-- figures: paper -->` or `<!-- figures: NAME... +COLUMN... -->`,
which sets those studies side by side. It asks for a picture by showing `NAME.svg`. The name `lm` stands for lm.csv,
which has a row for each seed of the language models' race.
"""

import csv
import json
import re
import statistics
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

from translution.comparison.charts import Series, chart
from translution.comparison.results import RESULTS, Record, read_results, summary
from translution.comparison.table import cells, quality_title
from translution.display import markdown_table

HERE = Path(__file__).resolve().parent
PAGES = [HERE.parent / "README.md", *sorted(HERE.parent.glob("docs/*.md"))]
TABLE = re.compile(r"(<!-- figures: (.*?) -->\n)(?:\|.*\n)*")
PICTURE = re.compile(r"\]\((?:docs/)?([\w-]+)\.svg\)")

# Test accuracy in arXiv 2510.10060, for vit-a: static to static, dynamic to dynamic, and static to dynamic.
PUBLISHED = {"attention": (98.48, 92.64, 18.18), "alpha": (98.48, 97.31, 34.90), "translution": (98.60, 97.35, 36.40)}

HEADLINE = {
    "depthwise-bytes": "bytes, dim 64 × 2",
    "depthwise-muon": "the same, with Muon",
    "depthwise-bytes-long": "the same, AdamW, ten times as long",
    "depthwise-larger": "bytes, dim 128 × 4",
    "depthwise-bpe": "4,096 BPE tokens, dim 64 × 2",
    "depthwise-cifar": "CIFAR-10, dim 48 × 3",
    "depthwise-cifar-long": "the same, ten times as long",
}
# The title of a study's score, where it stands beside another's.
TITLES = {
    "equal-terms-cifar": "CIFAR-10 accuracy",
    "equal-terms-text": "WikiText-2 perplexity",
    "mixers-mnist": "Dynamic MNIST accuracy",
    "mixers-text": "WikiText-2 perplexity",
    "sst2-scratch": "from scratch",
    "sst2-pretrained": "pre-trained",
    "pretraining": "masked perplexity",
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


def by_entry(name: str) -> dict[str, dict[str, str]]:
    """The table that `compare` prints, by entry and title."""
    titles, rows = cells(finished(name))
    return {row[0].text: {title: cell.text for title, cell in zip(titles, row, strict=True)} for row in rows}


def side_by_side(words: list[str]) -> Lines:
    """Each study's score, followed by the columns whose titles start with a `+word`."""
    studies = {name: by_entry(name) for name in words if name[0] != "+"}
    more, columns = tuple(word[1:] for word in words if word[0] == "+"), []
    for name, rows in studies.items():
        _, score, *others = next(iter(rows.values()))
        columns += [(rows, score, TITLES.get(name, score)), *((rows, t, t) for t in others if t.startswith(more))]
    entries = dict.fromkeys(entry for rows in studies.values() for entry in rows)
    lines = ([entry, *(rows.get(entry, {}).get(title, "") for rows, title, _ in columns)] for entry in entries)
    return [["mixer", *(shown for _, _, shown in columns)], *lines]


def paper() -> Lines:
    """The MNIST study in the paper's layout, with the published figures in brackets."""
    entries = {entry["name"]: entry for entry in finished("mnist")["entries"]}
    columns = [("static", "test"), ("dynamic", "test"), ("static", "moved")]

    def cell(model: str, column: int) -> str:
        canvas, split = columns[column]
        found = (entry := entries.get(f"{model}, {canvas}")) and summary(entry, split, "accuracy")
        published = f" ({PUBLISHED[model][column]:.2f})" if model in PUBLISHED else ""
        return f"{100 * found[0]:.2f}{published}" if found else ""

    models = dict.fromkeys(name.rpartition(", ")[0] for name in entries)
    titles = ["model", "static → static", "dynamic → dynamic", "static → dynamic"]
    return [titles, *([model, *(cell(model, column) for column in range(3))] for model in models)]


def headline() -> Lines:
    """The depthwise layer and its rivals, with a row for each study."""
    mixers, lines = ["depthwise", "RoPE", "Primer", "hybrid"], []
    for name, title in HEADLINE.items():
        rows, entries = by_entry(name), {entry["name"]: entry for entry in finished(name)["entries"]}
        scores = ([*rows[mixer].values()][1] if mixer in rows else "" for mixer in mixers)
        seconds = " / ".join(f"{cpu_seconds(entries[mixer]):,.0f}" for mixer in mixers[:2])
        lines.append([title, *scores, rows["depthwise"]["steps"], seconds])
    return [["data and model", *mixers, "steps", "CPU seconds"], *lines]


def cpu_seconds(entry: Record) -> float:
    return statistics.fmean(run["cpu_seconds"] for run in entry["runs"])


def race() -> dict[tuple[int, str], list[Record]]:
    """The seeds' rows, by minutes and model."""
    seeds: dict[tuple[int, str], list[Record]] = {}
    for row in csv.DictReader((HERE / "figures" / "lm.csv").read_text(encoding="utf-8").splitlines()):
        seeds.setdefault((int(row["minutes"]), row["model"]), []).append(row)
    return seeds


def race_means() -> dict[tuple[int, str], float]:
    return {key: statistics.fmean(float(row["test"]) for row in rows) for key, rows in race().items()}


def race_table() -> Lines:
    means, lines = race_means(), []
    for (minutes, model), rows in race().items():
        steps = " / ".join(dict.fromkeys(f"{int(row['steps']):,}" for row in rows))
        tests, mean = ", ".join(f"{float(row['test']):.3f}" for row in rows), means[minutes, model]
        lead = "" if model == "lm" else f"{1 - means[minutes, 'lm'] / mean:.1%}"
        lines.append([model, str(minutes), rows[0]["size"], steps, tests, f"{mean:.3f}", lead])
    titles = ["model", "minutes", "dim × depth", "steps", "test bits per byte, by seed", "mean", "the lm is lower by"]
    return [titles, *lines]


def race_picture(path: Path) -> str:
    points: dict[str, list[tuple[float, float]]] = {}
    for (minutes, model), mean in race_means().items():
        points.setdefault("translution" if model == "lm" else model, []).append((minutes, mean))
    lines = [Series(number, *line, separate=True) for number, line in enumerate(points.items())]
    return picture(lines, path, "minutes of training on two cores", "test bits per byte", "min", log_x=True)


def study_picture(path: Path) -> str:
    results = finished(path.stem)
    dots = [
        Series(number, entry["name"], [(cpu_seconds(entry), score[0])], score[1])
        for number, entry in enumerate(results["entries"])
        if (score := summary(entry, results["split"], results["metric"]))
    ]
    return picture(dots, path, "CPU seconds a run", quality_title(results), "s")


def picture(series: list[Series], path: Path, x_title: str, y_title: str, unit: str, log_x: bool = False) -> str:
    """Scores against training time. It is drawn anew only if those changed, as matplotlibs differ."""
    figures = "; ".join(f"{one.name}: {y:.4g} after {x:.0f} {unit}" for one in series for x, y in one.points)
    description = f"<desc>{escape(figures)}</desc>"
    if path.exists() and description in (drawn := path.read_text(encoding="utf-8")):
        return drawn
    opening, _, marks = chart(series, x_title, y_title, log_x=log_x).partition(">")
    backdrop = '<rect width="100%" height="100%" fill="white"/>'
    return f'{opening} xmlns="http://www.w3.org/2000/svg" width="700" color="black">{description}{backdrop}{marks}\n'


def generated() -> Iterator[tuple[Path, str]]:
    """Every page and picture, with the text that the stored figures give it."""

    def table(match: re.Match[str]) -> str:
        view = {"headline": headline, "paper": paper, "lm": race_table}.get(match[2])
        return match[1] + markdown_table(view() if view else side_by_side(match[2].split()), left=1)

    for path in PAGES:
        page = path.read_text(encoding="utf-8")
        yield path, TABLE.sub(table, page)
        for name in PICTURE.findall(page):
            file = HERE.parent / "docs" / f"{name}.svg"
            yield file, race_picture(file) if name == "lm" else study_picture(file)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        keep(Path(folder))
    for path, text in generated():
        path.write_text(text, encoding="utf-8")
