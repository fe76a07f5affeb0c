"""Runs constant-energy dynamics with a trained run, and reports the energy's drift and how far the bonds stretched.

python examples/molecular_dynamics.py RUN molecule.xyz
"""

import argparse

import ase.io
import numpy as np
from ase import units
from ase.data import covalent_radii
from ase.md.verlet import VelocityVerlet

from translution import ase_calculator

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run")
parser.add_argument("structure", help="its first frame is the start")
parser.add_argument("--picoseconds", type=float, default=10)
parser.add_argument("--femtoseconds", type=float, default=0.5, help="the time step")
parser.add_argument("--kelvin", type=float, default=500)
options = parser.parse_args()

atoms = ase.io.read(options.structure, 0)
atoms.calc = ase_calculator(options.run)
spread = np.sqrt(units.kB * options.kelvin * atoms.get_masses())[:, None]
atoms.set_momenta(spread * np.random.default_rng(0).standard_normal((len(atoms), 3)))
radii = covalent_radii[atoms.numbers]
bonded = np.triu(atoms.get_all_distances() < 1.3 * (radii[:, None] + radii), 1)

energies, lengths = [], []
for _ in VelocityVerlet(atoms, options.femtoseconds * units.fs).irun(
    round(1000 * options.picoseconds / options.femtoseconds)
):
    energies.append(1000 * atoms.get_total_energy())
    lengths.append(atoms.get_all_distances()[bonded])

drift = np.polyfit(np.linspace(0, options.picoseconds, len(energies)), energies, 1)[0]
print(f"The total energy drifts by {drift:.2g} meV/ps, with a standard deviation of {np.std(energies):.2g} meV.")
print(f"The {bonded.sum()} bonds stayed between {np.min(lengths):.2f} and {np.max(lengths):.2f} Å.")
