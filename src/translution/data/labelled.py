"""What the kinds with a label for each example share. Training, scoring and prediction all go through `prepare`."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from translution.data.cut import Cut, Units
from translution.data.files import Reading
from translution.data.kind import Batch, Kind, Split
from translution.data.naming import UNSPLIT
from translution.data.options import Augment, Schema
from translution.data.sampling import Sampler
from translution.tasks.base import LabelledTask
from translution.tasks.choose import choose_task, is_unlabelled
from translution.tasks.labels import Labels

Input = tuple[dict[str, Any], Any]  # where it came from, and what `prepare` made of it


class Source(ABC):
    """Labelled examples as a reader found them."""

    labels: Labels
    table = Schema()  # how they were read, if from a table
    parts: Sequence[str] = ()  # each one's own word for its split, if the file has any

    @abstractmethod
    def read(self, index: int) -> Any: ...

    @abstractmethod
    def keys(self) -> np.ndarray:
        """A hash of each example's content, without its label."""

    @abstractmethod
    def digest(self) -> bytes: ...

    def where(self, index: int) -> str:
        return f"example {index} of {self.labels.name}"


class LabelledSplit(Split):
    """The examples `members` of a source."""

    kind: "Labelled"
    targets: np.ndarray

    def __init__(self, source: Any, task: LabelledTask, noun: str, strata: np.ndarray) -> None:
        self.source, self.task, self.noun, self.name = source, task, noun, source.labels.name
        self.members, self._keys, self._strata = np.arange(len(source.labels)), source.keys(), strata

    def __len__(self) -> int:
        return len(self.members)

    @property
    def labels(self) -> Labels:
        return self.source.labels.select(self.members)

    def size(self) -> str:
        return f"{len(self):,} {self.noun}"

    def digest(self) -> str:
        return hashlib.sha256(self.source.digest() + self.members.astype("<i8").tobytes()).hexdigest()[:16]

    def units(self, cut: Cut) -> Units:
        keys = self._keys[self.members]
        return Units(keys, cut.draws(keys), self._strata[self.members])

    def select(self, kept: np.ndarray) -> Self:
        part = copy.copy(self)
        part.members = self.members[kept]
        return part

    def sample(self, most: int) -> list[int]:
        """Indices into the source. The keys choose them, so that its order does not."""
        return self.members[np.argsort(self._keys[self.members], kind="stable")[:most]].tolist()

    def prepared(self, kind: Any, notes: list[str]) -> Self:
        part = copy.copy(self)
        part.kind, part.task, part.targets = kind, kind.task, kind.targets(self.source)[self.members]
        kind.check(part, notes)
        return part

    def examples(self, indices: Sequence[int]) -> Batch:
        rows = np.array(indices, np.int64)
        return self.kind.batch(self, rows), self.kind.batch_targets(self, rows)

    def metrics(self, loss: float, count: int, observed: Tensor, indices: Sequence[int]) -> dict[str, Any]:
        return self.task.metrics(observed, torch.from_numpy(self.targets[indices]))


@dataclass(frozen=True, kw_only=True)
class Labelled(Kind):
    noun: ClassVar[str]  # for its examples

    task: LabelledTask
    table: Schema = field(default_factory=Schema)

    @classmethod
    def splits(cls, sources: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
        task, splits = reading.settled.get("task"), {}
        if task is None or not reading.binding:
            task = choose_task(next(iter(sources.values())).labels, reading.options.task, task, reading.notes)
        for name, source in sources.items():
            if name == "test" and len(sources) > 1 and is_unlabelled(source.labels, task):
                reading.notes.append(f"Ignored {source.labels.name}, which has no labels.")
            else:
                splits[name] = LabelledSplit(source, task, cls.noun_for(source), cls.strata(source, task))
        first = next(iter(splits))
        parts = np.array([reading.naming.inner(word) or "" for word in splits[first].source.parts])
        if first in ("train", UNSPLIT) and {"val", "test"} & {*parts}:
            if not all(parts) or "train" not in parts or ({*parts} - {"train"}) & splits.keys():
                raise ValueError(
                    f"{splits[first].name} gives some examples a split; give each train, val or test, in one file"
                )
            whole = splits.pop(first)
            splits = {name: whole.select(parts == name) for name in ("train", "val", "test") if name in parts} | splits
        return splits

    @classmethod
    def noun_for(cls, source: Any) -> str:
        return cls.noun

    @classmethod
    def strata(cls, source: Any, task: LabelledTask) -> np.ndarray:
        return task.strata(source.labels)

    @staticmethod
    def common(train: LabelledSplit, reading: Reading) -> dict[str, Any]:
        """The fields of every labelled kind. A new task takes its scale from the training examples alone."""
        task = train.task if train.task is reading.settled.get("task") else train.task.rescaled(train.labels)
        return {"task": task, "table": train.source.table, "skip_bad": reading.options.skip_bad}

    def summary(self, train: Any) -> list[str]:
        return [f"task: {self.task.summary(train.targets)}", f"input: {self.input_summary()}"]

    @abstractmethod
    def input_summary(self) -> str: ...

    def targets(self, source: Any) -> np.ndarray:
        return self.task.targets(source.labels)

    def check(self, split: LabelledSplit, notes: list[str]) -> None:
        for index in split.sample(2048):
            self.example(split.source, index)

    @abstractmethod
    def prepare(self, name: str, raw: Any) -> Any:
        """One example for `collate`, from what a source reads. `name` is for messages."""

    @abstractmethod
    def collate(self, examples: Sequence[Any]) -> Any: ...

    def read(self, source: Any, index: int) -> Any:
        return source.read(index)

    def example(self, source: Any, index: int) -> Any:
        return self.prepare(source.where(index), self.read(source, index))

    def batch(self, split: LabelledSplit, rows: np.ndarray) -> Any:
        return self.collate([self.example(split.source, index) for index in split.members[rows].tolist()])

    def batch_targets(self, split: LabelledSplit, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(split.targets[rows])

    def training_batch(self, split: Any, sampler: Sampler, step: int, rows: range, augment: Augment) -> Batch:
        return split.examples(sampler.indices(step, rows))

    @abstractmethod
    def is_input(self, name: str) -> bool:
        """Whether `predict` takes a file that it finds in a folder."""

    @abstractmethod
    def inputs_in(self, file: Path, reading: Reading) -> Iterator[Input | Exception]:
        """Each example in an unlabelled file. A row that fails gives its error, so that the others are still read."""

    @abstractmethod
    def inputs_of(self, name: str, value: Any) -> Iterator[Input]:
        """Likewise from a Python object."""

    def is_path(self, value: str) -> bool:
        """Whether a string among the inputs is a path."""
        return True

    @torch.no_grad()
    def answers(self, model: Any, examples: Sequence[Any], device: torch.device, top: int) -> list[Any]:
        """Each example's `answer`, or None if its outputs are not finite."""
        rows = self.outputs(model, self.collate(examples), torch.empty(0), device)[0].cpu()
        return [
            self.answer(own, row, top) if row.isfinite().all() else None
            for own, row in zip(examples, rows, strict=True)
        ]

    def answer(self, example: Any, outputs: Tensor, top: int) -> dict[str, Any]:
        """What `predict --json` prints of one row of the model's outputs."""
        return self.task.answer(self.task.predictions(outputs[None])[0], top)

    def written(self, answer: dict[str, Any], folder: Path, taken: set[str]) -> dict[str, Any]:
        """The answer, once the file that it stands for is in `folder`, under a name that is not `taken`."""
        raise ValueError(f"--out is for masks, but the run does {self.task.name}; its answers are printed")
