"""What every task provides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from translution.tasks.labels import Labels

IGNORED = -100  # the target that cross_entropy leaves out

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


class LabelledTask(Task):
    """A task whose examples each come with a label."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The names of the model's outputs, in order."""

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
    def observe(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(examples, any): what `metrics` needs of each example's outputs."""

    @abstractmethod
    def metrics(self, observed: Tensor, targets: Tensor) -> Metrics:
        """With a "baseline": the best default metric that a model which ignores its input can reach on `targets`."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """(examples, outputs): probabilities, or values in the labels' units."""

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """The groups that each give the same share to a validation split."""
        return np.zeros(len(targets), np.int64)

    def blendable(self, targets: Tensor) -> Tensor:
        """The targets as rows that MixUp can average."""
        return targets.float()
