"""The best settings that were found for each family. docs/time.md has the runs from which they come."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from translution.training.planning.rule import Rule, Size, Values

FEW_STRUCTURES = 500  # under which a potential may learn them by heart


def _size(dim: int, depth: int, heads: int, batch_size: int, lr: float, *least: int, **others: Any) -> Size:
    return Size({"dim": dim, "depth": depth, "heads": heads, "batch_size": batch_size, "lr": lr, **others}, *least)


def _vocab(wanted: int, most: int) -> int:
    return min(most, max(257, wanted // 128 * 128))


def _lm_by_length(values: Values, steps: int, epochs: float) -> Values:
    """The n-grams get a row for every four tokens that they meet between two emptyings."""
    tokens = steps * values["batch_size"] * values["context"] / max(1, epochs)
    rows = 2 ** min(18, max(10, round(math.log2(tokens / 4))))
    if epochs <= 5:
        return {"ngrams": rows}
    share = min(1, max(LM.epochs / epochs, LM.fewest_steps / steps))  # to move as far as a run with no --time
    return {"ngrams": rows, "dropout": 0.1, "weight_decay": 0.3, "lr": float(f"{values['lr'] * share:.2g}")}


def _encoder_by_length(values: Values, steps: int, epochs: float) -> Values:
    surplus = min(epochs / 3, steps / 300)
    return {"dropout": 0.1, "lr": float(f"{values['lr'] / math.sqrt(surplus):.2g}")} if surplus > 1.5 else {}


def _translator_by_length(undropped: float, values: Values, steps: int, epochs: float) -> Values:
    return {"dropout": 0.0 if epochs < undropped else 0.1 if epochs < 15 else 0.2}


def _potential_by_length(values: Values, steps: int, epochs: float) -> Values:
    """A long run may come to learn few structures by heart. An average is worth choosing before the rate has fallen."""
    usual = POINTS.by_length(values, steps, epochs)
    if epochs <= 30 or steps * values["batch_size"] / epochs >= FEW_STRUCTURES:
        return usual
    return {**usual, "lr": float(f"{values['lr'] * math.sqrt(30 / epochs):.2g}"), "average": math.ceil(steps / 40)}


_MUON: Values = {"optimizer": "muon", "warmup": 0.02, "schedule": "linear", "decay": 0.6}
_PYRAMID: Values = {**_MUON, "model": "pyramid-a", "views": 2, "decay": 0.9, "weight_decay": 0.5, "clip": 0.0}

LM = Rule(
    {**_MUON, "model": "lm-a", "weight_decay": 0.0, "clip": 0.0},
    (
        _size(32, 2, 2, 8, 0.01, context=128),
        _size(64, 3, 2, 8, 0.01, 300, 30_000, context=128),
        _size(64, 3, 2, 16, 0.01, 500, 250_000, context=128),
        _size(96, 3, 2, 16, 0.01, 900, 400_000, context=128),
        _size(128, 4, 2, 32, 0.008, 850, 1_000_000, context=128),
        _size(192, 4, 3, 16, 0.006, 1700, 3_000_000, context=256),
        _size(192, 6, 3, 16, 0.005, 2300, 5_000_000, context=256),
        _size(256, 6, 4, 32, 0.005, 1800, 8_000_000, context=256),
        _size(384, 8, 6, 64, 0.004, 4000, 30_000_000, context=256),
        _size(512, 12, 8, 64, 0.003, 8000, 100_000_000, context=512),
        _size(768, 12, 12, 128, 0.0025, 10_000, 300_000_000, context=512),
    ),
    usual=4,
    epochs=4,
    fewest_steps=100,
    by_length=_lm_by_length,
    vocab=lambda size, seconds: _vocab(size // 128, 4096 if seconds < 1800 else 8192),
)
ENCODER = Rule(
    {**_MUON, "model": "encoder-a", "mixer": "depthwise", "block": "lean", "metric": "loss"},  # accuracy is too noisy
    (
        _size(96, 1, 3, 32, 4e-4, mlp_dim=192),
        _size(128, 2, 4, 64, 1e-3, 2000, 40_000),
        _size(256, 4, 4, 128, 1e-3, 8000, 400_000),
    ),
    usual=1,
    epochs=3,
    fewest_steps=300,
    by_length=_encoder_by_length,
    vocab=lambda size, seconds: _vocab(size // 64, 8192),
)
VIT = Rule(
    {**_MUON, "model": "vit-a", "mixer": "depthwise"},
    (
        _size(48, 3, 2, 32, 6e-3),
        _size(48, 3, 2, 64, 6e-3, 1000, 1000),
        _size(96, 4, 3, 64, 4e-3, 2500, 5000),
        _size(192, 6, 3, 128, 3e-3, 6000, 20_000),
        _size(384, 12, 6, 256, 2e-3, 20_000, 200_000),
    ),
    usual=2,
    epochs=20,
    fewest_steps=1000,
)
PYRAMID = Rule(
    {**_PYRAMID, "weight_decay": 1.0, "smoothing": 0.2, "metric": "loss"},
    (
        _size(64, 2, 2, 32, 0.005),
        _size(64, 2, 2, 128, 0.005, 300, 2000),
        _size(128, 2, 4, 128, 0.005, 600, 2000),
        _size(192, 2, 6, 128, 0.005, 1800, 5000),
        _size(256, 2, 8, 256, 0.005, 1800, 10_000),
        _size(384, 4, 12, 256, 0.004, 5000, 30_000),
        _size(768, 12, 24, 512, 0.002, 40_000, 300_000),
    ),
    usual=2,
    epochs=10,
    fewest_steps=600,
    by_length=lambda values, steps, epochs: {"shift": 0.0625 if epochs < 4 else 0.125},
)
SEGMENTER = Rule(
    _PYRAMID,
    (
        _size(64, 2, 2, 4, 0.01),
        _size(64, 2, 2, 8, 0.01, 400),
        _size(128, 2, 4, 8, 0.01, 800),
        _size(192, 2, 6, 8, 0.007, 3500),
        _size(256, 4, 8, 16, 0.004, 12_000, 2000),
    ),
    usual=2,
    epochs=50,
    fewest_steps=600,
    by_length=lambda values, steps, epochs: {"shift": 0.0625, "zoom": 0.25 if epochs < 10 else 0.5},
)
SEQ2SEQ = Rule(
    {**_MUON, "model": "seq2seq-a", "weight_decay": 0.2, "clip": 0.0, "smoothing": 0.1},
    (
        _size(64, 2, 2, 32, 0.01, mlp_dim=128),
        _size(96, 4, 3, 64, 0.009, 500, 3000, mlp_dim=192),
        _size(128, 4, 4, 64, 0.007, 800, 10_000, mlp_dim=256),
        _size(128, 4, 4, 128, 0.007, 3000, 10_000, mlp_dim=256),
        _size(192, 6, 6, 128, 0.005, 4000, 20_000, mlp_dim=384),
        _size(256, 6, 4, 256, 0.003, 6000, 100_000),
        _size(512, 12, 8, 512, 0.002, 20_000, 1_000_000),
    ),
    usual=2,
    epochs=20,
    fewest_steps=500,
    by_length=partial(_translator_by_length, 3),
    vocab=lambda size, seconds: _vocab(size // 256, 4096 if seconds < 100 else 8192 if seconds < 3600 else 16_384),
)
CONVS2S = replace(SEQ2SEQ, by_length=partial(_translator_by_length, 6))  # its dropout is on each convolution's input
POINTS = Rule(  # with batches in points
    {**_MUON, "model": "points-a", "decay": 0.8, "weight_decay": 0.02},
    (
        _size(32, 2, 2, 128, 0.01),
        _size(64, 3, 4, 128, 0.008, 600),
        _size(64, 3, 4, 256, 0.006, 8000, 2000),
        _size(128, 4, 8, 512, 0.003, 30_000, 2000),
        _size(256, 6, 16, 1024, 0.0015, 100_000, 50_000),
    ),
    usual=1,
    epochs=200,
    fewest_steps=1000,
    by_length=lambda values, steps, epochs: {"metric": "loss"},  # it weighs energy and stress too; only for a new run
)
POTENTIAL = replace(  # a few hundred structures gain from finer angles, and not from more weights
    POINTS,
    sizes=(
        _size(32, 2, 2, 128, 0.01, mlp_dim=64, mixer="translution:degree=4"),
        _size(64, 3, 4, 128, 0.01, 1200, FEW_STRUCTURES, mlp_dim=128, mixer="translution:degree=3"),
        _size(64, 3, 4, 256, 0.007, 8000, FEW_STRUCTURES, mlp_dim=128, mixer="translution:degree=3"),
        _size(128, 4, 8, 512, 0.003, 30_000, 2000, mlp_dim=256, mixer="translution:degree=3"),
        _size(256, 6, 16, 1024, 0.0015, 100_000, 50_000, mlp_dim=512, mixer="translution:degree=3"),
    ),
    by_length=_potential_by_length,
)
