"""Molecules and point clouds as examples for a model of points."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from translution.checks import one_of, some
from translution.data.description import PointDescription
from translution.data.files import require
from translution.data.options import DataOptions
from translution.data.sequences import moments, unpadded
from translution.data.sources import Source
from translution.data.split import SourceSplit, spread
from translution.data.xyz import CELL_ROWS, XyzSource
from translution.tasks.atomistic import Atomistic
from translution.tasks.base import LabelledTask
from translution.tasks.regression import Regression

ATOMS_CUTOFF = 5.0  # Å
NEIGHBOURS = 16  # of a typical point in a cloud, within the default cutoff
_SAMPLED = 64


class Example(NamedTuple):
    features: np.ndarray  # (points,) places among the elements, or (points, channels)
    positions: np.ndarray
    cell: np.ndarray


class Points(NamedTuple):
    """A batch, padded to its largest example."""

    features: Tensor
    positions: Tensor  # in float64, which keeps large coordinates apart
    present: Tensor
    cell: Tensor
    forces: bool  # whether the outputs go on with the first one's negative gradient

    def tensor_split(self, pieces: int) -> list["Points"]:
        parts = zip(*(tensor.tensor_split(pieces) for tensor in self[:4]), strict=True)
        return [Points._make((*part, self.forces)) for part in parts]


def batched(examples: Sequence[Example], description: PointDescription) -> Points:
    counts = np.array([len(example.positions) for example in examples])
    present = np.arange(counts.max()) < counts[:, None]
    features, positions = (_padded([example[part] for example in examples], present) for part in (0, 1))
    cell = torch.from_numpy(np.stack([example.cell for example in examples]))
    return Points(features, positions, torch.from_numpy(present), cell, description.forces is not None)


def _padded(arrays: Sequence[np.ndarray], present: np.ndarray, fill: float = 0) -> Tensor:
    padded = np.full((*present.shape, *arrays[0].shape[1:]), fill, arrays[0].dtype)
    padded[present] = np.concatenate(arrays)
    return torch.from_numpy(padded)


def example_of(name: str, array: np.ndarray, description: PointDescription) -> Example:
    """From a frame's array, or from a cloud of (points, channels) whose first channels are the position."""
    axes = description.axes
    if description.elements:
        numbers, known = array[CELL_ROWS:, 0], np.array(description.elements)
        if (known[places := known.searchsorted(numbers).clip(max=len(known) - 1)] != numbers).any():
            unseen = symbols(np.setdiff1d(numbers, known))
            raise ValueError(
                f"{name} has the element {unseen}, which the training data lacks (it has {symbols(known)})"
            )
        return Example(places, array[CELL_ROWS:, 1:4], array[:CELL_ROWS, 1:4])
    if array.shape[1] != axes + len(description.mean):
        raise ValueError(f"{name} has {array.shape[1]} channels, expected {axes + len(description.mean)}")
    points = unpadded(name, array, "point")
    features = np.pad((points[:, axes:] - description.mean) / description.std, ((0, 0), (0, 1)), constant_values=1)
    return Example(features.astype(np.float32), points[:, :axes], np.zeros((axes, axes)))


def symbols(numbers: Any) -> str:
    return some([require("ase.data", "atoms").chemical_symbols[int(number)] for number in numbers], 20)


def reference(example: Example, description: PointDescription) -> Any:
    """The part of each target that its elements account for, in float64. The model learns the rest."""
    if not description.references:
        return 0.0
    each = np.array(description.references)[example.features]
    return each.sum(0) if description.pool == "sum" else each.mean(0)


class PointSplit(SourceSplit):
    description: PointDescription

    def size(self) -> str:
        return f"{len(self):,} {'structures' if self.description.elements else 'point clouds'}"

    def check(self) -> None:
        """Raises now for an unknown element or other channels. Takes the references off the targets."""
        description: Any = self.description
        rows = range(len(self)) if description.elements else spread(len(self), _SAMPLED)
        references = np.array([reference(self._read(row)[0], description) for row in rows])
        if description.references:
            left = (self.source.labels.numbers() - references) / description.task.target_std
            self.targets = left.astype(np.float32)

    def inputs(self, rows: np.ndarray) -> Any:
        return self.examples(rows.tolist())[0]

    def examples(self, indices: Sequence[int]) -> tuple[Any, Tensor]:
        examples, arrays = zip(*map(self._read, indices), strict=True)
        points, targets = batched(examples, self.description), torch.from_numpy(self.targets[list(indices)])
        if isinstance(task := self.description.task, Atomistic) and points.forces:
            forces = _padded([array[CELL_ROWS:, 4:] for array in arrays], points.present.numpy(), np.nan)
            targets = torch.cat([targets, (forces.flatten(1) / task.target_std[0]).float()], 1)
        return points, targets

    def _read(self, row: int) -> tuple[Example, np.ndarray]:
        array = self.source.read(index := int(self.members[row]))
        name = self.source.where(index) if isinstance(self.source, XyzSource) else f"example {index} of {self.name}"
        return example_of(name, array, self.description), array


