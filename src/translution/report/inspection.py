"""The pictures of `translution inspect`."""

from collections.abc import Iterator
from pathlib import Path

import torch

from translution.extras import require
from translution.layers.registry import describe_mixers
from translution.models.families.pyramid import Pyramid
from translution.report.attention import attending_blocks, draw_image_attention, draw_text_attention
from translution.report.curves import draw_curves
from translution.report.offsets import draw_offsets
from translution.report.overlay import draw_overlay
from translution.runs.data import load_kind
from translution.runs.folder import read_log
from translution.runs.opening import open_run


def inspect_run(run: Path, out: Path, *, file: Path | None = None, prompt: str | None = None) -> Iterator[str]:
    """Draws a run's pictures into `out`, and yields a line about each."""
    require("matplotlib", "plots")
    kind, log, name = load_kind(run), read_log(run), run.resolve().name
    if prompt is not None and file is not None:
        raise ValueError("got both --input and --prompt; give one of them")
    model = open_run(run, device=torch.device("cpu"))[0] if (run / "model.safetensors").exists() else None
    subject = kind.subject(file, prompt, model)  # first, so that a mistake is reported before anything is written

    out.mkdir(parents=True, exist_ok=True)
    draw_curves(log, name, out / "curves.png")
    yield f"{out / 'curves.png'}: loss, validation scores, learning rate and gradient norm"
    if model is None:
        yield f"{run} has no checkpoint yet, so there are no weights to draw"
        return
    if model.config.family == "points":
        yield "the attention and the tables of a model of points are not drawn"
        return
    name, path = f"{name} ({describe_mixers(model.config.mixers)})", out / "attention.png"
    if isinstance(model, Pyramid):
        if file is None or isinstance(subject, str):
            yield subject if isinstance(subject, str) else "--input FILE draws what the model finds in an image"
        else:
            drawn = draw_overlay(model, subject, kind.task.outputs, f"{name}: {subject.name}", out / "overlay.png")
            yield f"{out / 'overlay.png'}: {drawn}, over {subject.name}"
    elif isinstance(subject, str) or not attending_blocks(model):
        path.unlink(missing_ok=True)  # from an earlier run in the same folder
        yield subject if attending_blocks(model) else "the model's mixers have no attention weights to draw"
    else:
        draw = draw_text_attention if subject.picture is None else draw_image_attention
        draw(model, subject, f"{name}: attention over {subject.name}", path)
        yield f"{path}: attention over {subject.name}" + "; --input FILE takes yours" * (file is None and not prompt)

    if draw_offsets(model, f"{name}: the tables", path := out / "tables.png"):
        yield f"{path}: each table's size and likeness to its neighbours, by offset"
    else:
        path.unlink(missing_ok=True)
        yield "the model has no tables to draw"
