"""Trains a potential and MACE for the same time, and scores their forces, energy, stress and speed of dynamics.

    python -m venv mace && mace/bin/pip install mace-torch    # it pins an older e3nn
    python examples/points_against_mace.py train.xyz test.xyz --mace mace/bin/python --seconds 300

Ours gets no flag but the time, which covers its whole command. MACE runs in float32 through its own trainer, for
the epochs that fit the time by a first, short run; its start-up is not counted. Their last quarter is its second stage,
which weighs energy and stress more. Its validation error chooses its size and rate.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import ase.io
import numpy as np


def scores(calculator: Any, test: Path) -> dict[str, float]:
    """Mean errors in meV, Å and atoms; and for a crystal, steps a second on 512 atoms of its first element."""
    errors: dict[str, list[Any]] = {"forces": [], "energy": [], "stress": []}
    for atoms in (frames := ase.io.read(test, ":")):
        known, atoms.calc = atoms.calc.results, calculator
        errors["forces"] += [*(atoms.get_forces() - known["forces"]).ravel()]
        errors["energy"] += [(atoms.get_potential_energy() - known["energy"]) / len(atoms)]
        errors["stress"] += [*(atoms.get_stress() - known["stress"])] if "stress" in known else []
    found = {name: round(1000 * float(np.abs(own).mean()), 3) for name, own in errors.items() if own}
    return found | ({"steps_a_second": pace(calculator, frames[0].symbols[0])} if frames[0].pbc.all() else {})


def pace(calculator: Any, element: str) -> float:
    from ase.build import bulk
    from ase.md.verlet import VelocityVerlet

    atoms = bulk(element, cubic=True).repeat(4)
    atoms.rattle(0.05)
    atoms.calc, dynamics = calculator, VelocityVerlet(atoms, ase.units.fs)
    dynamics.run(1)
    start = time.perf_counter()
    while time.perf_counter() - start < 4:
        dynamics.run(1)
    return round((dynamics.nsteps - 1) / (time.perf_counter() - start), 2)


def train_mace(args: argparse.Namespace, size: str, lr: float, epochs: int) -> tuple[Path, float, float]:
    """Its model, the seconds of an epoch after the first, and its last validation error of the forces."""
    folder = args.out / f"mace-{size}-{lr}-{epochs}"
    stress = "stress" in ase.io.read(args.train, 0).calc.results
    flags = {"name": "mace", "work_dir": folder, "train_file": args.out / "train.xyz", "valid_fraction": 0.1}
    flags |= {"E0s": "average", "hidden_irreps": size, "r_max": 5, "lr": lr, "batch_size": args.batch_size}
    flags |= {"max_num_epochs": epochs, "scheduler": "ExponentialLR", "lr_scheduler_gamma": 0.1 ** (1 / epochs)}
    flags |= {"default_dtype": "float32", "device": "cpu", "ema_decay": 0.99, "plot": False, "log_level": "ERROR"}
    flags |= {"start_swa": epochs - max(1, epochs // 4), "energy_weight": 100}  # the forces' weight is 100 too
    flags |= {"loss": "stress", "stress_weight": 1000, "swa_stress_weight": 10_000} if stress else {}
    words = [f"--{name}={value}" for name, value in flags.items()]
    if not (model := folder / "mace_stagetwo.model").exists():
        subprocess.run([args.mace, "-W", "ignore", "-m", "mace.cli.run_train", *words, "--ema", "--swa"], check=True)
    log = next(folder.glob("logs/*_debug.log")).read_text()
    ends, errors = zip(*re.findall(r"(?m)^(\S+ \S+) INFO: Epoch \d+:.*RMSE_F= *([\d.]+)", log), strict=True)
    seconds = (datetime.fromisoformat(ends[-1]) - datetime.fromisoformat(ends[0])).total_seconds()
    return model, seconds / (epochs - 1), float(errors[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--mace", default=sys.executable, help="a Python that has mace-torch")
    parser.add_argument("--entries", nargs="+", choices=["ours", "mace"], default=["ours", "mace"])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--sizes", nargs="+", default=["32x0e", "32x0e+32x1o"])
    parser.add_argument("--rates", nargs="+", type=float, default=[0.01, 0.02])
    parser.add_argument("--batch-size", type=int, default=2, help="MACE's")
    parser.add_argument("--out", type=Path, default=Path("runs/against-mace"))
    parser.add_argument("--score", type=Path, help=argparse.SUPPRESS)  # a model, when MACE's Python runs this file
    args = parser.parse_args()
    if args.score:
        from mace.calculators import MACECalculator

        print(json.dumps(scores(MACECalculator(model_paths=str(args.score), default_dtype="float32"), args.test)))
        return

    args.out.mkdir(parents=True, exist_ok=True)
    if "ours" in args.entries:
        import torch

        from translution import ase_calculator, train

        train(args.train, args.out / "ours", time=args.seconds, resume=True, quiet=True)
        print(
            "ours:", json.dumps(scores(ase_calculator(args.out / "ours", dtype=torch.float32), args.test)), flush=True
        )
    if "mace" in args.entries:
        for atoms in (frames := ase.io.read(args.train, ":")):  # under the names that MACE reads
            for name, value in atoms.calc.results.items():
                (atoms.arrays if name == "forces" else atoms.info)[f"REF_{name}"] = value
        ase.io.write(args.out / "train.xyz", frames, write_results=False)
        runs = []
        for size, lr in itertools.product(args.sizes, args.rates):
            epochs = max(2, round(args.seconds / train_mace(args, size, args.rates[0], 2)[1]))
            model, seconds, error = train_mace(args, size, lr, epochs)
            print(
                f"MACE, {size} at {lr}: {epochs} epochs in {epochs * seconds:.0f} s, validation RMSE {error}",
                flush=True,
            )
            runs.append((error, model))
        command = [args.mace, __file__, args.train, args.test, "--score", min(runs)[1]]
        print("MACE:", subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1])


if __name__ == "__main__":
    main()
