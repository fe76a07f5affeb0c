"""One class for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops.fused.loss import weighted_cross_entropy
from translution.tasks.base import IGNORED, Metrics, Task
from translution.tasks.metrics import for_each, shares

BALANCE = 0.25  # a class weighs by its share of the pixels to minus this power, since the mean IoU counts all alike
_AT_ONCE = 2**24  # logits


@dataclass(frozen=True)
class Segmentation(Task):
    name = "segmentation"

    classes: tuple[str, ...]
    weights: tuple[float, ...]  # in the loss. The mean pixel's is 1.

    @classmethod
    def of(cls, classes: Sequence[str], pixels: np.ndarray) -> Self:
        frequencies = pixels / pixels.sum()
        weights = frequencies.clip(1e-4) ** -BALANCE
        return cls(tuple(classes), tuple(round(weight, 3) for weight in (weights / (weights @ frequencies)).tolist()))

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.classes

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "miou", "accuracy", "loss"

    def summary(self, pixels: np.ndarray) -> str:
        return f"segmentation into {len(self.classes):,} classes: {shares(self.classes, pixels / pixels.sum())}"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over the labelled pixels."""
        weights = outputs.new_tensor(self.weights, dtype=torch.float32)
        return weighted_cross_entropy(outputs.movedim(1, -1).flatten(0, -2), targets.flatten(), weights)

    def overlaps(self, chosen: Tensor, truth: Tensor) -> Tensor:
        """Of one image, for each class: the labelled pixels that have it, that were given it, and both."""
        chosen, truth = chosen[truth != IGNORED], truth[truth != IGNORED].long()
        return torch.cat([own.bincount(minlength=len(self.classes)) for own in (truth, chosen, truth[chosen == truth])])

    def metrics(self, observed: Tensor) -> Metrics:
        """The mean is over the classes that the masks hold or the model answers."""
        actual, guessed, right = observed.sum(0).double().chunk(3)
        ious, total = right / (actual + guessed - right), actual.sum().clamp(min=1)
        metrics: Metrics = {"miou": ious.nanmean().nan_to_num().item(), "accuracy": (right.sum() / total).item()}
        metrics["baseline"] = (actual.max() / total / actual.count_nonzero().clamp(min=1)).item()
        for name, pixels, iou in zip(self.classes, actual.tolist(), ious.tolist(), strict=True):
            metrics |= for_each(name, {"pixels": int(pixels), "iou": iou if iou == iou else None})
        return metrics

    def answer(self, chosen: Tensor) -> dict[str, Any]:
        counts = chosen.flatten().bincount().tolist()
        order = sorted((place for place, count in enumerate(counts) if count), key=lambda place: -counts[place])
        return {"shares": {self.classes[place]: counts[place] / chosen.numel() for place in order}}

    def cells(self, answer: dict[str, Any], top: int) -> list[tuple[str, str]]:
        return [(name, f"{share:.4f}") for name, share in answer["shares"].items()]

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"logits": outputs, "probabilities": outputs.softmax(1)}

    def rows_from(self, earlier: Task) -> dict[int, int] | None:
        return None if (earlier.name, earlier.outputs) == (self.name, self.outputs) else {}


def classes_at(logits: Tensor, size: Sequence[int]) -> Tensor:
    """The likeliest class of each pixel, once (classes, height, width) logits are resized. It takes a few at a time."""
    if logits.shape[1:] == tuple(size):
        return logits.max(0).indices
    best, chosen = logits.new_full(size, -torch.inf), torch.zeros(tuple(size), dtype=torch.int64)
    for first in range(0, len(logits), count := max(1, _AT_ONCE // best.numel())):
        values, places = F.interpolate(logits[None, first : first + count], size, mode="bilinear")[0].max(0)
        best, chosen = best.maximum(values), chosen.where(best >= values, places + first)
    return chosen
