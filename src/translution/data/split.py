"""What all splits with a label for each example share."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from translution.data.description import Cut
from translution.data.sources import Source
from translution.tasks.labels import Labels


class LabelledSplit(ABC):
    """The examples `members` of a file, and their `targets`."""

    def __init__(self, labels: Labels, description: Any) -> None:
        self.name, self.description = labels.name, description
        self.members, self.targets = np.arange(len(labels)), description.task.targets(labels)

    def __len__(self) -> int:
        return len(self.members)

    @abstractmethod
    def size(self) -> str: ...

    @abstractmethod
    def digest(self) -> str:
        """A hash that changes with the examples and their labels, but not with where they are kept."""

    @abstractmethod
    def inputs(self, rows: np.ndarray) -> Tensor: ...

    def examples(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Inputs and targets, the same at every call."""
        rows = np.array(indices, np.int64)
        return self.inputs(rows), torch.from_numpy(self.targets[rows])

    def cut(self, cut: Cut) -> tuple[Self, Self]:
        chosen = held_out(self.name, self.description.task.strata(self.targets), cut)
        return self._part(~chosen), self._part(chosen)

    def _part(self, kept: np.ndarray) -> Self:
        part = copy.copy(self)
        part.members, part.targets = self.members[kept], self.targets[kept]
        return part


class SourceSplit(LabelledSplit):
    """A split whose examples stay on disk."""

    def __init__(self, source: Source, description: Any) -> None:
        super().__init__(source.labels, description)
        self.source = source

    def digest(self) -> str:
        contents = self.source.digest(self.description.version)
        return hashlib.sha256(contents.encode() + self.members.astype("<i8").tobytes()).hexdigest()[:16]


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly over `count` examples."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def held_out(name: str, labels: np.ndarray, cut: Cut) -> np.ndarray:
    """Which examples go to validation: the same share of each class. Every class stays in training."""
    counts = np.bincount(labels)
    held = np.minimum(np.rint(counts * cut.fraction), counts - 1)
    if counts.max() < 2:
        raise ValueError(
            f"{name} has one example{' a class' * (len(counts) > 1)}, too few to hold out a validation split"
        )
    if held.max() < 1:
        held[counts.argmax()] = 1
    order = np.lexsort((np.random.RandomState(cut.seed).permutation(len(labels)), labels))
    place_in_class = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    chosen = np.zeros(len(labels), bool)
    chosen[order] = place_in_class < np.repeat(held, counts)
    return chosen
