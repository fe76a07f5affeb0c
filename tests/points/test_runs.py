"""From files of molecules and clouds to a run, its predictions and its calculator."""

import json

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

import translution
from training.tiny import history, interrupt

SMALL = {"dim": 16, "depth": 1, "heads": 2, "batch_size": 16, "lr": 0.01}


@pytest.fixture(scope="module")
def run(molecules, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "springs"
    translution.train(molecules, out=out, steps=250, **SMALL)
    return out


def test_energies_and_forces_are_learned_and_reported_in_the_files_units(run, molecules, cli):
    metrics = translution.evaluate(run, molecules)
    assert metrics["force_mae"] < 0.3 * metrics["baseline_force_mae"]
    assert metrics["rmse"] < 0.5 * metrics["baseline"]
    structures = ase.io.read(molecules / "val.xyz", ":")
    lines = cli("predict", run, molecules / "val.xyz", "--json").out.splitlines()
    answers = [*zip(map(json.loads, lines), structures, strict=True)]
    energy = np.mean([abs(answer["value"] - atoms.get_potential_energy()) for answer, atoms in answers])
    force = np.concatenate([abs(answer["forces"] - atoms.get_forces()) for answer, atoms in answers]).mean()
    assert (energy, force) == pytest.approx((metrics["mae"], metrics["force_mae"]), rel=1e-3)


def test_the_calculator_agrees_with_predict(run, molecules, cli):
    answer = json.loads(cli("predict", run, molecules / "val.xyz", "--json").out.splitlines()[0])
    atoms = ase.io.read(molecules / "val.xyz", 0)
    atoms.calc = translution.ase_calculator(run)
    assert atoms.get_potential_energy() == pytest.approx(answer["value"], abs=1e-4)
    np.testing.assert_allclose(atoms.get_forces(), answer["forces"], atol=1e-4)


def test_a_crystal_has_the_derivatives_of_its_energy_and_doubles_with_its_cell(run):
    atoms = ase.Atoms("CHO", np.random.default_rng(0).normal(size=(3, 3)), cell=[3, 4, 5, 80, 95, 100], pbc=True)
    doubled = atoms.repeat((2, 1, 1))
    atoms.calc = doubled.calc = translution.ase_calculator(run)
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-6)
    assert doubled.get_potential_energy() == pytest.approx(2 * atoms.get_potential_energy(), abs=1e-8)


def test_the_calculator_refuses_an_unseen_element(run):
    with pytest.raises(ValueError, match="element N"):
        ase.Atoms("N", calculator=translution.ase_calculator(run)).get_potential_energy()


def test_an_interrupted_run_resumes_bit_equal(molecules, tmp_path):
    translution.train(molecules, tmp_path / "whole", steps=6, **SMALL)
    interrupt(molecules, tmp_path / "cut", 3, steps=6, **SMALL)
    translution.train(molecules, tmp_path / "cut", steps=6, resume=True, **SMALL)
    assert history(tmp_path / "cut") == history(tmp_path / "whole")


def test_accumulating_gives_the_same_run(molecules, tmp_path):
    for parts in (1, 4):
        translution.train(molecules, out=tmp_path / str(parts), steps=3, accumulate=parts, **SMALL)
    whole, split = (translution.evaluate(tmp_path / name, molecules)["force_mae"] for name in "14")
    assert split == pytest.approx(whole, rel=1e-3)


def test_fine_tuning_starts_from_the_runs_weights(run, molecules, tmp_path):
    translution.train(molecules, out=tmp_path / "more", init=run, steps=1, lr=1e-9)
    assert translution.evaluate(tmp_path / "more", molecules)["mae"] == pytest.approx(
        translution.evaluate(run, molecules)["mae"], rel=1e-3
    )


def test_compare_sets_translution_against_attention(molecules, tmp_path, cli):
    flags = ["--dim", 16, "--depth", 1, "--heads", 2, "--steps", 4, "--seeds", 1, "--lr", 0.01]
    shown = cli("compare", molecules, "--mixers", "translution", "attention", *flags, "--out", tmp_path / "c").out
    assert all(word in shown for word in ("translution", "attention", "force MAE"))


def test_clouds_of_several_sizes_are_classified(tmp_path, cli):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    clouds = rng.normal(size=(200, 24, 2)) * np.array([[1, 0.2], [0.2, 1]])[labels, None] + rng.normal(
        0, 50, (200, 1, 2)
    )
    clouds[::3, 16:] = np.nan
    np.savez(tmp_path / "clouds.npz", x=clouds, y=labels)
    translution.train(tmp_path / "clouds.npz", out=tmp_path / "run", layout="NPC", steps=60, **SMALL)
    assert translution.evaluate(tmp_path / "run", tmp_path / "clouds.npz")["accuracy"] > 0.9
    np.save(tmp_path / "new.npy", clouds[:6])
    lines = cli("predict", tmp_path / "run", tmp_path / "new.npy", "--json").out.splitlines()
    assert [json.loads(line)["class"] for line in lines] == [*"010101"]


def test_an_empty_example_scores_zero():
    for pool in ("sum", "mean"):
        model = translution.create_model("points-a", depth=1, pool=pool)
        y = model(torch.tensor([1, 8]), torch.rand(2, 3), torch.tensor([1, 1]), examples=3)
        assert (y[:, 0] == 0).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"mixer": "alpha"}, "needs a grid"), ({"model": "vit-a"}, "images"), ({"compile": True}, "second derivatives")],
)
def test_what_does_not_suit_molecules_is_refused(molecules, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        translution.train(molecules, out=tmp_path / "run", **options)


def test_a_model_of_points_has_no_size_to_change():
    with pytest.raises((TypeError, ValueError), match="points"):
        translution.resize(translution.create_model("points-a", depth=1), context=8)
