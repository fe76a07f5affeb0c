"""The commands on a GPU, with their runs read back on the CPU."""

import json

import numpy as np
import pytest
import torch

import translution
from points.conftest import frame
from training import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SMALL = {"dim": 32, "depth": 2, "heads": 2, "steps": 40, "lr": 0.01, "quiet": True, "device": "cuda"}


def assert_learns(data, out, tolerance=1e-3, **options):
    metrics = translution.train(data, out, **SMALL | options)
    losses = [record["loss"] for record in tiny.history(out) if record["split"] == "train"]
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
    on_the_cpu = translution.evaluate(out, data, device="cpu", backend="torch")
    assert on_the_cpu["loss"] == pytest.approx(metrics["loss"], rel=tolerance, abs=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"mixer": "depthwise", "workers": 2, "flip": True, "dropout": 0.1, "accumulate": 2},
        {"mixer": "depthwise", "compile": True},
        {"mixer": "alpha", "optimizer": "muon", "activation_checkpointing": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_images(tmp_path, options):
    assert_learns(tiny.write_arrays(tmp_path / "a.npz"), tmp_path / "run", patch_size=4, batch_size=16, **options)


def test_text_in_bfloat16(tmp_path):
    data = tiny.write_text(tmp_path / "a.txt", "abcdé " * 400)
    assert_learns(data, tmp_path / "run", 0.05, mixer="depthwise", context=16, precision="bfloat16")
    prompt = torch.tensor([[*b"abc"]], device="cuda")
    assert (
        bytes(translution.load(tmp_path / "run", device="cuda").generate(prompt, 5)[0].tolist()) == "abcdé a".encode()
    )


def test_padded_texts(tmp_path):
    assert_learns(tiny.write_reviews(tmp_path / "a.csv"), tmp_path / "run", mixer="depthwise")


def test_energies_and_forces(tmp_path):
    pytest.importorskip("ase")
    rng = np.random.default_rng(0)
    (tmp_path / "a.xyz").write_text("".join(frame(rng) for _ in range(200)))
    assert_learns(tmp_path / "a.xyz", tmp_path / "run", steps=100, depth=1)


def test_an_interrupted_run_resumes(tmp_path):
    data, options = tiny.write_text(tmp_path / "a.txt"), SMALL | {"mixer": "depthwise", "context": 16, "steps": 6}
    translution.train(data, tmp_path / "whole", dropout=0.1, **options)
    tiny.interrupt(data, tmp_path / "cut", 3, dropout=0.1, **options)
    translution.train(data, tmp_path / "cut", dropout=0.1, resume=True, **options)
    tiny.assert_same_weights(tmp_path / "cut", tmp_path / "whole", 1e-4)


def test_the_command_line(tmp_path, cli):
    pytest.importorskip("tyro")
    text, images = tiny.write_text(tmp_path / "a.txt"), tiny.write_folders(tmp_path / "photos")
    cli(
        "train",
        text,
        "--out",
        tmp_path / "gpt",
        "--model",
        "gpt-a",
        *tiny.flags(SMALL | {"mixer": "depthwise", "context": 16}),
    )
    assert "dé abc" in cli("generate", tmp_path / "gpt", "--prompt", "abc", "--temperature", 0.1).out
    cli("train", images, "--out", tmp_path / "vit", *tiny.flags(SMALL | {"mixer": "depthwise", "patch_size": 4}))
    assert json.loads(cli("predict", tmp_path / "vit", images / "bee" / "1.png", "--json").out)["class"] == "bee"
