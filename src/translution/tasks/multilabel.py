"""Any number of classes for each example."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.tasks.base import LabelledTask, Metrics
from translution.tasks.labels import LIST, Labels, is_list, parts
from translution.tasks.metrics import per_class, shares

MAX_FLAGS = 2**31  # examples times classes


def separator_in(words: tuple[str, ...]) -> str:
    """What joins the classes in labels that are known to hold several."""
    if all(is_list(word) for word in words if word):
        return LIST
    return next((mark for mark in "|;,+/ " if any(mark in word for word in words)), "|")


@dataclass(frozen=True)
class MultiLabel(LabelledTask):
    name = "multilabel"
    metric_names = ("micro_f1", "macro_f1", "loss")

    classes: tuple[str, ...]
    label_separator: str | None = None  # None where each class has a column of 0 and 1

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.classes

    @classmethod
    def of(cls, labels: Labels, notes: list[str]) -> Self:
        if labels.width > 1:
            return cls(labels.column_names)
        words, ids = labels.single()
        separator, counts = separator_in(words), Counter[str]()
        for word, count in zip(words, np.bincount(ids).tolist(), strict=True):
            counts.update(dict.fromkeys(parts(word, separator), count))
        if not counts:
            raise ValueError(f"{labels.name} has no labels: every list is empty")
        return cls(labels.classes(counts, notes), separator)

    def targets(self, labels: Labels) -> np.ndarray:
        if len(labels) * len(self.classes) > MAX_FLAGS:
            raise ValueError(f"{labels.name} is past the limit of {MAX_FLAGS:,} for its examples times its classes")
        if labels.width > 1:
            if (flags := labels.flags()) is None or labels.width != len(self.classes):
                raise ValueError(f"{labels.name} must have a label of 0 or 1 for each of {len(self.classes)} classes")
            return flags[:, np.argsort([*labels.places(labels.column_names, self.classes).values()])]
        words, ids = labels.single()
        sets = [parts(word, self.label_separator or separator_in(words)) for word in words]
        places = labels.places({part: None for found in sets for part in found}, self.classes)
        flags = np.zeros((len(words), len(self.classes)), bool)
        for row, found in zip(flags, sets, strict=True):
            row[[places[part] for part in found]] = True
        return flags[ids]

    def strata(self, labels: Labels) -> np.ndarray:
        """Each example's rarest class."""
        flags = self.targets(labels)
        return np.where(flags.any(1), flags[:, flags.sum(0).argsort(kind="stable")].argmax(1), len(self.classes))

    def summary(self, targets: np.ndarray) -> str:
        bare = f"; {count:,} examples have none" if (count := int((~targets.any(1)).sum())) else ""
        found = shares(self.classes, targets.mean(0))
        return f"multi-label classification with {len(self.classes):,} classes: {found}{bare}"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs.float(), targets.float(), reduction="sum") / len(self.classes)

    def observe(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs > 0).byte()

    def metrics(self, observed: Tensor, targets: Tensor) -> Metrics:
        actual, guessed, right = (flags.sum(0) for flags in (targets, observed, observed.bool() & targets))
        # The best constant answer names the k commonest classes, for some k.
        hits, named = actual.sort(descending=True).values.cumsum(0), len(targets) * torch.arange(1, len(actual) + 1)
        return {
            "micro_f1": 2 * int(right.sum()) / max(1, int((actual + guessed).sum())),
            "macro_f1": float((2 * right.double() / (actual + guessed)).nanmean().nan_to_num()),
            "baseline": float((2 * hits.double() / (named + actual.sum())).max()),
            **per_class(self.classes, actual, guessed, right),
        }

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def answer(self, predictions: Tensor, top: int) -> dict[str, Any]:
        chances = dict(zip(self.classes, predictions.tolist(), strict=True))
        present = sorted((name for name in chances if chances[name] > 0.5), key=lambda name: -chances[name])
        return {"classes": present, "probabilities": chances}

    def cells(self, answer: dict[str, Any], top: int) -> list[tuple[str, str]]:
        ranked = sorted(answer["probabilities"].items(), key=lambda item: -item[1])
        return [(name, f"{chance:.4f}") for name, chance in ranked[: max(len(answer["classes"]), top * (top > 1))]]
