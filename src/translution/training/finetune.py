"""Starting a run from a saved model's weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from translution.data.description import (
    DESCRIPTION_FILE,
    TOKENIZER_FILE,
    Description,
    ImageDescription,
    PointDescription,
    TextDescription,
    TokenDescription,
    load_description,
)
from translution.data.tokenizers import HuggingFace
from translution.layers.registry import describe_mixers, resolve_mixers
from translution.layers.spec import format_value
from translution.models.base import Model
from translution.models.config import ModelConfig, PointConfig, ViTConfig
from translution.models.names import MODELS, family_of
from translution.models.resize import resize
from translution.models.storage import load, load_config
from translution.training.options import Architecture
from translution.training.parallel import fill

_FIXED = (
    ("channels", "--channels"),
    ("vocab", "--tokenizer"),
    *((key, f"--{key}") for key in ("cutoff", "symmetry", "axes")),
)


def input_options(init: str) -> dict[str, Any]:
    """The data options under which the saved model's inputs keep their shape and meaning."""
    config, saved = load_config(init), _saved_description(init)
    if isinstance(config, ViTConfig):
        return {"image_size": config.image_size, "channels": config.channels}
    if isinstance(config, PointConfig):
        axes = {} if getattr(saved, "elements", True) else {"axes": config.axes}
        return {"cutoff": config.cutoff, "symmetry": config.symmetry, **axes}
    options: dict[str, Any] = {"context": config.grid[0]}
    if isinstance(saved, TokenDescription):
        stored = isinstance(saved.tokenizer, HuggingFace)
        options["tokenizer"] = str(Path(init, TOKENIZER_FILE)) if stored else saved.tokenizer.name
    return options


def adapt_config(architecture: Architecture, description: Description) -> tuple[ModelConfig, list[str]]:
    """The saved model's config with this data's sizes, and notes on what will change."""
    init = str(architecture.init)
    old, saved = load_config(init), _saved_description(init)
    _refuse_conflicts(architecture, old)
    sizes = description.model_options()
    if isinstance(old, ViTConfig) and len(old.image_size) != len(sizes["image_size"]):
        raise ValueError(
            f"{init} reads inputs of {len(old.image_size)} axes, but the data has {len(sizes['image_size'])}"
        )
    if (
        isinstance(description, PointDescription)
        and getattr(saved or description, "elements", ()) != description.elements
    ):
        raise ValueError(f"{init} was trained on other elements; --init needs the same ones")
    for name, flag in _FIXED:
        if name in sizes and sizes[name] != getattr(old, name):
            raise ValueError(f"{init} has {name} {getattr(old, name)}, but the data has {sizes[name]}; check {flag}")
    if getattr(saved or description, "tokenizer", None) != getattr(description, "tokenizer", None):
        raise ValueError(f"{init} was trained with another tokenizer; leave --tokenizer out to use its own")
    config = replace(old, dropout=architecture.dropout, **sizes)
    notes = [f"Starting from the weights in {init}."]
    if config.grid != old.grid:
        notes.append(f"Resizing them from {format_value(old.grid)} to {format_value(config.grid)} tokens.")
    if _other_classes(old, saved, description):
        reason = "The task or the classes differ" if getattr(old, "classes", None) else "They have no classes"
        notes.append(f"{reason}, so the head starts afresh.")
    if isinstance(saved, ImageDescription) and saved.canvas and not getattr(description, "canvas", None):
        notes.append(f"They were trained with --canvas {saved.canvas}; without it the images fill the whole input.")
    return config, notes


def copy_weights(model: Model, init: str, description: Description) -> None:
    """Fills a model built from `adapt_config`, sharded or not."""
    source = load(init, device="cpu", dtype=torch.float32)
    new_head = _other_classes(source.config, _saved_description(init), description)
    if source.config.grid != model.config.grid:
        source = resize_for(source, description)
    weights = source.state_dict()
    for name, parameter in model.named_parameters():
        if name in weights and not (new_head and name.startswith("head.")):
            fill(parameter, weights[name])


def resize_for(model: Model, description: Any) -> Any:
    """A copy for the description's size. On a canvas or in a sequence things keep their scale: tables are extended."""
    if isinstance(description, TokenDescription):
        return resize(model, context=description.context)
    stretched = isinstance(description, ImageDescription) and not description.canvas
    return resize(model, image_size=description.image_size, mode="interpolate" if stretched else "extend")


def _saved_description(init: str) -> Description | None:
    folder = Path(init).expanduser()
    return load_description(folder) if (folder / DESCRIPTION_FILE).exists() else None


def _other_classes(config: ModelConfig, saved: Description | None, description: Description) -> bool:
    if isinstance(description, TextDescription):
        return False
    if saved is None or isinstance(saved, TextDescription):
        return getattr(config, "classes", None) != len(description.task.outputs)
    return (saved.task.name, saved.task.outputs) != (description.task.name, description.task.outputs)


def _refuse_conflicts(architecture: Architecture, config: ModelConfig) -> None:
    """The saved model decides the architecture. A flag may repeat it, but not contradict it."""
    given = {name: value for name, value in vars(architecture).items() if value is not None}
    if (model := given.pop("model", None)) is not None:
        if family_of(model) != config.family:
            raise ValueError(f"got --model {model}, but {architecture.init} holds a {config.family}")
        given = {name: MODELS[model][name] for name in ("dim", "depth", "heads")} | given
    if "mixer" in given:
        given["mixer"] = describe_mixers(resolve_mixers(given["mixer"], config.depth, points=config.family == "points"))
    if len(given.get("patch_size", ())) == 1:
        given["patch_size"] *= len(config.grid)
    given = {name: value for name, value in given.items() if value != "auto"}
    for name, value in given.items():
        held = describe_mixers(config.mixers) if name == "mixer" else getattr(config, name, None)
        if name not in ("init", "dropout") and value != held:
            raise ValueError(
                f"{name} {format_value(value)} was asked for, but {architecture.init} has {format_value(held)}; "
                "with --init the saved model decides the architecture"
            )
