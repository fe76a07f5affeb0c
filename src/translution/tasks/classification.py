"""One class for each example."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.tasks.base import LabelledTask, Metrics
from translution.tasks.labels import Labels
from translution.tasks.metrics import auc, calibration_error, per_class, shares


@dataclass(frozen=True)
class Classification(LabelledTask):
    name = "classification"

    classes: tuple[str, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.classes

    @property
    def metric_names(self) -> tuple[str, ...]:
        count = len(self.classes)
        return ("accuracy", "balanced_accuracy", *["top5"] * (count > 5), *["auc"] * (count == 2), "loss")

    @classmethod
    def of(cls, labels: Labels, notes: list[str]) -> Self:
        found, ids = labels.single()
        classes = labels.classes(Counter(dict(zip(found, np.bincount(ids).tolist(), strict=True))), notes)
        if len(classes) < 2:
            raise ValueError(f"{labels.name} has only the class {classes[0]!r}; a classifier needs two or more")
        return cls(classes)

    def targets(self, labels: Labels) -> np.ndarray:
        found, ids = labels.single()
        places = labels.places(found, self.classes)
        return np.array([places[label] for label in found], np.int64)[ids]

    def strata(self, labels: Labels) -> np.ndarray:
        return self.targets(labels)

    def blendable(self, targets: Tensor) -> Tensor:
        return F.one_hot(targets, len(self.classes)).float()

    def summary(self, targets: np.ndarray) -> str:
        counts = np.bincount(targets, minlength=len(self.classes))
        return f"classification into {len(self.classes):,} classes: {shares(self.classes, counts / len(targets))}"

    def observe(self, outputs: Tensor, targets: Tensor) -> Tensor:
        in_top5 = (outputs.topk(min(5, len(self.classes))).indices == targets[:, None]).any(1)
        return torch.stack([outputs.argmax(1), in_top5, outputs[:, -1] - outputs[:, 0], outputs.softmax(1).amax(1)], 1)

    def metrics(self, observed: Tensor, targets: Tensor) -> Metrics:
        count, (chosen, in_top5, margins, confidences) = len(self.classes), observed.T
        chosen = chosen.long()
        actual, guessed, right = (ids.bincount(minlength=count) for ids in (targets, chosen, chosen[chosen == targets]))
        metrics: Metrics = {"accuracy": int(right.sum()) / len(targets)}
        if count > 5:
            metrics["top5"] = int(in_top5.count_nonzero()) / len(targets)
        if count == 2:
            metrics["auc"] = auc(margins, targets.bool())
        return metrics | {
            "balanced_accuracy": float((right.double() / actual).nanmean()),
            "calibration_error": calibration_error(confidences, chosen == targets),
            "baseline": int(actual.max()) / len(targets),
            **per_class(self.classes, actual, guessed, right),
        }

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def answer(self, predictions: Tensor, top: int) -> dict[str, Any]:
        order = predictions.argsort(descending=True, stable=True)[:top].tolist()
        listed = [{"class": self.classes[index], "probability": float(predictions[index])} for index in order]
        return listed[0] | ({"top": listed} if top > 1 else {})

    def cells(self, answer: dict[str, Any], top: int) -> list[tuple[str, str]]:
        return [(entry["class"], f"{entry['probability']:.4f}") for entry in answer.get("top", [answer])]
