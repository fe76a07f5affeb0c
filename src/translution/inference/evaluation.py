"""A run's score on a split of some data."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from translution.checks import integer, one_of
from translution.data.options import Canvas, DataOptions
from translution.data.pipeline import Fitted, reopen_data
from translution.layers.spec import format_value
from translution.models.resize import resize as resized
from translution.runs.data import load_fitted
from translution.runs.opening import open_run
from translution.training.options import Precision
from translution.training.scoring import score
from translution.training.world import join


def evaluate(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    split: str | None = None,
    canvas: Canvas | None = None,
    image_size: int | Sequence[int] | None = None,
    context: int | None = None,
    resize: bool = False,
    beams: int | None = None,
    length_penalty: float | None = None,
    examples: int | None = None,
    batch_size: int | None = None,
    skip_bad: bool = False,
    separator: str | None = None,
    header: Literal["yes", "no"] | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    image_column: str | None = None,
    decimal: Literal["point", "comma"] | None = None,
    encoding: str | None = None,
    precision: str = "float32",
    device: str = "auto",
    backend: str = "auto",
    note: Callable[[str], object] = lambda line: None,
) -> dict[str, Any]:
    """Scores the run on a split of `data`: by default the validation split, or all of data that is new to it.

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
    table = {"separator": separator, "header": header, "decimal": decimal, "encoding": encoding}
    table |= {"text_column": text_column, "label_column": label_column, "image_column": image_column}
    sizes = {"canvas": canvas, "image_size": image_size, "context": context and integer("context", context)}
    options = DataOptions(skip_bad=skip_bad, **table, **sizes)  # type: ignore[arg-type]
    with join(str(device)) as world:
        model, trained = open_run(run, device=world.device, backend=backend)
        kind = trained.adjusted(options).decoding(beams=beams, length_penalty=length_penalty)
        if kind.resizing() != trained.resizing():
            model = resized(model, **kind.resizing()) if resize else _takes(model, **kind.resizing())
        opened = reopen_data(data, Fitted(kind, load_fitted(Path(run).expanduser()).cut), options)
        for line in opened.notes if world.first else ():
            note(line)
        size = batch_size or kind.at_once
        metrics = score(model, opened.split(split), world, batch_size=size, precision=precision, limit=examples)
    if not math.isfinite(metrics["loss"]):
        raise FloatingPointError(f"the loss of {run} on {data} is {metrics['loss']}; its weights or the data overflow")
    return metrics


def _takes(model: Any, *, context: int = 0, image_size: Sequence[int] = (), mode: str = "") -> Any:
    """The model, if it takes inputs of this size as it is."""
    config, wanted = model.config, context or image_size
    if context:
        built, fits = config.context, model.any_length or context <= config.context
    elif config.family == "pyramid":
        built, fits = config.image_size, model.any_length
    else:
        smaller = all(new <= old for new, old in zip(config.grid_of(image_size), config.grid, strict=True))
        shrinks = model.positions is None and all("smaller" in mixer.supports for mixer in model.mixers)
        built, fits = config.image_size, model.any_length or (smaller and shrinks)
    if not fits:
        raise ValueError(
            f"the model was built for {format_value(built)} and cannot take {format_value(wanted)} as it is; add "
            "--resize to adapt its tables and positions, or train with sharing=clip, sharing=log or a max_distance"
        )
    return model
