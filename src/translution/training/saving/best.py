"""The weights with the best validation metric, and stopping when it no longer improves."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from translution.atomic import replacing
from translution.formats import Format
from translution.models.base import Model
from translution.models.config import ModelConfig
from translution.models.storage import CONFIG, WEIGHTS, save_state
from translution.runs.folder import BEST, BEST_RECORD, LAST, STAGING, read_log
from translution.tasks.base import Metrics
from translution.tasks.metrics import badness, brief
from translution.training.parallel import save_weights
from translution.training.world import World

FORMAT = Format("translution-best", 1, {"step": int, "metric": str, "val": dict})


@dataclass
class Patience:
    best: float = math.inf  # as `badness` gives it
    waited: int = 0  # validations since then
    step: int = 0  # of the last validation

    def observe(self, step: int, value: float) -> None:
        if step > self.step:  # a resumed run repeats the validation at its checkpoint
            self.waited = 0 if value < self.best else self.waited + 1
            self.best, self.step = min(self.best, value), step


def keep_if_best(
    model: Model, run: Path, world: World, step: int, metric: str, metrics: Metrics, temperature: float = 1
) -> None:
    """Compares with what the folder holds, which after a kill may be from a later step than the checkpoint.

    The loss breaks ties, which are common in an accuracy. The saved head is divided by `temperature`.
    """
    now: Metrics = {"step": step, "metric": metric, "val": brief(metrics)}
    best = now
    if world.first and (run / BEST / WEIGHTS).is_file():
        # A damaged record must not cost better weights, so the log stands in for it.
        earlier = [held] if (held := read_best(run)) else [_logged(row, metric) for row in read_log(run)]
        alike = [own for own in earlier if own["step"] != step and own["val"].get("examples") == metrics["examples"]]
        best = min([*alike, now], key=lambda own: (badness(own["val"], metric), own["val"]["loss"]))
    if world.sum(world.first and best is now)[0]:
        save_weights(model, run / BEST, world, temperature)
    with world.together():
        if world.first and best != read_best(run):
            FORMAT.write(run / BEST / BEST_RECORD, best, staging=STAGING)


def _logged(row: Metrics, metric: str) -> Metrics:
    val = {name: value for name, value in row.items() if name not in ("step", "split", "seconds")}
    return {"step": row["step"], "metric": metric, "val": val}


def save_answering(config: ModelConfig, weights: dict[str, Tensor], run: Path) -> None:
    """Saves these weights as the last. The run's own model, which it answers with, becomes the best there is."""
    save_state(config, weights, run / LAST)
    source = run / (BEST if all((run / BEST / name).is_file() for name in (CONFIG, WEIGHTS)) else LAST)
    for path in (run / LAST / CONFIG, source / WEIGHTS):
        with replacing(run / path.name, STAGING) as copy:
            shutil.copyfile(path, copy)


def read_best(run: Path) -> Metrics | None:
    """The "step", "metric" and "val" of a run's best weights, or None if they are missing or the record is damaged."""
    try:
        return FORMAT.read(run / BEST / BEST_RECORD) if (run / BEST / WEIGHTS).is_file() else None
    except (OSError, ValueError):
        return None
