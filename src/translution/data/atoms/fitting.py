"""The cutoff, references, scales, weights and core that training frames call for."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from translution.checks import some
from translution.data.atoms import references
from translution.data.atoms.core import core_radii
from translution.data.atoms.frames import CELL_ROWS, Frame
from translution.data.atoms.quantities import STRESS_UNITS
from translution.data.atoms.xyz import XyzSource
from translution.data.files import Reading
from translution.tasks.atomistic import Atomistic

WEIGHTS = {"energy_weight": 2.0, "force_weight": 1.0, "stress_weight": 0.15}
SOFT = 0.1  # see `Atomistic`
CUTOFFS, NEIGHBOURS = (5.0, 6.0), 45  # in Å; and the atoms that the cutoff should hold
_SAMPLED_ATOMS = 20_000  # for an earlier model's errors
_CPU = torch.device("cpu")


def cutoff_for(train: Any) -> float:
    """The shortest for molecules and dense solids, and longer for open ones, whose atoms have few neighbours."""
    frames = map(train.source.read, train.members[:: 1 + len(train) // 256].tolist())
    return round(float(np.clip(np.cbrt(NEIGHBOURS * _atomic_volume(frames) * 3 / (4 * np.pi)), *CUTOFFS)), 1)


def fitted(kind: Any, source: XyzSource, frames: np.ndarray, reading: Reading) -> Any:
    """With new references, and the scale that they leave."""
    task = kind.task
    counts, values = kind.counts(source)[frames], task.values(source.labels)[frames]
    pool = kind.pool_in(reading) or references.pool_for(kind.keys, kind.of_energy, counts, values)
    found, left = references.fitted(counts, values, pool)
    squares, components = source.force_sums[frames].sum(0)
    scale = tuple(
        float(f"{size:.4g}") for size in (np.sqrt([squares / components]) if kind.forces and squares else left)
    )
    task = Atomistic(task.target_names, (0.0,) * len(scale), scale, kind.forces is not None)
    per_atom = pool == "mean" and bool(
        kind.forces or kind.stress or (kind.of_energy and "atom" in kind.keys[0].lower())
    )
    return replace(kind, task=task, pool=pool, references=references.stored(found), per_atom=per_atom)


def continued(kind: Any, earlier: Any, train: Any, reading: Reading) -> Any:
    """With an earlier run's scale, and its references unless they no longer serve."""
    task = kind.task
    source, model = train.source, reading.get("model") and reading.settled["model"]().requires_grad_(False)
    frames = [frame for frame in _sampled(train) if source.known[frame]]
    learned, alone = np.zeros((len(frames), len(task.outputs))), replace(earlier, forces=None, stress=None)
    for row, frame in zip(learned, frames, strict=True) if model else ():
        with suppress(ValueError):  # it has a new element or state
            row[:] = alone.outputs(model, alone.collate([alone.example(source, frame)]), torch.empty(0), _CPU)[0][0]
    weights, values = references.weights_of(kind.counts(source)[frames], kind.pool), task.values(source.labels)[frames]
    moved = references.refitted(np.array(earlier.references), weights, values, learned * task.target_std)
    if moved is not None:
        reading.notes.append("The elements' references are fitted again, to what the first run's model leaves.")
    return replace(
        kind, references=earlier.references if moved is None else references.stored(moved), per_atom=earlier.per_atom
    )


def with_derivatives(kind: Any, splits: Mapping[str, Any], reading: Reading, earlier: Any) -> Any:
    """With the loss's terms, the stress's scale and the core."""
    task, train = kind.task, splits["train"]
    source, options, unit, stress_std = train.source, reading.options, reading.get("stress_unit", "ase"), 0.0
    if kind.stress:
        volume = _atomic_volume(_stressed(source))
        stress_std = float(f"{kind.scale / volume * STRESS_UNITS[unit]:.4g}")
        sizes = [max(map(abs, stress[0])) for stress in source.stresses if stress and stress[1]] or [0]
        named = re.search("gpa|kbar", kind.stress)
        if not reading.get("stress_unit") and (named or np.median(sizes) > max(1, 20 * stress_std)):
            raise ValueError(
                f"{kind.stress} in {train.name} is usually about {np.median(sizes):.3g}, which may not be an "
                "energy over a volume; say which unit it has with --stress-unit ase, GPa or kbar"
            )
    usual = task.weights if earlier else WEIGHTS.values() if kind.second_order else (1.0, 1.0, 1.0)
    weights = [
        own if (given := getattr(options, name)) is None else given for name, own in zip(WEIGHTS, usual, strict=True)
    ]
    soft = task.soft if earlier else SOFT * bool(kind.forces)
    task = replace(task, with_forces=bool(kind.forces), stress_std=stress_std, weights=tuple(weights), soft=soft)
    total = kind.of_energy and (kind.pool == "sum" or kind.per_atom)
    if options.core == "yes" and not total:
        raise ValueError(f"--core is for an energy, but the target is {some(kind.keys)}")
    shortest = (split.source.shortest for name, split in splits.items() if name != "test")
    radii = (
        core_radii(shortest, kind.elements, earlier.radii if earlier else ()) if total and options.core != "no" else ()
    )
    return replace(kind, task=task, stress_unit=unit, radii=radii)


def _atomic_volume(frames: Iterable[Frame]) -> float:
    return np.median([frame.volume / (len(frame.rows) - CELL_ROWS) for frame in frames])


def _stressed(source: XyzSource) -> list[Frame]:
    frames = [index for index, stress in enumerate(source.stresses) if stress]
    return [source.read(index) for index in frames[:: 1 + len(frames) // 256]]


def _sampled(train: Any) -> list[int]:
    """Some frames of the training split, with the first that has each element."""
    source = train.source
    frames = np.array(train.sample(len(train)))
    enough = np.searchsorted(np.maximum(source.counts[frames].sum(1), 40).cumsum(), _SAMPLED_ATOMS) + 1
    firsts = ((source.counts[frames] > 0) & source.known[frames, None]).argmax(0)
    return [*dict.fromkeys([*frames[:enough].tolist(), *frames[firsts].tolist()])]
