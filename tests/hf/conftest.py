"""Small runs, and what they are exported as."""

import random
from types import SimpleNamespace

import pytest

import translution
import translution.hf

WORDS = ["the", "rain", "in", "Spain", "stays", "mainly", "on", "a", "café", "plain", "at", "night"]
SMALL = {"dim": 16, "heads": 2, "context": 16, "batch_size": 8, "steps": 30, "lr": 0.01, "quiet": True}
RUNS = {
    "gpt": {"model": "gpt-a", "depth": 2, "mixer": "alpha+attention", "tokenizer": "bytes"},
    "lm": {"model": "lm-a", "depth": 3, "tokenizer": "bpe:280", "ngrams": 64},
}


def prose(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session", params=RUNS)
def exported(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    (root / "text.txt").write_text(prose(0, 3000), encoding="utf-8")
    translution.train(root / "text.txt", root / "run", **SMALL, **RUNS[request.param])
    translution.export(root / "run", root / "folder", format="transformers")
    return SimpleNamespace(run=root / "run", folder=root / "folder", own=translution.load(root / "run"))
