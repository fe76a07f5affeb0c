"""A model and its preprocessing as an ASE calculator. Importing this needs ASE."""

from typing import Any

import torch
from ase.calculators.calculator import Calculator, all_changes

from translution.data.atoms.frames import Frame
from translution.data.atoms.quantities import Held
from translution.ops.points.neighbours import Verlet

SKIN = 0.1  # of the cutoff
_NAME = "the structure"


class Potential(Calculator):
    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: Any, kind: Any) -> None:
        super().__init__()
        self.model, self.kind, self._neighbours = model, kind, Verlet(SKIN * kind.cutoff)

    def check_state(self, atoms: Any, tol: float = 1e-15) -> list[str]:
        """ASE does not look at `info`, where the charge and the spin are."""
        return super().check_state(atoms, tol) or ["info"] * (
            Held(_NAME, atoms).state() != Held(_NAME, self.atoms).state()
        )

    @torch.no_grad()
    def calculate(self, atoms: Any = None, properties: Any = ("energy",), system_changes: Any = all_changes) -> None:
        super().calculate(atoms, properties, system_changes)
        kind, example = self.kind, self.kind.prepare(_NAME, Frame.of(_NAME, self.atoms))
        volume = float(self.atoms.cell.volume)
        points = kind.collate([example._replace(volume=volume)]).to(self.model.embedding.device)
        found = kind.derivatives(self.model, points, with_stress=True, cache=self._neighbours)
        learned, forces, stress = (part[0].cpu().double().numpy() * kind.scale for part in found)
        energy = float((learned + kind.reference(example))[0]) * (len(forces) if kind.per_atom else 1)
        self.results = {"energy": energy, "free_energy": energy, "forces": forces} | (
            {"stress": stress} if volume else {}
        )