def describe_points(source: Source, task: LabelledTask, options: DataOptions, pool: str | None) -> PointDescription:
    """Settles what the options leave open, from the training examples."""
    pool = None if pool in (None, "auto") else one_of("--pool for points", pool, ("sum", "mean"))
    if isinstance(source, XyzSource):
        return _describe_atoms(source, task, options, pool)
    mean, std = moments(source, "point")
    axes = options.axes or min(3, len(mean))
    if axes > len(mean):
        raise ValueError(f"{source.labels.name} has {len(mean)} channels, too few for --axes {axes}")
    return PointDescription(
        task=task,
        cutoff=options.cutoff or _usual_reach(source, axes),
        symmetry=options.symmetry or "translation",
        axes=axes,
        pool=pool or "mean",
        mean=tuple(mean[axes:].tolist()),
        std=tuple(std[axes:].tolist()),
        layout=options.layout,
    )


def _usual_reach(source: Source, axes: int) -> float:
    reaches = []
    for index in spread(len(source.labels), _SAMPLED):
        positions = unpadded("", source.read(index), "point")[:, :axes]
        for point in positions[spread(len(positions), 8)]:
            reaches.append(np.sort(np.linalg.norm(positions - point, axis=1))[: NEIGHBOURS + 1][-1])
    return float(f"{np.median(reaches):.2g}") or 1.0


def _describe_atoms(source: XyzSource, task: LabelledTask, options: DataOptions, pool: str | None) -> PointDescription:
    held, squares, components = [], 0.0, 0
    for index in range(len(source.labels)):
        atoms = source.read(index)[CELL_ROWS:]
        held.append(np.unique(atoms[:, 0].astype(int), return_counts=True))
        squares, components = squares + np.nansum(atoms[:, 4:] ** 2), components + np.isfinite(atoms[:, 4:]).sum()
    elements = np.unique(np.concatenate([numbers for numbers, _ in held]))
    forces = source.keys.forces if isinstance(task, Regression) else None
    description = PointDescription(
        task=task,
        cutoff=options.cutoff or ATOMS_CUTOFF,
        symmetry=options.symmetry or "rotation",
        pool=pool or "mean",
        elements=tuple(elements.tolist()),
        keys=source.keys.labels,
        forces=forces,
        skip_bad=options.skip_bad,
    )
    if not isinstance(task, Regression):
        return description
    counts, values = np.zeros((len(held), len(elements))), source.labels.numbers()
    for row, (numbers, amounts) in zip(counts, held, strict=True):
        row[elements.searchsorted(numbers)] = amounts
    fits = {"sum": _Fit.of(counts, values), "mean": _Fit.of(counts / counts.sum(1, keepdims=True), values)}
    if pool is None:  # a property that grows with the atoms is fitted far better by their counts
        pool = "sum" if forces or np.mean(fits["sum"].std / fits["mean"].std) < 1.001 else "mean"
    sizes = np.sqrt([squares / components]) if forces and squares else fits[pool].std
    scale = tuple(float(f"{value:.4g}") for value in sizes)
    task = Atomistic(task.target_names, (0.0,) * len(scale), scale, forces is not None)
    return replace(description, task=task, pool=pool, references=tuple(map(tuple, fits[pool].references.tolist())))


class _Fit(NamedTuple):
    references: np.ndarray  # (elements, targets)
    std: np.ndarray  # of what they leave

    @classmethod
    def of(cls, counts: np.ndarray, values: np.ndarray) -> Self:
        """Rounded, so that machines which sum in another order agree on a description."""
        references = np.linalg.lstsq(counts, values, rcond=1e-9)[0]
        references = np.vectorize(lambda value: float(f"{value:.11g}"))(references)
        return cls(references, np.maximum((values - counts @ references).std(0), 1e-6 * values.std(0) + 1e-30))
