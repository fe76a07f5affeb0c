"""A text encoder from pre-training to prediction."""

import json

import pytest
import torch

from training import tiny
from translution import evaluate, load, train
from translution.cli import main

SMALL = {"dim": 16, "depth": 1, "heads": 2, "context": 16, "batch_size": 8, "lr": 1e-2, "quiet": True}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoder")
    tiny.write_reviews(root / "reviews.csv")
    train(
        tiny.write_text(root / "corpus.txt"), root / "base", model="encoder-a", mixer="dynamicconv", steps=300, **SMALL
    )
    train(root / "reviews.csv", root / "tuned", init=root / "base", steps=60, lr=1e-2, quiet=True)
    return root


def test_pre_training_learns_to_fill_in_spans(home):
    metrics = evaluate(home / "base", home / "corpus.txt")
    assert metrics["unit"] == "masked byte" and metrics["perplexity"] < 4  # guessing gives 7


def test_fine_tuning_starts_from_the_saved_weights_and_learns(home, tmp_path):
    train(home / "reviews.csv", tmp_path, init=home / "base", steps=1, lr=1e-9, quiet=True)
    before, after = tiny.weights(home / "base"), tiny.weights(tmp_path)
    assert before.keys() ^ after.keys() == {"token_bias", "head.weight", "head.bias"}
    assert all(torch.allclose(before[key], after[key], atol=1e-7) for key in before.keys() & after.keys())
    assert evaluate(home / "tuned", home / "reviews.csv")["accuracy"] == 1


@pytest.mark.parametrize("mixer", ["alpha:rank=2", "mlp-mixer", "fnet"])
def test_the_batch_that_a_text_is_in_does_not_change_its_score(home, tmp_path, mixer):
    train(home / "reviews.csv", tmp_path, mixer=mixer, steps=3, **SMALL)
    alone, together = (evaluate(tmp_path, home / "reviews.csv", split="train", batch_size=size) for size in (1, 40))
    assert alone == tiny.close_to(together, 1e-5) and load(tmp_path).config.family == "encoder"


def test_predict_labels_typed_texts_lines_and_rows(home, tmp_path, capsys):
    (tmp_path / "new.txt").write_text("wow 3 wow\r\n\r\nugh, 4 ugh\r\n")
    (tmp_path / "new.csv").write_text("Inbox\nid;Text\n7;ugh 1 ugh\n8;wow, 2 wow\n")
    assert main(["predict", str(home / "tuned"), str(tmp_path), "--json", "--text", "wow wow"]) == 0
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["text"], row.get("line"), row["class"]) for row in found] == [
        ("wow wow", None, "good"),
        ("ugh 1 ugh", 3, "bad"),
        ("wow, 2 wow", 4, "good"),
        ("wow 3 wow", 1, "good"),
        ("ugh, 4 ugh", 3, "bad"),
    ]


def test_inspect_draws_a_model_that_has_no_attention(home, tmp_path):
    assert main(["inspect", str(home / "tuned"), "--out", str(tmp_path)]) == 0
    assert [file.name for file in tmp_path.iterdir()] == ["curves.png"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict base --text hello", "fine-tune it with `train --init`"),
        ("predict tuned hello", "put --text before it"),
        ("generate tuned", "use `translution predict`"),
        ("evaluate base corpus.txt --header no", "--header does not apply"),
        ("train reviews.csv --out x --label-column stars", "no column 'stars'"),
        ("train corpus.txt --out x --mixer fnet", "FNet cannot be causal"),
    ],
)
def test_mistakes(home, monkeypatch, capsys, command, message):
    monkeypatch.chdir(home)
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
