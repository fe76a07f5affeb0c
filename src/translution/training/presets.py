"""Defaults that a preset, or a run that is resumed, brings. Options that are given override them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from translution.checks import one_of
from translution.runs.folder import read_latest
from translution.training.options import LENGTHS, TrainOptions

_PAPER = {"lr": 3e-4, "weight_decay": 0.05, "warmup": 0.0, "epochs": 300, "log_every": 50}
_IMAGES = {**_PAPER, "model": "vit-a", "batch_size": 256, "clip": 0.0, "stem": "patch"}
_AUGMENTED = {"crop": True, "flip": True, "rand_augment": True, "mixup": 0.8, "cutmix": 1.0}
_OF_THE_MODEL = ("model", "patch_size", "stem", "image_size", "channels", "context", "tokenizer")

PRESETS: dict[str, dict[str, Any]] = {
    "mnist": {**_IMAGES, "canvas": "dynamic", "image_size": (84,), "patch_size": (12,)},
    "imagenet": {
        **_IMAGES,
        **_AUGMENTED,
        "image_size": (224,),
        "patch_size": (56,),
        "channels": 3,
        "center_crop": 0.875,
    },
    "openwebtext": {
        **_PAPER,
        "model": "gpt-a",
        "context": 160,
        "tokenizer": "gpt2",
        "documents": "joined",
        "batch_size": 8,
        "epoch_size": 32_000,
        "clip": 1.0,
    },
}


def inherited(given: TrainOptions, out: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """The defaults that `given`'s preset brings, and then the run that it resumes in `out`, but for its length.

    The model of --init decides its own shape and that of its input.
    """
    values = {} if given.preset is None else dict(PRESETS[one_of("preset", given.preset, PRESETS)])
    if given.recipe.steps is not None or given.recipe.time is not None:
        values.pop("epochs", None)
    if given.architecture.init is not None:
        values = {name: value for name, value in values.items() if name not in _OF_THE_MODEL}
    if out is not None and given.execution.resume and (saved := read_latest(Path(out).expanduser())):
        known, unset = given.hyperparameters().keys() - LENGTHS, saved.get("unset", {})
        held = {name: value for name, value in saved["options"].items() if name in known and value != unset.get(name)}
        values |= held | saved.get("validation", {})
    return values


def from_keywords(out: str | os.PathLike[str] | None = None, /, *, preset: Any = None, **keywords: Any) -> TrainOptions:
    """The options of `train(data, out, **keywords)`."""
    given = replace(TrainOptions().updated(**keywords), preset=preset)
    return given.updated(**inherited(given, out) | keywords)
