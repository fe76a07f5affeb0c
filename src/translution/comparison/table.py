"""A comparison as a table: for people, and as CSV."""

import csv
import io
from typing import NamedTuple

from translution.comparison.results import Record, summary, training_seconds
from translution.display import inert, markdown_table
from translution.tasks.metrics import METRICS


class Cell(NamedTuple):
    text: str
    value: float | None = None  # to sort by


_SPLITS = {"test": "test", "val": "validation", "moved": "moved"}
_FIRST_METRICS = ("loss", "accuracy", "auc", "perplexity")
_PLAIN = ("name", "mixer", "status", "dim", "mlp_dim", "depth", "parameters", "steps", "epochs", "batch_size", "rate")


def quality_title(results: Record, split: str | None = None) -> str:
    split = split or results["split"]
    units = {run["val"].get("unit") for entry in results["entries"] for run in entry["runs"]} - {None}
    return f"{_SPLITS[split]} {METRICS[results['metric']].title}" + (f" per {units.pop()}" if len(units) == 1 else "")


def cells(results: Record) -> tuple[list[str], list[list[Cell]]]:
    """The titles, and a row for each entry."""
    split, metric, entries = results["split"], results["metric"], results["entries"]
    scores = {quality_title(results): (split, metric)}
    if any(summary(entry, "moved", metric) for entry in entries):
        scores[quality_title(results, "moved")] = "moved", metric
    if metric != "auc" and any(summary(entry, split, "auc") for entry in entries):
        scores["AUC"] = split, "auc"
    titles = ["mixer", *scores, "seeds", "rate", "parameters", "steps", "examples/s", "peak MB", "seconds a run"]

    def row(entry: Record) -> list[Cell]:
        peak, measured = entry.get("peak_bytes"), "steps" in entry
        figures = [
            (len(entry["runs"]), "d"),
            (entry.get("rate"), "g"),
            (entry.get("parameters"), ",d"),
            (entry.get("steps"), ",d"),
            (entry["batch_size"] / entry["step_seconds"] if measured else None, ",.0f"),
            (None if peak is None else peak / 1e6, ",.0f"),
            (training_seconds(entry), ",.0f"),
        ]
        shown = [score_cell(entry, *score) for score in scores.values()]
        if entry["status"] != "done":
            shown[0] = Cell(
                f"{shown[0].text} ({entry['status']})" if entry["runs"] else entry["status"], shown[0].value
            )
        return [Cell(entry["name"]), *shown, *(Cell("" if x is None else format(x, form), x) for x, form in figures)]

    return titles, [row(entry) for entry in entries]


def score_cell(entry: Record, split: str, metric: str) -> Cell:
    if (found := summary(entry, split, metric)) is None:
        return Cell("")
    (mean, spread), percent = found, METRICS[metric].form.endswith("%")
    scale, form = (100, ".2f") if percent else (1, ".4g" if metric.endswith(("mae", "rmse")) else ".3f")
    form = ".1f" if metric == "perplexity" and mean >= 100 else form
    text = f"{scale * mean:{form}}{'%' * percent}"
    return Cell(text if spread is None else f"{text} ± {scale * spread:{form}}", mean)


def as_markdown(results: Record) -> str:
    titles, rows = cells(results)
    return markdown_table([titles, *([cell.text for cell in row] for row in rows)], left=1)


def as_csv(results: Record) -> str:
    scores = [(split, metric) for split in _SPLITS for metric in _FIRST_METRICS]
    scores += [(split, metric) for split in _SPLITS for metric in METRICS if metric not in _FIRST_METRICS]
    scores = [score for score in scores if any(summary(entry, *score) for entry in results["entries"])]
    text = io.StringIO()
    writer = csv.writer(text)
    score_titles = [f"{split}_{metric}{suffix}" for split, metric in scores for suffix in ("", "_std")]
    writer.writerow([*_PLAIN, "seeds", *score_titles, "step_seconds", "peak_bytes", "run_seconds", "data", "error"])
    for entry in results["entries"]:
        figures = [part for score in scores for part in summary(entry, *score) or (None, None)]
        costs = entry.get("step_seconds"), entry.get("peak_bytes"), training_seconds(entry)
        row = [*map(entry.get, _PLAIN), len(entry["runs"]), *figures, *costs, results["data"], entry["error"]]
        writer.writerow([inert(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue()
