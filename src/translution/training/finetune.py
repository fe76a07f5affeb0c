"""Starting a run from a saved model's weights."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from translution.data.pipeline import Fitted
from translution.layers.registry import describe_mixers, resolve_mixers
from translution.layers.spec import format_value
from translution.models.base import Model
from translution.models.build import build_empty
from translution.models.config import ModelConfig
from translution.models.names import MODELS, family_of
from translution.models.resize import resize
from translution.models.storage import is_of_transformers, load, load_config
from translution.runs.data import DATA, load_fitted, load_kind
from translution.training.options import Architecture
from translution.training.parallel import HEADS, fill, unshard

_FIXED = {"channels": "--channels", "vocab": "--tokenizer"} | {
    key: f"--{key}" for key in ("cutoff", "symmetry", "axes")
}


def starting_point(init: str) -> tuple[dict[str, Any], Fitted | None]:
    """The saved model's config by name, and what it remembers of its data if it is a run."""
    config, folder = load_config(init), Path(init).expanduser()
    if is_of_transformers(folder):
        folder = import_module("translution.hf.folders").run_folder(folder)
    known = vars(config) | {"family": config.family, "fixed_size": not _can_grow(config)}
    known["model"] = partial(load, init, device="cpu", dtype=torch.float32)
    return known, load_fitted(folder) if (folder / DATA).exists() else None


def adapt_config(architecture: Architecture, kind: Any) -> tuple[ModelConfig, list[str]]:
    """The saved model's config with this data's sizes, and notes on what will change."""
    old, sizes = load_config(init := str(architecture.init)), kind.model_options()
    _refuse_conflicts(architecture, old)
    if len(sizes.get("image_size", old.grid)) != len(old.grid):
        raise ValueError(f"{init} reads inputs of {len(old.grid)} axes, but the data has {len(sizes['image_size'])}")
    for name, flag in _FIXED.items():
        grows = name == "channels" and hasattr(kind, "elements") and sizes[name] > getattr(old, name)
        if name in sizes and sizes[name] != getattr(old, name) and not grows:
            raise ValueError(f"{init} has {name} {getattr(old, name)}, but the data has {sizes[name]}; check {flag}")
    if getattr(old, "pool", None) == "none":  # a segmenter's encoder may go on to classify
        sizes = {"pool": "both"} | sizes
    config = replace(old, dropout=architecture.dropout or 0.0, **sizes)
    notes = [f"Starting from the weights in {init}."]
    if config.grid != old.grid:
        notes.append(f"Resizing them from {format_value(old.grid)} to {format_value(config.grid)} tokens.")
    if (rows := _head_rows(init, old, kind)) is not None:
        kept = f", but for the {len(rows):,} classes that it had" * bool(rows)
        notes.append(f"The task, the classes or the targets differ, so the head starts afresh{kept}.")
    return config, notes


def copy_weights(model: Model, init: str, kind: Any) -> None:
    """Fills a model built from `adapt_config`, sharded or not."""
    source = load(init, device="cpu", dtype=torch.float32)
    rows = _head_rows(init, source.config, kind)
    weights = (source if source.config.grid == model.config.grid else resize(source, **kind.resizing())).state_dict()
    for name, parameter in (*model.named_parameters(), *model.named_buffers()):
        if rows is None or not name.startswith(HEADS):
            if name in weights:  # a table has more rows if there are new elements or states
                added = (
                    unshard(parameter.detach())[len(weights[name]) :].cpu()
                    if parameter.shape != weights[name].shape
                    else None
                )
                fill(parameter, weights[name] if added is None else torch.cat([weights[name], added]))
        elif rows:
            head = unshard(parameter.detach()).cpu()
            head[[*rows]] = weights[name][[*rows.values()]]
            fill(parameter, head)


def _head_rows(init: str, config: ModelConfig, kind: Any) -> dict[int, int] | None:
    """The saved head's row for each class that has one; or None if the whole head serves as it is."""
    task, folder = kind.task, Path(init).expanduser()
    if not task.outputs or not (folder / DATA).exists():
        return None if not task.outputs or getattr(config, "classes", None) == len(task.outputs) else {}
    return task.rows_from(load_kind(folder).task)


def _can_grow(config: ModelConfig) -> bool:
    """Whether a model of text can be resized for a longer context."""
    try:
        return bool(resize(build_empty(config), context=config.grid[0] + 1))
    except ValueError:
        return False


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
