"""A trained run as an ASE calculator."""

import os
from typing import Any, ClassVar

import torch

from translution.data.atoms.frames import frame_array
from translution.extras import require
from translution.runs.opening import open_run
from translution.training.world import choose_device


def ase_calculator(
    run: str | os.PathLike[str], *, device: str = "cpu", dtype: torch.dtype = torch.float64, backend: str = "auto"
) -> Any:
    """A calculator of energy, forces and stress from a run that learned one number from XYZ files.

    Its results are in the units of those files, which ASE takes for eV and Å.

    Raises:
        ValueError: for any other run; and in a calculation, for an element that the training data lacked.

    Example:
        atoms = ase.io.read("molecule.xyz")  # needs a trained run
        atoms.calc = ase_calculator("runs/ethanol")
        forces = atoms.get_forces()  # (atoms, 3)
    """
    calculators, where = require("ase.calculators.calculator", "atoms"), choose_device(str(device))
    model, found = open_run(run, device=where, backend=backend)
    kind, wide = found.potential(run), torch.float32 if where.type == "mps" else torch.float64  # which MPS lacks
    dtype = wide if dtype == torch.float64 else dtype
    model.to(dtype).requires_grad_(False)

    class Calculator(calculators.Calculator):  # type: ignore[name-defined]
        implemented_properties: ClassVar = ["energy", "free_energy", "forces", "stress"]

        @torch.enable_grad()
        def calculate(self, atoms: Any = None, *arguments: Any, **keywords: Any) -> None:
            super().calculate(atoms, *arguments, **keywords)
            example = kind.prepare("the structure", frame_array("the structure", self.atoms))
            elements = torch.tensor(example.features, device=where)
            positions, cell = (torch.tensor(array, dtype=wide, device=where) for array in example[1:])
            strain = torch.eye(3, dtype=wide, device=where, requires_grad=True)
            outputs = model(elements, positions.requires_grad_() @ strain, cell=cell @ strain)
            learned = outputs.to(wide).sum() * kind.scale
            gradient, virial = (x.cpu().numpy() for x in torch.autograd.grad(learned, (positions, strain)))
            energy = learned.item() + float(kind.reference(example)[0])
            self.results = {"energy": energy, "free_energy": energy, "forces": -gradient}
            if self.atoms.cell.rank == 3:
                stress = (virial + virial.T) / (2 * self.atoms.get_volume())
                self.results["stress"] = stress.flat[[0, 4, 8, 5, 2, 1]]

    return Calculator()
