"""A trained run as an ASE calculator."""

import os
from typing import Any, ClassVar

import torch

from translution.data.description import PointDescription
from translution.data.files import require
from translution.data.points import example_of, reference
from translution.data.xyz import frame_array
from translution.training.evaluation import open_run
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
    if not isinstance(found, PointDescription) or {*map(len, found.references)} != {1}:
        raise ValueError(f"{run} was not trained on one energy from XYZ files, so it is no calculator")
    description: Any = found
    model.to(dtype).requires_grad_(False)

    class Calculator(calculators.Calculator):  # type: ignore[name-defined]
        implemented_properties: ClassVar = ["energy", "free_energy", "forces", "stress"]

        @torch.enable_grad()
        def calculate(self, atoms: Any = None, *arguments: Any, **keywords: Any) -> None:
            super().calculate(atoms, *arguments, **keywords)
            example = example_of("the structure", frame_array(self.atoms), description)
            elements, positions, cell = (torch.tensor(array, device=where) for array in example)
            strain = torch.eye(3, dtype=torch.float64, device=where, requires_grad=True)
            outputs = model(elements, positions.requires_grad_() @ strain, cell=cell @ strain)
            learned = outputs.double().sum() * description.task.target_std[0]
            gradient, virial = (x.cpu().numpy() for x in torch.autograd.grad(learned, (positions, strain)))
            energy = learned.item() + float(reference(example, description)[0])
            self.results = {"energy": energy, "free_energy": energy, "forces": -gradient}
            if self.atoms.cell.rank == 3:
                stress = (virial + virial.T) / (2 * self.atoms.get_volume())
                self.results["stress"] = stress.flat[[0, 4, 8, 5, 2, 1]]

    return Calculator()
