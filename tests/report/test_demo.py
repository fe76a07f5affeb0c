import sys

import numpy as np
import pytest
from PIL import Image

from translution.cli import main
from translution.inference.evaluation import evaluate
from translution.report import demo


def rows(out):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (out / "results.md").read_text().splitlines()]


@pytest.fixture
def sorted_digits(monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (60, 28, 28), np.uint8)
    monkeypatch.setattr(demo, "digits", lambda: (images, np.arange(60) // 20))


def test_sorted_digits_are_shuffled_into_separate_splits(tmp_path, sorted_digits):
    images, labels = demo.write_digits(tmp_path / "digits.npz")
    with np.load(tmp_path / "digits.npz") as stored:
        assert set(labels) == set(stored["train_labels"]) == {0, 1, 2}
        assert len(np.unique(np.concatenate([stored["train_images"], images]), axis=0)) == 60
        assert np.array_equal(stored["val_images"], images)


def test_the_demo_leaves_its_measurements_and_one_picture(tmp_path, sorted_digits, monkeypatch, capsys):
    monkeypatch.setattr(demo, "RECIPE", demo.RECIPE | {"dim": 6, "depth": 1, "batch_size": 4})
    monkeypatch.setattr(demo, "PLACES", 3)
    assert main(["demo", "--out", str(tmp_path), "--steps", "2"]) == 0
    printed = capsys.readouterr()
    assert (tmp_path / "results.md").read_text() in printed.out
    assert "[4/4]" in printed.err
    assert [row[1] for row in rows(tmp_path)[2:]] == ["attention", "depthwise", "attention", "alpha:sharing=wrap"]
    moved = evaluate(tmp_path / "centred-alpha", tmp_path / "digits.npz", canvas="dynamic")["accuracy"]
    assert rows(tmp_path)[-1][-2:] == [f"{moved:.1%}"] * 2
    [picture] = tmp_path.rglob("*.png")
    assert np.asarray(Image.open(picture).convert("L")).std() > 5


def test_mistakes_are_reported_before_training(tmp_path, monkeypatch, capsys):
    assert main(["demo", "--out", str(tmp_path), "--steps", "0"]) == 1
    assert "steps" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "mlxtend", None)
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "pip install mlxtend" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_layers_reach_their_targets(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    attention, depthwise, centred_attention, wrapped = (float(row[-1].rstrip("%")) for row in rows(tmp_path)[2:])
    assert depthwise >= 82
    assert depthwise >= attention + 12
    assert wrapped >= centred_attention + 12
