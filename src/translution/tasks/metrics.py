"""The metrics that tasks share, how they rank, and how they are shown."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from translution.checks import some
from translution.display import markdown_table
from translution.tasks.base import Metrics

_LISTED = 30  # rows of a table by class
_BINS = 15
_BRIEF = 500  # keys
_BY_CLASS = ("class", "examples", "recall", "precision", "f1")
_BY_PIXEL = ("class", "pixels", "iou")
_BY_TARGET = ("target", "mae", "rmse", "r2", "baseline", "baseline_mae")


class Metric(NamedTuple):
    title: str
    form: str
    higher_is_better: bool


METRICS = {
    "loss": Metric("loss", ".4f", False),
    "perplexity": Metric("perplexity", ".5g", False),
    "bits_per_byte": Metric("bits per byte", ".4f", False),
    "bleu": Metric("BLEU", ".2f", True),
    "chrf": Metric("chrF", ".2f", True),
    "miou": Metric("mean IoU", ".2%", True),
    "accuracy": Metric("accuracy", ".2%", True),
    "top5": Metric("top-5", ".2%", True),
    "auc": Metric("AUC", ".4f", True),
    "balanced_accuracy": Metric("balanced accuracy", ".2%", True),
    "calibration_error": Metric("calibration error", ".3f", False),
    "micro_f1": Metric("micro F1", ".4f", True),
    "macro_f1": Metric("macro F1", ".4f", True),
    "mae": Metric("MAE", ".4g", False),
    "rmse": Metric("RMSE", ".4g", False),
    "r2": Metric("R²", ".4f", True),
    "force_mae": Metric("force MAE", ".4g", False),
    "force_rmse": Metric("force RMSE", ".4g", False),
    "stress_mae": Metric("stress MAE", ".4g", False),
}
_UNDEFINED = {"auc": "one class is absent", "r2": "the target never varies"}
# By the metric that a task's "baseline" is in.
_BASELINES = {
    "miou": "always answering the commonest class",
    "accuracy": "always answering the commonest class",
    "micro_f1": "always answering the commonest classes",
    "rmse": "always answering the mean",
    "perplexity": "guessing by frequency alone",
}


class Baseline(NamedTuple):
    metric: str
    value: float
    answer: str


def baseline(metrics: Metrics, wanted: str | None = None) -> Baseline | None:
    """What a model that ignores its input scores: in the `wanted` metric if that is known, else in the task's own."""
    if "baseline" not in metrics:
        return None
    own = next(name for name in _BASELINES if name in metrics)
    known = {own: metrics["baseline"], "auc": 0.5, "mae": metrics.get("baseline_mae")}
    if classes := sum(key.startswith("recall/") for key in metrics):
        known["balanced_accuracy"] = 1 / classes
    if wanted == "force_mae" and metrics.get("baseline_force_mae"):
        return Baseline("force_mae", metrics["baseline_force_mae"], "no force")
    name = wanted if wanted and known.get(wanted) is not None else own
    return Baseline(name, known[name], metrics.get("baseline_is", _BASELINES[own]))


def badness(metrics: Metrics, name: str) -> float:
    """A metric with the sign under which lower is better. One that is undefined is worst."""
    value = metrics[name]
    return math.inf if value is None else -value if METRICS[name].higher_is_better else value


def brief(metrics: Metrics) -> Metrics:
    """For files that hold many results: without the figures for each class or target, if there are hundreds."""
    return metrics if len(metrics) <= _BRIEF else {name: value for name, value in metrics.items() if "/" not in name}


def for_each(name: str, figures: Metrics) -> Metrics:
    """The figures of one class or target, under keys such as "recall/cat". Undefined ones are left out."""
    return {f"{figure}/{name}": value for figure, value in figures.items() if value is not None}


def auc(scores: Tensor, positive: Tensor) -> float | None:
    """The chance that a positive outscores a negative, with ties as half. None if either kind is absent."""
    negatives, positives = scores[~positive].sort().values, scores[positive]
    if not len(negatives) or not len(positives):
        return None
    beaten = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return int(beaten.sum()) / (2 * len(positives) * len(negatives))


