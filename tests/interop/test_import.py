import argparse
import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.testing import assert_close

from stand_ins import authors_state
from translution import load
from translution.cli import main


@pytest.fixture
def command(tmp_path, capsys):
    """Saves a checkpoint as the authors' scripts do and imports it. Gives the exit status and what was printed."""

    def run(state, *flags, file="model_best.pth.tar", out="run", **more):
        if state is not None:
            weights = {f"module.{key}": value for key, value in state.items()}
            torch.save({"epoch": 3, "state_dict": weights, "best_acc1": torch.tensor(1.0), **more}, tmp_path / file)
        revision = [] if "--revision" in flags else ["--revision", "2025-12"]
        status = main(["import", str(tmp_path / file), "--out", str(tmp_path / out), *revision, *map(str, flags)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("name", ["vit-alpha-qkv-october", "vit-hybrid-full-kv", "gpt-full-qkv"])
def test_an_imported_model_gives_the_authors_logits(shared, command, tmp_path, name):
    with safe_open(shared / "authors-models" / f"{name}.safetensors", "pt") as file:
        keys, arguments = file.keys(), json.loads(file.metadata()["arguments"])
        state = {key.removeprefix("state."): file.get_tensor(key) for key in keys if key.startswith("state.")}
        x, logits = file.get_tensor("input"), file.get_tensor("logits")
    flags = [part for key, value in arguments.items() for part in (f"--{key.replace('_', '-')}", *np.ravel(value))]
    assert command(state, *flags)[0] == 0
    model = load(tmp_path / "run").double()
    assert_close(model(x.double() if x.is_floating_point() else x), logits, atol=1e-6, rtol=0)


@pytest.mark.parametrize("names", ["photos", "names.txt"])
def test_a_vit_predicts_and_evaluates_with_the_authors_preprocessing(command, tmp_path, capsys, names):
    pillow = pytest.importorskip("PIL.Image")
    for name in ("ant", "bee", "cat"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        picture = pillow.new("RGB", (16, 16), "white")  # the centre crop drops this frame
        picture.paste((51, 102, 204), (1, 1, 15, 15))
        picture.save(tmp_path / "photos" / name / "a.png")
    (tmp_path / "names.txt").write_bytes("\ufeffant\r\nbee \r\ncat\r\n\r\n".encode())
    status, said = command(authors_state("vit"), "--image-size", 8, "--classes", tmp_path / names)
    assert (status, "2 heads" in said) == (0, True)
    colour = (torch.tensor([0.2, 0.4, 0.8]) - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    chances = load(tmp_path / "run")(colour.view(1, 3, 1, 1).expand(1, 3, 8, 8))[0].softmax(0).detach()

    assert main(["predict", str(tmp_path / "run"), str(tmp_path / "photos" / "ant" / "a.png"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["class"] == ("ant", "bee", "cat")[chances.argmax()]
    assert found["probability"] == pytest.approx(chances.max().item(), abs=1e-4)
    assert main(["evaluate", str(tmp_path / "run"), str(tmp_path / "photos"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(-chances.log().mean().item(), abs=1e-4)


def test_a_gpt_generates_and_evaluates(command, tmp_path, capsys):
    save_file(authors_state("gpt"), tmp_path / "gpt.safetensors")
    assert command(None, file="gpt.safetensors", out="ids")[0] == 0
    flags = ["--prompt", "5 6", "--temperature", "0", "--max-new-tokens", "3"]
    assert main(["generate", str(tmp_path / "ids"), *flags]) == 0
    expected = load(tmp_path / "ids").generate(torch.tensor([[5, 6]]), max_new_tokens=3, temperature=0.0)
    assert list(map(int, capsys.readouterr().out.split())) == expected[0].tolist()

    assert command(None, "--tokenizer", "bytes", file="gpt.safetensors")[0] == 0
    (tmp_path / "text.txt").write_text("abcdefg")
    assert main(["evaluate", str(tmp_path / "run"), str(tmp_path / "text.txt"), "--json"]) == 0
    ids = torch.tensor(list(b"abcdefg"))
    loss = torch.nn.functional.cross_entropy(load(tmp_path / "run")(ids[None, :-1])[0], ids[1:])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_mistakes_get_one_line_and_write_nothing(command, tmp_path):
    vit, gpt = authors_state("vit"), authors_state("gpt")
    (tmp_path / "names.txt").write_text("a\nb\n")
    torch.save(vit, tmp_path / "cut.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "cut.pt").read_bytes()[:5000])
    torch.save([1], tmp_path / "list.pt")
    for (status, said), message in (
        (command(gpt, args=argparse.Namespace()), "Nothing else is unpickled"),
        (command(None, file="cut.pt"), "cut.pt is truncated"),
        (command(None, file="list.pt"), "list.pt holds a list"),
        (command(None, file="absent.pt"), "no such file"),
        (command({"weight": torch.ones(1)}), "model_best.pth.tar: not a checkpoint of the authors'"),
        (command(authors_state("gpt", dim=24)), "give --heads"),
        (command(vit), "image_size=224"),
        (command(vit, "--image-size", 8, "--classes", tmp_path / "names.txt"), "has 2 class names"),
        (command(gpt, "--tokenizer", "ids:300"), "has 300 ids, but the checkpoint has 256"),
        (command(gpt, "--image-size", 8), "takes no image_size"),
        (command(gpt, out="."), "already exists"),
    ):
        assert (status, said.count("\n"), message in said) == (1, 1, True), said
    assert not (tmp_path / "run").exists()
