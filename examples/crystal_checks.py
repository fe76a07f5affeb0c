"""Tries a potential of one element as a simulation would: it relaxes the crystal, melts it, and grows it.

python examples/crystal_checks.py RUN Si
"""

import argparse
from functools import partial

import ase
import numpy as np
import torch
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.md.langevin import Langevin
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from ase.units import fs

from translution import ase_calculator
from translution.bench.measure import median_seconds, peak_bytes

CPU = torch.device("cpu")


def relax(atoms: ase.Atoms) -> None:
    atoms.set_cell(1.04 * atoms.cell, scale_atoms=True)
    BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-3, steps=200)
    print(f"The lattice constant is {atoms.get_volume() ** (1 / 3):.4f} Å.")


def melt(atoms: ase.Atoms, kelvin: float, picoseconds: float, femtoseconds: float) -> None:
    """A picosecond with a thermostat, and then none."""
    step, random = femtoseconds * fs, np.random.default_rng(0)
    Langevin(atoms, step, temperature_K=kelvin, friction=0.02 / fs, fixcm=False, rng=random).run(
        round(1000 * fs / step)
    )
    start, seen = atoms.get_positions(), []
    for number, _ in enumerate(VelocityVerlet(atoms, step).irun(round(1000 * picoseconds / femtoseconds))):
        if number % 5 == 0:
            closest = atoms.get_all_distances(mic=True)[np.triu_indices(len(atoms), 1)].min()
            seen.append((1000 * atoms.get_total_energy() / len(atoms), atoms.get_temperature(), closest))
    energies, temperatures, distances = np.array(seen).T
    drift = np.polyfit(np.linspace(0, picoseconds, len(energies)), energies, 1)[0]
    moved = np.linalg.norm(atoms.positions - start, axis=1).mean()
    print(
        f"At {temperatures.mean():.0f} K an atom moved by {moved:.1f} Å, and none came within {distances.min():.2f} Å."
    )
    print(f"The energy of an atom drifts by {drift:.2g} meV/ps, with a standard deviation of {energies.std():.2g} meV.")


def grow(*crystals: ase.Atoms) -> None:
    steps = {f"{len(atoms):,} atoms": partial(VelocityVerlet(atoms, fs).run, 1) for atoms in crystals}
    for name, seconds in median_seconds(steps, CPU, 10).items():
        print(f"A step of {name} takes {seconds:.3g} s and {(peak_bytes(steps[name], CPU) or 0) / 1e6:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("element", help="whose crystal is cubic")
    parser.add_argument("--kelvin", type=float, default=3500)
    parser.add_argument("--picoseconds", type=float, default=10)
    parser.add_argument("--femtoseconds", type=float, default=2, help="the time step")
    args = parser.parse_args()

    def crystal(*cells: int) -> ase.Atoms:
        atoms = bulk(args.element, cubic=True).repeat(cells)
        atoms.rattle(0.02)
        atoms.calc = ase_calculator(args.run, dtype=torch.float32)
        return atoms

    relax(crystal(1, 1, 1))
    melt(crystal(2, 2, 2), args.kelvin, args.picoseconds, args.femtoseconds)
    grow(crystal(5, 5, 5), crystal(5, 10, 25))


if __name__ == "__main__":
    main()
