"""A run's log as curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from translution.report.figures import drawing

Log = Sequence[dict[str, Any]]

_POINTS = 200
_SCORES = ("accuracy", "auc", "perplexity", "micro_f1", "macro_f1", "mae", "rmse")


def series(log: Log, split: str, key: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which a value was logged, and the values."""
    found = [(row["step"], row[key]) for row in log if row["split"] == split and isinstance(row.get(key), int | float)]
    steps, values = np.array(found, float).reshape(-1, 2).T
    return steps, values


def averaged(steps: np.ndarray, values: np.ndarray, points: int = _POINTS) -> tuple[np.ndarray, np.ndarray]:
    """The means of at most `points` stretches of a series."""
    starts = np.arange(0, len(steps), max(1, -(-len(steps) // points)))
    counts = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / counts, np.add.reduceat(values, starts) / counts


def draw_curves(log: Log, title: str, path: Path) -> None:
    scores = [key for key in _SCORES if len(series(log, "val", key)[0])]
    with drawing(path, 11, 6) as figure:
        figure.suptitle(title)
        (loss, score), (rate, norm) = figure.subplots(2, 2, sharex=True, height_ratios=(2, 1))
        for axes, key, name in (
            (loss, "loss", "loss"),
            (rate, "lr", "learning rate"),
            (norm, "grad_norm", "gradient norm"),
        ):
            steps, values = averaged(*series(log, "train", key))
            axes.plot(steps, values, marker="." if len(steps) < 20 else None, label="training")
            axes.set_title(name)
        loss.plot(*series(log, "val", "loss"), "o-", label="validation")
        loss.legend()
        for index, key in enumerate(scores):
            score.plot(*series(log, "val", key), "o-", color=f"C{index + 1}", label=key)
        score.set_title(f"validation {' and '.join(scores)}" if scores else "no validation yet")
        if len(scores) > 1:
            score.legend()
        for axes in (rate, norm):
            axes.set_xlabel("step")
            axes.set_ylim(bottom=0)
            axes.xaxis.get_major_locator().set_params(integer=True)
