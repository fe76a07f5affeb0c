"""Scoring a model on a split, with the same result on any number of processes."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import nn

from translution.checks import integer, one_of
from translution.data.description import (
    Description,
    ImageDescription,
    LabelledDescription,
    PointDescription,
    TokenDescription,
    load_description,
)
from translution.data.loading import Split, reopen_data
from translution.data.options import Canvas, DataOptions, TableOptions
from translution.data.text import TextSplit
from translution.layers.spec import format_value
from translution.models.storage import load
from translution.tasks.base import LabelledTask
from translution.training.feeding import logits_and_targets
from translution.training.finetune import resize_for
from translution.training.options import Precision
from translution.training.step import count_targets
from translution.training.world import World, join

IMAGES_AT_ONCE = 64
TOKENS_AT_ONCE = 4096


def evaluate(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    split: str | None = None,
    canvas: Canvas | None = None,
    image_size: int | Sequence[int] | None = None,
    context: int | None = None,
    resize: bool = False,
    examples: int | None = None,
    batch_size: int | None = None,
    skip_bad: bool = False,
    separator: str | None = None,
    header: Literal["yes", "no"] | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    image_column: str | None = None,
    precision: str = "float32",
    device: str = "auto",
    backend: str = "auto",
    note: Callable[[str], object] = lambda line: None,
) -> dict[str, Any]:
    """Scores the run's last weights on a split of `data`, by default the validation split.

    The keywords are the flags of `translution evaluate`. `note` is told what was held out or skipped.

    Raises:
        ValueError: for data of another kind or size than the run takes.
        FloatingPointError: if the loss is not finite.

    Example:
        Path("rhyme.txt").write_text("the rain in Spain stays mainly in the plain " * 200)
        train("rhyme.txt", "runs/rhyme", dim=16, depth=1, heads=2, context=16, steps=5, overwrite=True)
        perplexity = evaluate("runs/rhyme", "rhyme.txt", split="train", examples=50)["perplexity"]
    """
    one_of("precision", precision, get_args(Precision))
    for name, value in (("examples", examples), ("batch_size", batch_size)):
        if value is not None:
            integer(name, value)
    with join(str(device)) as world:
        model, trained = open_run(run, device=world.device, backend=backend)
        description = _at_size(trained, image_size, context)
        if description != trained:
            model = resize_for(model, description) if resize else _takes(model, description)
        table = TableOptions(
            separator=separator,
            header=header,
            text_column=text_column,
            label_column=label_column,
            image_column=image_column,
        )
        if isinstance(description, LabelledDescription | ImageDescription | PointDescription):
            description = replace(description, table=table.table(description.table))
        elif table != TableOptions():
            raise ValueError(f"the options for CSV and TSV files do not apply: {run} reads no labelled texts or images")
        opened = reopen_data(os.fspath(data), description, canvas=canvas, skip_bad=skip_bad)
        for line in opened.notes if world.first else ():
            note(line)
        usual = TOKENS_AT_ONCE // description.context if isinstance(description, TokenDescription) else IMAGES_AT_ONCE
        size = batch_size or max(1, usual)
        metrics = score(model, opened.split(split), world, batch_size=size, precision=precision, limit=examples)
    if not math.isfinite(metrics["loss"]):
        raise FloatingPointError(f"the loss of {run} on {data} is {metrics['loss']}; its weights or the data overflow")
    return metrics


def open_run(run: str | os.PathLike[str], *, device: torch.device, backend: str = "auto") -> tuple[Any, Description]:
    """A run's model, and the description that turns files or text into its inputs."""
    model = load(run, device=device, dtype=torch.float32, backend=backend)
    description = load_description(Path(run).expanduser())
    for name, value in description.model_options().items():
        if getattr(model.config, name, None) != value:
            raise ValueError(
                f"{run} holds parts of two runs: {name} is {value} in data.json, "
                f"but {getattr(model.config, name, None)} in config.json"
            )
    return model, description


@torch.no_grad()
def score(
    model: nn.Module,
    split: Split,
    world: World,
    *,
    batch_size: int,
    precision: str = "float32",
    limit: int | None = None,
    between: Callable[[], object] = lambda: None,
) -> dict[str, Any]:
    """The metrics over a split, or over `limit` examples of it. `between` is called before each batch.

    Each process takes up to `batch_size` examples at a time. All make the same number of calls to the model, as a
    sharded one needs, and each example is counted once.
    """
    task, chosen = split.description.task, _choose(len(split), limit)
    loss = counted = 0.0
    observed = torch.empty(0)
    was_training = model.training
    model.eval()
    try:
        for start in range(0, len(chosen), batch_size * world.size):
            between()
            places = range(len(chosen))[start : start + batch_size * world.size]
            places = places[world.share(len(places))]
            inputs, targets = split.examples([chosen[place] for place in places or [0]])
            with world.autocast(precision):
                outputs, placed = logits_and_targets(model, inputs, targets, world)
            if isinstance(task, LabelledTask):
                rows = task.observe(outputs.float().cpu(), targets)
                observed = observed if start else rows.new_zeros(len(chosen), rows.shape[1])
                observed[places.start : places.stop] = rows[: len(places)]
            if places:
                counted += count_targets(targets)
                loss += task.loss(outputs, placed).item()
    finally:
        model.train(was_training)

    loss, counted = world.sum(loss, counted)
    metrics = {"examples": len(chosen), "loss": loss / counted}
    if isinstance(split, TextSplit):
        return metrics | split.description.task.metrics(loss / counted, int(counted))
    return metrics | split.description.task.metrics(world.sum_tensor(observed), torch.from_numpy(split.targets[chosen]))


def _choose(count: int, limit: int | None) -> Sequence[int]:
    """All indices, or a fixed sample. It is drawn at random because many splits are sorted by class."""
    if limit is None or limit >= count:
        return range(count)
    return np.sort(np.random.RandomState(0).permutation(count)[:limit]).tolist()


def _at_size(description: Description, image_size: Any, context: int | None) -> Description:
    if isinstance(description, TokenDescription):
        if image_size is not None:
            raise ValueError("--image-size is for images, but the run was trained on text")
        return description if context is None else replace(description, context=integer("context", context))
    if context is not None:
        raise ValueError(f"--context is for text, but the run was trained on {description.kind}")
    if (size := DataOptions(image_size=image_size).image_size) is None:
        return description
    if isinstance(description, PointDescription):
        raise ValueError("--image-size is for images, but the run was trained on points")
    rank = len(description.image_size)
    if len(size) not in (1, rank):
        raise ValueError(f"image_size must be one size or {rank}, one per axis; got {format_value(size)}")
    size = size * rank if len(size) == 1 else size
    if isinstance(description, ImageDescription) and not description.canvas:
        return replace(description, image_size=size, object_size=size)
    return replace(description, image_size=size)


def _takes(model: Any, description: Any) -> Any:
    """The model, if it takes inputs of the description's size as it is."""
    config = model.config
    wanted: Any
    if isinstance(description, TokenDescription):
        wanted, built = description.context, config.context
        fits = model.any_length or wanted <= built
    else:
        wanted, built, grid = description.image_size, config.image_size, config.grid_of(description.image_size)
        smaller = all(new <= old for new, old in zip(grid, config.grid, strict=True))
        shrinks = model.positions is None and all("smaller" in mixer.supports for mixer in model.mixers)
        fits = model.any_length or (smaller and shrinks)
    if not fits:
        raise ValueError(
            f"the model was built for {format_value(built)} and cannot take {format_value(wanted)} as it is; add "
            "--resize to adapt its tables and positions, or train with sharing=clip, sharing=log or a max_distance"
        )
    return model
