import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from translution import create_model
from translution.cli import main
from translution.geometry import Geometry
from translution.report.attention import attention_on_pixels
from translution.report.curves import averaged, series
from translution.report.offsets import draw_offsets, measure, rows_by_offset
from translution.training.loop import train

TINY = {"dim": 8, "depth": 2, "heads": 2}


def trained(folder, data, **options):
    train(data, folder / "run $\\broken{$", steps=2, batch_size=2, quiet=True, **TINY, **options)
    return folder / "run $\\broken{$"


def arrays(folder, *size):
    np.savez(folder / "data.npz", x=np.random.default_rng(0).integers(0, 256, (6, *size), np.uint8), y=[0, 1] * 3)
    return folder / "data.npz"


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return trained(folder, arrays(folder, 8, 12, 3), patch_size=4, mixer="alpha:relative=kv+translution")


def pictures(folder):
    """The names of the pictures in a folder that are not blank."""
    return {file.name for file in folder.iterdir() if np.asarray(Image.open(file).convert("L")).std() > 5}


def test_an_image_run(image_run, tmp_path, capsys):
    Image.new("L", (30, 20), 90).save(file := tmp_path / "写真 $^$.png")
    assert main(["inspect", str(image_run), "--input", str(file), "--out", str(tmp_path / "out")]) == 0
    assert pictures(tmp_path / "out") == {"curves.png", "attention.png", "tables.png"}
    assert file.name in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--prompt", "$\\frac{$ 語\n"], pytest.param([], marks=pytest.mark.slow)])
def test_a_text_run(tmp_path, flags):
    (tmp_path / "a.txt").write_text("some words to learn from\n" * 9)
    run = trained(tmp_path, tmp_path / "a.txt", context=16, mixer="attention+alpha:sharing=log,radius=2,relative=v")
    assert main(["inspect", str(run), *flags]) == 0
    assert pictures(run / "inspect") == {"curves.png", "attention.png", "tables.png"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "mixer"), [((6, 8, 10), "alpha"), ((6, 8), "translution:sharing=absolute"), ((6, 8), "attention")]
)
def test_other_runs_with_no_input(tmp_path, size, mixer):
    run = trained(tmp_path, arrays(tmp_path, *size), patch_size=2, mixer=mixer)
    assert main(["inspect", str(run)]) == 0
    assert pictures(run / "inspect") == {"curves.png", "attention.png", *["tables.png"] * (mixer != "attention")}


def test_a_run_with_no_checkpoint_yet_gets_its_curves(image_run, tmp_path, capsys):
    run = shutil.copytree(image_run, tmp_path / "run", ignore=shutil.ignore_patterns("model.safetensors"))
    (run / "log.jsonl").write_text("")
    assert main(["inspect", str(run)]) == 0
    assert pictures(run / "inspect") == {"curves.png"}
    assert "no checkpoint yet" in capsys.readouterr().out


def test_mistakes_get_one_line_and_write_nothing(image_run, tmp_path, capsys):
    (tmp_path / "empty.png").touch()
    for args, cause in (
        ([tmp_path], "not a run"),
        ([image_run, "--prompt", "hello"], "trained on images"),
        ([image_run, "--input", tmp_path / "empty.png"], "empty.png is empty"),
    ):
        assert main(["inspect", *map(str, args), "--out", str(tmp_path / "out")]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert cause in line
    assert not (tmp_path / "out").exists()


def test_curves_keep_their_splits_apart_and_average_long_runs():
    log = json.loads('[{"step": 1, "split": "train", "loss": 2}, {"step": 1, "split": "val", "loss": 3, "auc": null}]')
    assert series(log, "val", "loss")[1].tolist() == [3]
    assert series(log, "val", "auc")[1].tolist() == []
    steps, values = averaged(np.arange(5.0), np.array([1.0, 3, 5, 7, 9]), points=3)
    assert (steps.tolist(), values.tolist()) == ([0.5, 2.5, 4], [2, 6, 9])


@pytest.mark.parametrize(
    ("grid", "options", "expected"),
    [
        ((2, 2), {"class_token": True}, [[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
        (3, {"causal": True}, [-1, -1, 0, 1, 2]),
        (3, {"sharing": "wrap"}, [1, 2, 0, 1, 2]),
        (3, {"sharing": "clip", "radius": 1}, [0, 0, 1, 2, 2]),
        (3, {"max_distance": 1}, [-1, 0, 1, 2, -1]),
        (2, {"sharing": "absolute", "causal": True}, [[0, -1], [1, 2]]),
    ],
)
def test_rows_by_offset(grid, options, expected):
    assert rows_by_offset(Geometry.create(grid, **options)).tolist() == expected


def test_size_and_likeness():
    table = torch.tensor([[[1.0, 1]], [[2, 2]], [[3, -3]]])
    found = measure(table, np.array([-1, 0, 1, 2, 2]))
    np.testing.assert_allclose(found, [[np.nan, 1, 2, 3, 3], [np.nan, 1, 0.5, 0, np.nan]], atol=1e-6)


def test_a_model_without_tables_draws_none(tmp_path):
    model = create_model("gpt-a", mixer="attention", context=4, vocab=4, **TINY)
    assert not draw_offsets(model, "", tmp_path / "tables.png")
    assert not list(tmp_path.iterdir())


def test_attention_lands_on_the_pixels_of_its_patch():
    model = create_model("vit-a", image_size=(4, 6), patch_size=2, channels=1, classes=2, **TINY).eval()
    image = torch.zeros(1, 4, 6)
    image[0, 2, 3] = 1
    weights, query = attention_on_pixels(model, image)
    maps = torch.stack(model.attention_maps(image[None]))[:, 0]
    assert query.nonzero().tolist() == [[2, 2], [2, 3], [3, 2], [3, 3]]
    torch.testing.assert_close(weights[..., 1, 4], torch.stack([maps[..., 0, 3], maps[..., 5, 3]]))


def test_attention_follows_a_shift_under_the_polyphase_stem():
    sizes = {"image_size": 12, "patch_size": 4, "channels": 1, "classes": 2}
    model = create_model("vit-a", mixer="alpha:sharing=wrap", stem="polyphase", **sizes, **TINY).eval()
    image = torch.rand(1, 12, 12)
    moved = attention_on_pixels(model, image.roll((1, 6), (1, 2)))
    torch.testing.assert_close(moved, tuple(part.roll((1, 6), (-2, -1)) for part in attention_on_pixels(model, image)))
