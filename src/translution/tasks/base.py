"""What every task provides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.tasks.labels import Labels

IGNORED = -100  # the target that cross_entropy leaves out

_EVIDENCE = 2.0  # nats, which a likelihood-ratio test at 5% asks of one parameter

Metrics = dict[str, Any]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Summed over the targets, which are ids or, after MixUp and CutMix, probabilities."""
    targets = targets if targets.is_floating_point() else targets.flatten()
    return F.cross_entropy(logits.flatten(0, -2).float(), targets, ignore_index=IGNORED, reduction="sum")


class Task(ABC):
    name: ClassVar[str]

    @property
    @abstractmethod
    def metric_names(self) -> tuple[str, ...]:
        """What `--metric` may name. The first is the default."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over the examples, or over a language model's tokens."""
        return cross_entropy(outputs, targets)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the model's outputs, in order. Tokens have none."""
        return ()

    def observe(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(examples, any): what the metrics need of each example's outputs, beyond the loss."""
        return torch.empty(len(targets), 0)

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        """What an exported model returns, by name."""
        return {"logits": outputs}


class LabelledTask(Task):
    """A task whose examples each come with a label."""

    @classmethod
    @abstractmethod
    def of(cls, labels: Labels, notes: list[str]) -> Self:
        """The task for these training labels."""

    @abstractmethod
    def targets(self, labels: Labels) -> np.ndarray:
        """A row for each example, as `loss` takes it."""

    @abstractmethod
    def summary(self, targets: np.ndarray) -> str:
        """The task and the spread of its targets, for the user."""

    @abstractmethod
    def metrics(self, observed: Tensor, targets: Tensor) -> Metrics:
        """With a "baseline": the best default metric that a model which ignores its input can reach on `targets`."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """(examples, outputs): probabilities, or values in the labels' units."""

    @abstractmethod
    def answer(self, predictions: Tensor, top: int) -> dict[str, Any]:
        """One example's predictions as `predict --json` gives them."""

    @abstractmethod
    def cells(self, answer: dict[str, Any], top: int) -> list[tuple[str, str]]:
        """The names and values in an answer's line of text."""

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"logits": outputs, "probabilities": self.predictions(outputs)}

    def strata(self, labels: Labels) -> np.ndarray:
        """Each example's group. A validation split leaves some of every group to train on."""
        return np.zeros(len(labels), np.int64)

    def rescaled(self, labels: Labels) -> Self:
        """The same task, with any scale taken from these labels."""
        return self

    def rows_from(self, earlier: Task) -> dict[int, int] | None:
        """The place among an earlier task's outputs of each that means the same; None if all do, in the same order."""
        if earlier.name != self.name:
            return {}
        places = {name: place for place, name in enumerate(earlier.outputs)}
        rows = {place: places[name] for place, name in enumerate(self.outputs) if name in places}
        return None if earlier.outputs == self.outputs else rows

    def covers(self, labels: Labels) -> bool:
        """Whether a model of this task can go on learning from these labels as it is."""
        try:
            self.targets(labels)
        except ValueError:
            return False
        return True

    def temperature(self, outputs: Tensor, targets: Tensor) -> float:
        """What to divide the outputs by, for the probabilities that suit these examples best (Guo et al., 2017).

        As in Platt's scaling the targets are softened, so that a few right answers do not make a model certain. It is 1
        unless the examples speak clearly for another.
        """
        outputs, count = outputs.double(), len(outputs)
        wanted = (count * self.blendable(targets) + 2 * self.predictions(torch.zeros_like(outputs))) / (count + 2)
        low, high = 1 / 8, 64.0
        for _ in range(24):  # the loss is convex in the inverse
            middle = (low * high) ** 0.5
            too_sure = ((self.predictions(outputs / middle) - wanted) * outputs).sum() > 0
            low, high = (middle, high) if too_sure else (low, middle)
        gain = (self.loss(outputs, targets) - self.loss(outputs / high, targets)).item()
        return high if gain > _EVIDENCE else 1.0

    def blendable(self, targets: Tensor) -> Tensor:
        """The targets as rows that MixUp can average."""
        return targets.float()
