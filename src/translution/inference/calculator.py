"""A trained run as an ASE calculator."""

import os
from importlib import import_module
from typing import Any

import torch

from translution.extras import require
from translution.runs.opening import open_run
from translution.training.world import choose_device


def ase_calculator(
    run: str | os.PathLike[str], *, device: str = "cpu", dtype: torch.dtype = torch.float64, backend: str = "auto"
) -> Any:
    """A calculator of energy, forces and stress from a run that learned one number from XYZ files.

    Its results are in the units of those files, which ASE takes for eV and Å. It reads the total charge and spin from
    `atoms.info`, keeps its neighbours between steps, and can be pickled. `dtype=torch.float32` is faster.

    Raises:
        ValueError: for any other run; and in a calculation, for an element, charge or spin that training lacked.

    Example:
        atoms = ase.io.read("molecule.xyz")  # needs a trained run
        atoms.calc = ase_calculator("runs/ethanol")
        forces = atoms.get_forces()  # (atoms, 3)
    """
    require("ase", "atoms")
    model, kind = open_run(run, device=(where := choose_device(str(device))), backend=backend)
    dtype = torch.float32 if dtype == torch.float64 and where.type == "mps" else dtype  # which has no float64
    potential = import_module("translution.inference.ase_potential").Potential
    return potential(model.to(dtype).requires_grad_(False), kind.potential(run))
