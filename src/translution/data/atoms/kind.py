"""Atoms, whose targets are fitted on the counts of their elements before the model learns what is left."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from translution.checks import some
from translution.data.atoms.frames import CELL_ROWS, frame_array, read_frames, symbols
from translution.data.atoms.xyz import XYZ, XyzSource, is_xyz
from translution.data.files import Reading
from translution.data.labelled import Input, LabelledSplit
from translution.data.points import Example, PointKind, padded
from translution.tasks.atomistic import Atomistic
from translution.tasks.base import LabelledTask
from translution.tasks.regression import Regression, moments

CUTOFF = 5.0  # Å


@dataclass(frozen=True, kw_only=True)
class Atoms(PointKind):
    name, holds, noun = "atoms", "atoms", "structures"
    readers, flags = (XYZ,), ("cutoff", "symmetry")

    elements: tuple[int, ...]  # atomic numbers, ascending
    references: tuple[tuple[float, ...], ...] = ()  # for each element, its part of each target
    keys: tuple[str, ...]  # the labels' names in the comment lines
    forces: str | None = None  # the name of their column

    def __post_init__(self) -> None:
        if self.references and [*map(len, self.references)] != [len(self.task.outputs)] * len(self.elements):
            raise ValueError("expected a reference for each element and target")
        if [*self.elements] != sorted({*self.elements}):
            raise ValueError("expected elements in ascending order")

    @classmethod
    def takes(cls, source: Any) -> bool:
        return isinstance(source, XyzSource)

    @classmethod
    def strata(cls, source: Any, task: LabelledTask) -> np.ndarray:
        """Without classes, each frame's rarest element."""
        held = source.counts > 0
        rarest = held[:, held.sum(0).argsort(kind="stable")].argmax(1)
        return rarest if isinstance(task, Regression) else task.strata(source.labels)

    @classmethod
    def fit(cls, splits: Mapping[str, Any], reading: Reading, earlier: Self | None) -> Self:
        source: XyzSource = (train := splits["train"]).source
        regression = isinstance(train.task, Regression)
        kind = cls(
            task=train.task,
            skip_bad=reading.options.skip_bad,
            cutoff=reading.get("cutoff", CUTOFF),
            symmetry=reading.get("symmetry", "rotation"),
            pool=cls.pool_in(reading) or "mean",
            elements=earlier.elements if earlier else tuple(source.elements.tolist()),
            keys=source.wanted.labels,
            forces=source.wanted.forces if regression else None,
        )
        if not regression:
            return kind
        counts, values = kind._counts(source)[train.members], train.task.values(train.labels)
        if earlier and train.task is earlier.task and isinstance(train.task, Atomistic):
            kind = replace(kind, task=replace(train.task, with_forces=bool(kind.forces)), references=earlier.references)
            if Regression.in_reach(train.task, kind.targets(source)):
                return kind
            reading.notes.append(
                "The targets are far from the first run's, so the elements' references are fitted again."
            )
            return replace(kind, references=_fitted(counts, values, kind.pool)[0])
        fits = {pool: _fitted(counts, values, pool) for pool in ("sum", "mean")}
        # A property that grows with the atoms is fitted far better by their counts.
        pool = cls.pool_in(reading) or (
            "sum" if kind.forces or np.mean(fits["sum"][1] / fits["mean"][1]) < 1.001 else "mean"
        )
        squares, components = source.force_sums[train.members].sum(0)
        sizes = np.sqrt([squares / components]) if kind.forces and squares else fits[pool][1]
        scale = tuple(float(f"{value:.4g}") for value in sizes)
        task = Atomistic(train.task.target_names, (0.0,) * len(scale), scale, kind.forces is not None)
        return replace(kind, task=task, pool=pool, references=fits[pool][0])

    @property
    def channels(self) -> int:
        return len(self.elements)

    @property
    def contents(self) -> str:
        return f"atoms of {symbols(self.elements)}"

    @property
    def second_order(self) -> bool:
        return self.forces is not None

    def targets(self, source: Any) -> np.ndarray:
        counts, task = self._counts(source), self.task
        if not isinstance(task, Regression):
            return task.targets(source.labels)
        left = task.values(source.labels) - _weights(counts, self.pool) @ np.array(self.references)
        return (left / task.target_std).astype(np.float32)

    def check(self, split: LabelledSplit, notes: list[str]) -> None:
        """`targets` has met every element."""

    def prepare(self, name: str, raw: np.ndarray) -> Example:
        return Example(self._places(name, raw[CELL_ROWS:, 0]), raw[CELL_ROWS:, 1:4], raw[:CELL_ROWS, 1:4])

    def batch_targets(self, split: LabelledSplit, rows: np.ndarray) -> Tensor:
        targets = super().batch_targets(split, rows)
        if not self.forces:
            return targets
        forces = padded([split.source.read(index)[CELL_ROWS:, 4:] for index in split.members[rows]], np.nan)
        return torch.cat([targets, (forces.flatten(1) / self.scale).float()], 1)

    @property
    def scale(self) -> float:
        """Of the energy, and so of the forces."""
        assert isinstance(self.task, Regression)
        return self.task.target_std[0]

    def reference(self, example: Example) -> np.ndarray:
        """The part of each target that the elements account for, in float64."""
        each = np.array(self.references)[example.features]
        return each.sum(0) if self.pool == "sum" else each.mean(0)

    def is_input(self, name: str) -> bool:
        return is_xyz(name)

    def inputs_in(self, file: Path, reading: Reading) -> Iterator[Input]:
        if not is_xyz(file.name):
            raise ValueError(f"{file} is not an XYZ file, and the run reads atoms")
        for index, (name, array) in enumerate(read_frames(file)):
            yield {"file": str(file), "index": index}, self.prepare(name, array)

    def inputs_of(self, name: str, value: Any) -> Iterator[Input]:
        if not hasattr(value, "get_atomic_numbers"):
            raise ValueError(f"{name} is a {type(value).__name__}, expected a path or an ase.Atoms")
        yield {}, self.prepare(name, frame_array(name, value))

    def answer(self, example: Example, outputs: Tensor, top: int) -> dict[str, Any]:
        if not self.references:
            return super().answer(example, outputs, top)
        values = self.task.predictions(outputs[None, : len(self.task.outputs)])[0]
        answer = self.task.answer(values + torch.from_numpy(self.reference(example)), top)
        if self.forces:
            answer["forces"] = (outputs[1:].view(-1, 3)[: len(example.positions)].double() * self.scale).tolist()
        return answer

    def potential(self, run: object) -> Any:
        return self if {*map(len, self.references)} == {1} else super().potential(run)

    def _places(self, name: str, numbers: np.ndarray) -> np.ndarray:
        if len(unseen := np.setdiff1d(numbers, self.elements)):
            known = symbols(self.elements)
            raise ValueError(
                f"{name} has the element {symbols(unseen)}, which the training data lacks (it has {known})"
            )
        return np.searchsorted(self.elements, numbers)

    def _counts(self, source: XyzSource) -> np.ndarray:
        """(frames, elements)."""
        for frame in np.flatnonzero(source.counts[:, ~np.isin(source.elements, self.elements)].any(1))[:1]:
            self.example(source, frame)  # which names it
        counts = np.zeros((len(source.counts), len(self.elements)))
        counts[:, self._places(some(source.files), source.elements)] = source.counts
        return counts


def _weights(counts: np.ndarray, pool: str) -> np.ndarray:
    return counts if pool == "sum" else counts / counts.sum(1, keepdims=True)


def _fitted(counts: np.ndarray, values: np.ndarray, pool: str) -> tuple[tuple[tuple[float, ...], ...], np.ndarray]:
    """The references, rounded so that machines which sum in another order agree, and the deviation that they leave."""
    weights = _weights(counts, pool)
    references = np.vectorize(lambda value: float(f"{value:.11g}"))(np.linalg.lstsq(weights, values, rcond=1e-9)[0])
    left = np.maximum(moments(values - weights @ references)[1], 1e-6 * moments(values)[1] + 1e-30)
    return tuple(map(tuple, references.tolist())), left
