"""With no flag for the data, what can be learned is learned, and what cannot scores at chance."""

import math

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from translution import evaluate, load, predict, train

SMALL = {"dim": 32, "depth": 1, "heads": 2, "mixer": "attention", "lr": 0.01, "quiet": True}


def test_grey_images_of_8_by_8_reach_the_model(tmp_path):
    digits = load_digits()
    np.savez(tmp_path / "a.npz", x=digits.images, y=digits.target)
    assert train(tmp_path / "a.npz", tmp_path / "run", steps=250, **SMALL)["accuracy"] > 0.7


def test_an_images_brightness_reaches_the_model(tmp_path):
    random = np.random.default_rng(0)
    images = (random.integers(0, 100, (400, 28, 28)) + random.integers(0, 155, (400, 1, 1))).astype(np.uint8)
    np.savez(tmp_path / "a.npz", x=images, y=images.mean((1, 2)))
    assert train(tmp_path / "a.npz", tmp_path / "run", steps=80, **SMALL)["r2"] > 0.95


def test_the_papers_presets_keep_the_papers_stem(arrays, tmp_path):
    train(arrays, tmp_path, preset="mnist", steps=1, batch_size=2, **SMALL)
    assert load(tmp_path).config.stem == "patch"


def test_random_labels_validate_at_chance_through_copies_and_edits(tmp_path):
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (301, 8, 8), np.uint8), random.integers(0, 4, 301)

    def written(name, order):
        for place, n in enumerate(order):
            (folder := tmp_path / name / str(labels[n])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[n]).save(folder / f"{place}.png")
        return tmp_path / name

    run, options = tmp_path / "run", {"patch_size": 8, "steps": 200, **SMALL}
    first = train(written("copies", [*range(300)] * 2), run, **options)
    assert evaluate(run, tmp_path / "copies", split="train")["accuracy"] > 0.75
    again = train(written("fewer", range(1, 300)), tmp_path / "again", init=run, steps=20, quiet=True)
    shuffled = evaluate(run, written("more", random.permutation(301)), split="val")
    assert max(first["accuracy"], again["accuracy"], shuffled["accuracy"]) < 0.5
    assert shuffled["examples"] - first["examples"] // 2 in (0, 1)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_targets_of_any_size_are_learned_in_their_own_units(tmp_path, size, cli):
    levels = np.arange(60) % 4
    images = np.random.default_rng(0).integers(0, 20, (60, 8, 8)) + 50 * levels[:, None, None]
    np.savez(data := tmp_path / "a.npz", x=images, y=size * (levels + 1))
    result = train(data, tmp_path / "run", task="regression", steps=60, **SMALL)
    assert result["r2"] > 0.9 and 0 < result["rmse"] < 0.3 * size and math.isfinite(result["baseline"])
    assert predict(tmp_path / "run", images[3])[0]["value"] == pytest.approx(4 * size, rel=0.1, abs=0)
    assert float(cli("predict", tmp_path / "run", data).out.split()[2]) == pytest.approx(size, rel=0.4, abs=0)
