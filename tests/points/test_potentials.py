"""What a file says of energy, forces, stress, charge and spin is learned; and a potential is safe to use."""

import copy
import pickle

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_stress
from torch.testing import assert_close

import translution
from translution.data.options import DataOptions
from translution.data.pipeline import open_data
from translution.ops.points import neighbours
from translution.tasks.atomistic import Atomistic

SMALL = {"dim": 16, "depth": 1, "heads": 2, "batch_size": 8, "lr": 0.01, "cutoff": 3.5, "quiet": True}


def cells(count, symbols=("Cu",), seed=0):
    """Strained, rattled cells of four atoms, labelled by EMT."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        atoms = bulk("Cu", cubic=True)
        atoms.symbols = random.choice(symbols, 4)
        atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.positions += random.normal(0, 0.08, (4, 3))
        atoms.calc = EMT()
        atoms.info |= {"energy": atoms.get_potential_energy(), "stress": atoms.get_stress()}
        atoms.arrays["forces"], atoms.calc = atoms.get_forces(), None
        found.append(atoms)
    return found


def written(path, frames, energy="energy", forces="forces", stress="stress", convert=lambda atoms, six: six):
    """By hand, since ASE writes a stress in one form only."""
    with path.open("a") as file:
        for atoms in frames:
            info = {key: value for key, value in atoms.info.items() if key not in ("energy", "stress")}
            info |= {energy: atoms.info["energy"]} if energy else {}
            info |= {stress: convert(atoms, atoms.info["stress"])} if stress else {}
            keys = [
                f'{key}="{" ".join(map(str, np.ravel(value)))}"'
                for key, value in {"Lattice": atoms.cell, **info}.items()
            ]
            print(len(atoms), file=file)
            print(f"Properties=species:S:1:pos:R:3{f':{forces}:R:3' if forces else ''}", *keys, file=file)
            for symbol, position, force in zip(atoms.symbols, atoms.positions, atoms.arrays["forces"], strict=True):
                print(symbol, *position, *(force * (-1 if "grad" in forces else 1) if forces else ()), file=file)
    return path


def nine(atoms, six):
    return six[[0, 5, 4, 5, 1, 3, 4, 3, 2]]


def virial(atoms, six):
    return -nine(atoms, six) * atoms.get_volume()


def targets(path, **options):
    return (split := open_data(path, DataOptions(**options)).split("train")).examples(range(len(split)))[1]


FRAMES = cells(12)
NAMED = [
    {"convert": nine},
    {"stress": "virial", "convert": virial},
    {"stress": "virials", "convert": lambda atoms, six: -six * atoms.get_volume()},
    {"energy": "REF_energy", "forces": "REF_forces", "stress": "REF_stress"},
    {"energy": "TotEnergy", "forces": "force", "stress": "Virial", "convert": virial},
    {"energy": "free_energy", "forces": "gradients", "stress": "stresses"},
]


@pytest.mark.parametrize("names", NAMED, ids=range(len(NAMED)))
def test_every_usual_name_gives_the_same_targets_also_in_files_that_were_joined(tmp_path, names):
    expected = targets(written(tmp_path / "plain.xyz", FRAMES))
    assert expected.shape[1] == 1 + 6 + 12 and expected.isfinite().all()
    assert_close(targets(written(tmp_path / "named.xyz", FRAMES, **names)), expected)
    assert_close(targets(written(written(tmp_path / "joined.xyz", FRAMES[:5]), FRAMES[5:], **names)), expected)


def test_each_quantity_is_learned_from_whichever_frames_have_it(tmp_path):
    path, frames = tmp_path / "a.xyz", cells(160)
    written(path, frames[:130], forces=None, stress=None)
    written(path, frames[130:145], energy=None, stress=None)
    written(path, frames[145:], forces=None)
    known = targets(path).isfinite()[:, [0, 1, 7]].unique(dim=0).tolist()
    assert known == [[False, False, True], [True, False, False], [True, True, False]]
    metrics = translution.train(path, tmp_path / "run", steps=3, val_fraction=0.3, **SMALL)
    assert np.isfinite([metrics[key] for key in ("mae", "force_mae", "stress_mae")]).all()


def test_a_stress_in_another_unit_is_asked_about(tmp_path):
    expected = targets(written(tmp_path / "ase.xyz", FRAMES))
    for unit, factor in {"GPa": 160.21766, "kbar": -1602.1766}.items():
        path = written(tmp_path / f"{unit}.xyz", FRAMES, convert=lambda atoms, six, factor=factor: six * factor)
        with pytest.raises(ValueError, match="--stress-unit"):
            open_data(path)
        assert_close(targets(path, stress_unit=unit), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("key", "factor"), [("energy", 8), ("band_gap", 1), ("formation_energy", None), ("y", None)])
def test_cells_of_one_size_are_summed_or_averaged_by_the_targets_name_or_it_asks(tmp_path, key, factor):
    (path := tmp_path / "a.xyz").write_text(f"1\n{key}=3.5\nCu 0 0 0\n")
    written(path, FRAMES, key, None, None)
    if factor is None:
        with pytest.raises(ValueError, match="--pool sum or --pool mean"):
            open_data(path)
        return
    translution.train(path, tmp_path / "run", steps=2, **SMALL)
    small, large = translution.predict(tmp_path / "run", [FRAMES[0], FRAMES[0].repeat(2)])
    assert large["value"] == pytest.approx(factor * small["value"], rel=1e-4)


def test_an_energy_per_atom_has_the_forces_of_the_total(tmp_path):
    frames = [atoms.copy() for atoms in FRAMES]
    for atoms in frames:
        atoms.info["energy"] /= 4
    translution.train(
        written(tmp_path / "a.xyz", frames, "energy_per_atom", stress=None), tmp_path / "run", steps=2, **SMALL
    )
    small, large = translution.predict(tmp_path / "run", [atoms := frames[0], atoms.repeat(2)])
    assert large["value"] == pytest.approx(small["value"], rel=1e-4)
    np.testing.assert_allclose(large["forces"][:4], small["forces"], atol=1e-5)
    atoms.calc = translution.ase_calculator(tmp_path / "run")
    assert atoms.get_potential_energy() == pytest.approx(4 * small["value"], rel=1e-4)


def test_charge_and_spin_are_inputs_where_they_vary(tmp_path):
    frames = cells(40)
    for atoms, ion in zip(frames, [0, 1] * 20, strict=True):
        atoms.info |= {"charge": ion, "spin": 1 + ion, "energy": atoms.info["energy"] + 12.6 * ion}
    translution.train(written(tmp_path / "a.xyz", frames), tmp_path / "run", steps=120, **SMALL)
    (atoms := cells(1, seed=1)[0]).calc, energies = translution.ase_calculator(tmp_path / "run"), []
    for ion in (0, 1):
        atoms.info |= {"charge": ion, "spin": 1 + ion}
        energies.append(atoms.get_potential_energy())
    assert energies[1] - energies[0] == pytest.approx(12.6, abs=0.5)
    for info, cause in (({"charge": 2, "spin": 1}, "has charge=2"), ({"charge": 1}, "gives no spin")):
        atoms.info = info
        with pytest.raises(ValueError, match=cause):
            translution.predict(tmp_path / "run", [atoms])


@pytest.fixture(scope="module")
def alloy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alloy")
    translution.train(written(folder / "a.xyz", cells(80, ("Cu", "Ni"))), folder / "run", steps=200, **SMALL)
    return folder / "run"


def test_stress_is_learned_and_all_ways_to_it_agree(alloy, tmp_path):
    frames = cells(8, ("Cu", "Ni"), seed=1)
    metrics = translution.evaluate(alloy, written(tmp_path / "new.xyz", frames))
    assert metrics["stress_mae"] < 0.4 * metrics["baseline_stress_mae"]
    found = np.array([answer["stress"] for answer in translution.predict(alloy, frames)])
    assert abs(found - [atoms.info["stress"] for atoms in frames]).mean() == pytest.approx(
        metrics["stress_mae"], rel=1e-3
    )
    frames[0].calc = translution.ase_calculator(alloy)
    np.testing.assert_allclose(frames[0].get_stress(), found[0], atol=1e-5)
    frames[0].set_cell([3, 4, 5, 65, 95, 110], scale_atoms=True)  # which also brings atoms within the core
    np.testing.assert_allclose(frames[0].get_stress(), calculate_numerical_stress(frames[0], 1e-6), atol=1e-5)


def test_two_atoms_repel_ever_more_below_the_datas_distances(alloy):
    dimers = [ase.Atoms("Cu2", [(0, 0, 0), (0, 0, apart)]) for apart in np.arange(1.6, 0.05, -0.1)]
    answers = translution.predict(alloy, dimers)
    energies = np.array([answer["value"] for answer in answers])
    assert (np.diff(energies) > 0).all() and all(answer["forces"][1][2] > 0 for answer in answers)
    assert energies[11] == pytest.approx(1477, rel=0.02)  # ZBL's at 0.5 Å


def test_the_baseline_does_not_hide_a_shift(alloy, tmp_path):
    for atoms in (frames := cells(8, ("Cu", "Ni"), seed=1)):
        atoms.info["energy"] += 5
    assert translution.evaluate(alloy, written(tmp_path / "a.xyz", frames))["baseline_mae"] == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize(("symbols", "shift"), [(("Cu",), 0), (("Cu", "Al"), 0), (("Cu",), -3)])
def test_fine_tuning_keeps_what_was_learned_and_refits_only_the_references(alloy, tmp_path, symbols, shift):
    for atoms in (frames := cells(20, symbols, seed=2)):
        atoms.info["energy"] += shift
    translution.train(written(tmp_path / "a.xyz", frames), tmp_path / "run", init=alloy, steps=1, lr=1e-9, quiet=True)
    probes = [*cells(1, ("Ni",), seed=3), *cells(1, seed=3)]
    before, after = (translution.predict(run, probes) for run in (alloy, tmp_path / "run"))
    for old, new, moved in zip(before, after, (0, shift), strict=True):
        np.testing.assert_allclose(new["forces"], old["forces"], atol=1e-5)
        assert new["value"] - old["value"] == pytest.approx(moved, abs=0.1 if moved else 1e-5)
    assert len(translution.predict(tmp_path / "run", frames)) == 20


def test_atoms_with_the_calculator_can_be_copied_and_pickled(alloy):
    (atoms := cells(1)[0]).calc = translution.ase_calculator(alloy)
    energy = atoms.get_potential_energy()
    for own in (copy.deepcopy(atoms), pickle.loads(pickle.dumps(atoms))):
        own.calc.reset()
        assert own.get_potential_energy() == energy


def test_a_split_can_be_sent_to_a_spawned_worker(tmp_path):
    split = open_data(written(tmp_path / "a.xyz", FRAMES)).split("train")
    assert_close(pickle.loads(pickle.dumps(split)).examples([0, 1]), split.examples([0, 1]))


@pytest.mark.parametrize("periodic", [True, False])
def test_the_kept_list_of_neighbours_changes_no_force(alloy, monkeypatch, periodic):
    (atoms := cells(1)[0].repeat(2)).pbc, random = periodic, np.random.default_rng(0)
    atoms.calc, searches, search = translution.ase_calculator(alloy), [], neighbours._search
    monkeypatch.setattr(neighbours, "_search", lambda *args: searches.append(args[3]) or search(*args))
    for step in range(16):
        atoms.positions += random.normal(0, 0.02, atoms.positions.shape)
        atoms.set_cell(atoms.cell * (1 + 0.02 * (step == 12)))
        expected = translution.predict(alloy, [atoms])[0]["forces"] if step % 3 == 0 else atoms.get_forces()
        assert_close(torch.tensor(atoms.get_forces()), torch.tensor(np.array(expected)), rtol=0, atol=1e-4)
    assert 2 <= sum(cutoff > 3.5 for cutoff in searches) <= 6


@pytest.mark.parametrize(("error", "slope"), [(0.001, 0.01), (0.1, 0.5**0.5), (100, 1)])
def test_the_gradient_of_an_atoms_energy_fades_with_its_error(error, slope):
    task = Atomistic(("energy",), (0.0,), (1.0,), with_forces=True, soft=0.1)
    outputs = torch.tensor([[4.0 * error, *[0] * 12]], requires_grad=True)
    task.loss(outputs, torch.zeros(1, 13)).backward()
    assert 4 * outputs.grad[0, 0] == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize(
    ("stretch", "periodic", "cutoff"), [(1, True, 5), (1.1, True, 5.5), (2, True, 6), (2, False, 5)]
)
def test_the_default_cutoff_is_longer_in_an_open_crystal(tmp_path, stretch, periodic, cutoff):
    for atoms in (frames := cells(20)):
        atoms.set_cell(stretch * atoms.cell, scale_atoms=True)
        atoms.info |= {} if periodic else {"pbc": "F F F"}
    data = open_data(written(tmp_path / "a.xyz", frames, stress=None), DataOptions())
    assert data.kind.cutoff == pytest.approx(cutoff, abs=0.11)


@pytest.mark.parametrize(("options", "degree"), [({}, 4), ({"symmetry": "translation"}, 0), ({"model": "points-a"}, 2)])
def test_a_few_structures_with_forces_get_finer_angles(tmp_path, options, degree):
    translution.train(written(tmp_path / "a.xyz", cells(12)), tmp_path / "run", steps=1, quiet=True, **options)
    layers = [m for m in translution.load(tmp_path / "run").modules() if isinstance(m, translution.PointTranslution)]
    assert {layer.basis.degree for layer in layers} == {degree}