def calibration_error(confidences: Tensor, right: Tensor) -> float:
    """The mean gap between the answers' probability and how often they are right, over bins of equal width."""
    bins = (confidences.nan_to_num() * _BINS).long().clamp(max=_BINS - 1)
    return float(bins.bincount(confidences.double() - right.double()).abs().sum()) / len(right)


def per_class(classes: Sequence[str], actual: Tensor, guessed: Tensor, right: Tensor) -> Metrics:
    """From the examples that have each class, that were given it, and both."""
    metrics: Metrics = {}
    for name, has, given, both in zip(classes, actual.tolist(), guessed.tolist(), right.tolist(), strict=True):
        fractions = {"recall": (both, has), "precision": (both, given), "f1": (2 * both, has + given)}
        metrics |= for_each(name, {"examples": has} | {key: a / b for key, (a, b) in fractions.items() if b})
    return metrics


def shares(classes: Sequence[str], values: np.ndarray) -> str:
    """The commonest classes with their shares, and the rarest."""
    listed = [f"{classes[index]!r} {100 * values[index]:.3g}%" for index in np.argsort(-values, kind="stable")]
    return some(listed, 10) + (f", down to {listed[-1]}" if len(listed) > 10 else "")


def describe(metrics: Metrics) -> str:
    """The metrics as one line."""
    if "bleu" in metrics:
        scores = (f"{shown(name, metrics[name])} ({metrics[f'{name}_signature']})" for name in ("bleu", "chrf"))
        return f"{', '.join(scores)}, {shown('perplexity', metrics['perplexity'])} ({metrics['examples']:,} examples)"
    if "perplexity" in metrics:
        unit, loss = metrics["unit"], metrics["loss"]
        bits, each = (metrics["bits_per_byte"], "byte") if "bits_per_byte" in metrics else (loss / math.log(2), unit)
        return (
            f"loss {loss:.4f}, perplexity {metrics['perplexity']:.5g} per {unit}, "
            f"{bits:.3f} bits a {each} ({metrics['tokens']:,} {unit}s)"
        )
    line = ", ".join(shown(name, metrics[name]) for name in METRICS if name in metrics)
    line += f" ({metrics['examples']:,} examples)"
    if (trivial := baseline(metrics)) is None:  # in the result of an older run
        return line
    name, value, answer = trivial
    beaten = badness(metrics, name) < badness({name: value}, name)
    verdict = "the baseline," if beaten else "NO BETTER than the baseline:"
    return f"{line}; {verdict} {answer}{',' * beaten} has {shown(name, value)}"


def shown(name: str, value: float | None) -> str:
    title, form, _ = METRICS[name]
    if value is None:
        return f"no {title}, as {_UNDEFINED.get(name, 'no example gives it')}"
    return f"{title} {value:{form}}"


def tables(metrics: Metrics) -> Iterator[str]:
    """The figures for each class or target. Of many it shows those with the lowest F1, R² or IoU."""
    found: dict[str, Metrics] = {}
    for key, value in metrics.items():
        figure, slash, name = key.partition("/")
        if slash:
            found.setdefault(name, {})[figure] = value
    if not (rows := [*found.items()]):
        return
    if len(rows) > _LISTED:
        yield f"The {_LISTED} worst of {len(rows):,}; --json gives all."
        rows = sorted(rows, key=lambda row: _quality(row[1]))[:_LISTED]
    title, *figures = _BY_TARGET if "rmse" in metrics else _BY_PIXEL if "miou" in metrics else _BY_CLASS
    cells = [[name, *(_cell(row.get(figure)) for figure in figures)] for name, row in rows]
    yield markdown_table([[title, *figures], *cells], left=1).rstrip("\n")


def _quality(figures: Metrics) -> float:
    value = figures.get("f1", figures.get("r2", figures.get("iou")))
    return math.inf if value is None else float(value)


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
