"""The weights with the best validation metric, and stopping when it no longer improves."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from translution.atomic import replacing
from translution.data.description import Description, save_description
from translution.models.base import Model
from translution.models.storage import WEIGHTS
from translution.tasks.base import Metrics
from translution.tasks.metrics import badness, brief
from translution.training.folder import BEST, BEST_RECORD, STAGING, VERSION, check_version
from translution.training.parallel import save_weights
from translution.training.world import World

FORMAT = "translution-best"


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
    model: Model, description: Description, run: Path, world: World, patience: Patience, metric: str, metrics: Metrics
) -> None:
    """Compares with what the folder holds, which after a kill may be from a later step than the checkpoint."""
    if held := read_best(run) if world.first else None:
        comparable = held["val"].get("examples") == metrics["examples"] and metric in held["val"]
        beaten = not comparable or badness(metrics, metric) < badness(held["val"], metric)
    else:  # a damaged record must not cost better weights
        beaten = patience.waited == 0 or not (run / BEST / WEIGHTS).exists()
    if not world.sum(world.first and beaten)[0]:
        return
    save_weights(model, run / BEST, world)
    with world.together():
        if world.first:
            save_description(description, run / BEST)
            record = {"format": FORMAT, "version": VERSION, "step": patience.step, "metric": metric}
            with replacing(run / BEST / BEST_RECORD, STAGING) as path:
                path.write_text(json.dumps(record | {"val": brief(metrics)}, indent=2) + "\n", encoding="utf-8")


def read_best(run: Path) -> Metrics | None:
    """The "step", "metric" and "val" of a run's best weights, or None if they are missing or the record is damaged."""
    path = run / BEST / BEST_RECORD
    try:
        record = json.loads(path.read_bytes())
        check_version(path, record, FORMAT)
    except (OSError, ValueError):
        return None
    return record if (run / BEST / WEIGHTS).is_file() and isinstance(record.get("val"), dict) else None
