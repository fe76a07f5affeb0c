"""Atoms, whose targets are fitted on the counts of their elements before the model learns what is left."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from translution.checks import some
from translution.data.atoms import fitting, references
from translution.data.atoms.frames import CELL_ROWS, Frame, read_frames, symbols
from translution.data.atoms.quantities import STRESS_UNITS, VOIGT, is_named, is_state
from translution.data.atoms.states import encoded, input_states, states_of
from translution.data.atoms.xyz import XYZ, XyzSource, is_xyz
from translution.data.files import Reading
from translution.data.kind import Batch
from translution.data.labelled import Input, LabelledSplit
from translution.data.points import Example, PointKind, Points, applied, padded
from translution.tasks.atomistic import Atomistic
from translution.tasks.base import LabelledTask
from translution.tasks.regression import Regression


@dataclass(frozen=True, kw_only=True)
class Atoms(PointKind):
    name, holds, noun = "atoms", "atoms", "structures"
    readers, flags = (XYZ,), ("cutoff", "symmetry", "core", "stress_unit", *fitting.WEIGHTS)

    elements: tuple[int, ...]  # atomic numbers, ascending; and then any that fine-tuning added
    references: tuple[tuple[float, ...], ...] = ()  # for each element, its part of each target
    keys: tuple[str, ...]  # the labels' names in the comment lines
    forces: str | None = None  # the name of their column
    stress: str | None = None  # the name of its key
    stress_unit: str = "ase"
    states: tuple[str, ...] = ()  # of charge and spin
    radii: tuple[float, ...] = ()  # of the repulsive core
    per_atom: bool = False  # whether the target is the energy over the number of atoms

    def __post_init__(self) -> None:
        if self.references and [*map(len, self.references)] != [len(self.task.outputs)] * len(self.elements):
            raise ValueError("expected a reference for each element and target")
        if len({*self.elements}) < len(self.elements) or self.stress_unit not in STRESS_UNITS:
            raise ValueError("expected each element once, and a known unit of stress")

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
        regression, inputs = isinstance(train.task, Regression), not any(map(is_state, source.wanted.labels))
        kind = cls(
            task=train.task,
            skip_bad=reading.options.skip_bad,
            cutoff=reading.get("cutoff") or fitting.cutoff_for(train),
            symmetry=reading.get("symmetry", "rotation"),
            pool=cls.pool_in(reading) or "mean",
            elements=tuple(dict.fromkeys([*(earlier.elements if earlier else ()), *source.elements.tolist()])),
            keys=source.wanted.labels,
            forces=source.wanted.forces if regression else None,
            stress=source.wanted.stress if regression else None,
            states=states_of(source.states, earlier.states if earlier else ()) if inputs else (),
        )
        if not regression:
            return kind
        if not len(labelled := train.members[source.known[train.members]]):
            raise ValueError(f"no training frame of {train.name} has {some(kind.keys)}")
        first = earlier if earlier and train.task is earlier.task else None
        kind = (
            fitting.continued(kind, first, train, reading) if first else fitting.fitted(kind, source, labelled, reading)
        )
        return fitting.with_derivatives(kind, splits, reading, first)

    @property
    def best(self) -> str:  # type: ignore[override]
        return "potential" if self.second_order and self.symmetry == "rotation" else ""

    @property
    def of_energy(self) -> bool:
        return len(self.keys) == 1 and (is_named("energy", self.keys[0]) or "atomi" in self.keys[0].lower())

    @property
    def channels(self) -> int:
        return len(self.elements)

    @property
    def contents(self) -> str:
        states = f", with {some(self.states, 8)}" * bool(input_states(self.states))
        return f"atoms of {symbols(self.elements)}{states}{', and a repulsive core' * bool(self.radii)}"

    @property
    def second_order(self) -> bool:
        return bool(self.forces or self.stress)

    def model_options(self) -> dict[str, Any]:
        core = {"core": self.radii, "nuclei": self.elements, "unit": self.scale} if self.radii else {"core": ()}
        return super().model_options() | {"states": len(input_states(self.states)), **core}

    def usual_points(self, train: Any) -> float:
        return float(train.source.counts[train.members].sum(1).mean())

    def targets(self, source: Any) -> np.ndarray:
        counts, task = self.counts(source), self.task
        if not isinstance(task, Regression):
            return task.targets(source.labels)
        left = task.values(source.labels) - references.weights_of(counts, self.pool) @ np.array(self.references)
        return np.where(source.known[:, None], left / task.target_std, np.inf).astype(np.float32)

    def check(self, split: LabelledSplit, notes: list[str]) -> None:
        """`targets` has met every element."""
        for index in {repr(split.source.states[index]): index for index in split.members[::-1].tolist()}.values():
            self.example(split.source, index)

    def prepare(self, name: str, raw: Frame) -> Example:
        rows, state = raw.rows, encoded(name, raw.state, self.states)
        return Example(
            self._places(name, rows[CELL_ROWS:, 0]), rows[CELL_ROWS:, 1:4], rows[:CELL_ROWS, 1:4], raw.volume, state
        )

    def batch_targets(self, split: LabelledSplit, rows: np.ndarray) -> Tensor:
        task: Any = self.task
        parts, frames = [super().batch_targets(split, rows)], split.members[rows].tolist()
        if self.stress:
            stresses = [split.source.stresses[frame] or ([np.inf * task.stress_std] * 6, True) for frame in frames]
            units = [[1 if own else STRESS_UNITS[self.stress_unit]] for _, own in stresses]
            parts.append(torch.tensor([values for values, _ in stresses]) * torch.tensor(units) / task.stress_std)
        if self.forces:
            forces = [np.nan_to_num(split.source.read(frame).rows[CELL_ROWS:, 4:], nan=np.inf) for frame in frames]
            parts.append((padded(forces, np.nan).flatten(1) / self.scale).float())
        return torch.cat(parts, 1)

    def outputs(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> Batch:
        if not self.second_order:
            return super().outputs(module, inputs, targets, device)
        task: Any = self.task
        energies, forces, stress = self.derivatives(module, inputs.to(device), with_stress=bool(self.stress))
        parts = [energies, *[forces.flatten(1)] * bool(self.forces)]
        if stress is not None:
            parts.insert(1, stress * (self.scale * STRESS_UNITS[self.stress_unit] / task.stress_std))
        return torch.cat([part.to(energies.dtype) for part in parts], 1), targets.to(device)

    def derivatives(
        self, module: nn.Module, points: Points, *, with_stress: bool, **keywords: Any
    ) -> tuple[Tensor, Tensor, Any]:
        """The model's outputs, and in their unit the forces and the stress. What has no volume has a stress of 0."""
        learning, positions = torch.is_grad_enabled(), points.positions.requires_grad_()
        with torch.enable_grad():
            energies = applied(module, points._replace(cell=points.cell.requires_grad_(with_stress)), **keywords)
            total = (energies[:, 0] * points.present.sum(1) if self.per_atom else energies).sum()
            inputs = (positions, points.cell)[: 1 + with_stress]
            slopes = torch.autograd.grad(total, inputs, create_graph=learning, materialize_grads=True)
        if not with_stress:
            return energies, -slopes[0], None
        virials = positions.detach().mT @ slopes[0] + points.cell.detach().mT @ slopes[1]  # the derivative by a strain
        volumes = points.volume.where(points.volume > 0, torch.inf)[:, None]
        return energies, -slopes[0], (virials + virials.mT).flatten(1)[:, VOIGT] / (2 * volumes)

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
        for index, (name, frame) in enumerate(read_frames(file)):
            yield {"file": str(file), "index": index}, self.prepare(name, frame)

    def inputs_of(self, name: str, value: Any) -> Iterator[Input]:
        if not hasattr(value, "get_atomic_numbers"):
            raise ValueError(f"{name} is a {type(value).__name__}, expected a path or an ase.Atoms")
        yield {}, self.prepare(name, Frame.of(name, value))

    def answer(self, example: Example, outputs: Tensor, top: int) -> dict[str, Any]:
        if not isinstance(task := self.task, Atomistic):
            return super().answer(example, outputs, top)
        values, forces, stress = task.parts(outputs[None].double())
        answer = task.answer(task.predictions(values)[0] + torch.from_numpy(self.reference(example)), top)
        if self.forces:
            answer["forces"] = (forces[0, : len(example.positions)] * self.scale).tolist()
        if self.stress and example.volume:
            answer["stress"] = (stress[0] * task.stress_std).tolist()
        return answer

    def potential(self, run: object) -> Any:
        return self if {*map(len, self.references)} == {1} else super().potential(run)

    def _places(self, name: str, numbers: np.ndarray) -> np.ndarray:
        matches = numbers[:, None] == np.array(self.elements)
        if not (known := matches.any(1)).all():
            unseen, held = symbols(np.unique(numbers[~known])), symbols(self.elements)
            raise ValueError(f"{name} has the element {unseen}, which the training data lacks (it has {held})")
        return matches.argmax(1)

    def counts(self, source: XyzSource) -> np.ndarray:
        """(frames, elements)."""
        for frame in np.flatnonzero(source.counts[:, ~np.isin(source.elements, self.elements)].any(1))[:1]:
            self.example(source, frame)  # which names it
        counts = np.zeros((len(source.counts), len(self.elements)))
        counts[:, self._places(some(source.files), source.elements)] = source.counts
        return counts
