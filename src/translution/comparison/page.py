"""A comparison as one HTML page that loads nothing. Every name in it is escaped, and none reaches the script."""

import base64
import hashlib
from collections.abc import Callable
from html import escape
from importlib.resources import files

from translution.checks import some
from translution.comparison.charts import Series, chart, colour, short
from translution.comparison.results import Record, summary
from translution.comparison.table import cells, quality_title
from translution.comparison.verdict import verdict
from translution.tasks.metrics import METRICS

_MATCHES = {"parameters": "the same number of parameters", "time": "the same training time"}


def page(results: Record) -> str:
    style, script = (
        files("translution.comparison").joinpath(f"page.{end}").read_text("utf-8") for end in ("css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    title = escape(results["title"] or f"Mixers compared on {results['data']}")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
<section class="verdict">{_paragraphs(verdict(results))}</section>
{_paragraphs(_about(results))}
{_table(results)}
{_paragraphs([f"{entry['name']} failed: {entry['error']}" for entry in results["entries"] if entry["error"]], "error")}
<h2>Quality against cost</h2>
<div class="charts">{_against_cost(results)}</div>
<h2>Loss, with the first seed</h2>
<div class="charts">{_curves(results)}</div>
<h2>Method</h2>
{_paragraphs(_method(results))}
<script>{script}</script>
</html>
"""


def _paragraphs(lines: list[str], kind: str = "plain") -> str:
    return "\n".join(f'<p class="{kind}">{escape(line)}</p>' for line in lines)


def _about(results: Record) -> list[str]:
    sizes = ", ".join(f"{name} {size}" for name, size in results["sizes"].items())
    classes = f" Classes: {some(results['classes'], 12)}." if results["classes"] else ""
    better = "Higher" if METRICS[results["metric"]].higher_is_better else "Lower"
    return [
        f"{results['data']}: {sizes}.{classes}",
        f"{better} {METRICS[results['metric']].title} is better, and ± is the standard deviation over seeds. "
        "Click a title to sort, and point at a row to find it in the charts.",
    ]


def _table(results: Record) -> str:
    titles, rows = cells(results)
    head = "".join(f'<th scope="col"><button>{escape(title)}</button></th>' for title in titles)
    body = []
    for number, (name, *figures) in enumerate(rows):
        first = f'<th scope="row"><i style="background:{colour(number)}"></i>{escape(name.text)}</th>'
        rest = "".join(f'<td data-value="{"" if c.value is None else c.value}">{escape(c.text)}</td>' for c in figures)
        body.append(f'<tr data-entry="{number}" tabindex="0">{first}{rest}</tr>')
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{"".join(body)}</tbody></table></div>'


def _against_cost(results: Record) -> str:
    costs: dict[str, Callable[[Record], float | None]] = {
        "milliseconds a training step": lambda entry: 1e3 * entry["step_seconds"],
        "parameters": lambda entry: entry["parameters"],
        "peak bytes in training": lambda entry: entry["peak_bytes"],
    }
    scores = [summary(entry, results["split"], results["metric"]) for entry in results["entries"]]
    show = (lambda y: f"{100 * y:.4g}%") if METRICS[results["metric"]].form.endswith("%") else short
    charts = []
    for title, cost in costs.items():
        dots = [
            Series(number, entry["name"], [(x, score[0])], score[1])
            for number, (entry, score) in enumerate(zip(results["entries"], scores, strict=True))
            if score is not None and (x := cost(entry))
        ]
        charts.append(chart(dots, title, quality_title(results), log_x=True, show_y=show))
    return "".join(charts)


def _curves(results: Record) -> str:
    charts = []
    for split, title in (("train", "training loss"), ("val", "validation loss")):
        curves = [(entry["name"], entry.get("curves", {}).get(split, [])) for entry in results["entries"]]
        if any(len(points) > 1 for _, points in curves):
            charts.append(chart([Series(number, *curve) for number, curve in enumerate(curves)], "step", title))
    return "".join(charts)


def _method(results: Record) -> list[str]:
    lines = ["A seed gives every mixer the same batches in the same order."]
    if results["split"] == "val":
        lines.append(
            "The data has no test split. The figures are from the validation split, which also chose any learning rate."
        )
    for entry in results["entries"]:
        options = entry["options"]
        if options["against"] is not None:
            shape = (
                f": dim {entry['dim']}, MLP {entry['mlp_dim']}, {entry['steps']:,} steps" if "steps" in entry else ""
            )
            lines.append(f"{entry['name']} has {_MATCHES[options['match']]} as {options['against']}{shape}.")
        if entry["search"]:
            metric = results["metric"]
            tried = [
                f"{t['rate']:g}: {format(t['val'][metric] or 0, '.4g') if t['val'] else 'diverged'}"
                for t in entry["search"]
            ]
            lines.append(f"{entry['name']}, validation {metric} by learning rate: {', '.join(tried)}.")
    lines.append(
        "Speed and memory are measured before training, on whole steps of one batch. Memory is the peak for weights, "
        "gradients, the optimiser and activations."
    )
    return [*lines, ", ".join(f"{name} {value}" for name, value in results["machine"].items()) + "."]
