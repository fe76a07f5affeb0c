"""The pictures of `translution inspect`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from translution.data.corpus import pieces
from translution.data.description import (
    ImageDescription,
    PointDescription,
    SequenceDescription,
    TokenDescription,
    load_description,
)
from translution.data.files import require
from translution.data.inputs import input_batches
from translution.data.pixels import normalised
from translution.layers.registry import describe_mixers
from translution.models.encoder import Encoder
from translution.models.gpt import GPT
from translution.models.storage import load
from translution.models.vit import ViT
from translution.report.attention import MAX_TOKENS, attending_blocks, draw_image_attention, draw_text_attention
from translution.report.curves import draw_curves
from translution.report.offsets import draw_offsets
from translution.training.folder import read_log


def inspect_run(run: Path, out: Path, *, file: Path | None = None, prompt: str | None = None) -> Iterator[str]:
    """Draws a run's pictures into `out`, and yields a line about each."""
    require("matplotlib", "plots")
    description, log, name = load_description(run), read_log(run), run.resolve().name
    if prompt is not None and file is not None:
        raise ValueError("got both --input and --prompt; give one of them")
    # The input is read first, so that a mistake in it is reported before anything is written.
    if isinstance(description, SequenceDescription | PointDescription):
        if prompt is not None or file is not None:
            raise ValueError(f"{run} was trained on {description.kind}, whose attention is not drawn; give no input")
    elif isinstance(description, ImageDescription):
        if prompt is not None:
            raise ValueError(f"--prompt is for text, but {run} was trained on images; give a file with --input")
        image = _blank(description) if file is None else next(input_batches(file, description, 1))[0]
    else:
        ids = _ids(description, file, prompt)

    out.mkdir(parents=True, exist_ok=True)
    draw_curves(log, name, out / "curves.png")
    yield f"{out / 'curves.png'}: loss, validation scores, learning rate and gradient norm"
    if not (run / "model.safetensors").exists():
        yield f"{run} has no checkpoint yet, so there are no weights to draw"
        return
    if isinstance(description, PointDescription):
        yield "the attention and the tables of a model of points are not drawn"
        return
    model, path = load(run, dtype=torch.float32), out / "attention.png"
    name = f"{name} ({describe_mixers(model.config.mixers)})"

    subject = None
    if not attending_blocks(model):
        yield "the model's mixers have no attention weights to draw"
    elif isinstance(description, SequenceDescription):
        yield "attention over sequences is not drawn; `model.attention_maps` returns it"
    elif isinstance(model, Encoder) and isinstance(description, TokenDescription) and not ids:
        yield "to draw an encoder's attention, give it a text with --prompt or --input"
    elif isinstance(description, ImageDescription) and isinstance(model, ViT):
        subject = "a blank image, which shows what position alone attracts" if file is None else file.name
        draw_image_attention(model, image, description, f"{name}: attention over {subject}", path)
    elif isinstance(description, TokenDescription) and isinstance(model, GPT | Encoder):
        subject = file.name if file else "the prompt" if ids else "a sample of the model's own text"
        ids = _sample(model, description) if isinstance(model, GPT) and not ids else ids
        labels = [description.tokenizer.decode([token]) for token in ids]
        draw_text_attention(model, ids, labels, f"{name}: attention over {subject}", path)
    else:
        raise ValueError(f"{run} holds a {model.config.family} model, but its data.json describes {description.kind}")
    if subject is None:
        path.unlink(missing_ok=True)  # from an earlier run in the same folder
    else:
        yield f"{path}: attention over {subject}" + "; --input FILE takes yours" * (file is None and not prompt)

    if draw_offsets(model, f"{name}: the tables", path := out / "tables.png"):
        yield f"{path}: each table's size and likeness to its neighbours, by offset"
    else:
        path.unlink(missing_ok=True)
        yield "the model has no tables to draw"


def _blank(description: ImageDescription) -> torch.Tensor:
    return normalised([np.zeros((*description.image_size, description.channels), np.uint8)], description)[0]


def _ids(description: TokenDescription, file: Path | None, prompt: str | None) -> list[int]:
    text = next(filter(None, pieces(file))) if file is not None else prompt
    if text is None:
        return []
    if not (ids := description.tokenizer.encode(text)):
        raise ValueError(f"{file or 'the prompt'} has no tokens")
    return ids[: min(MAX_TOKENS, description.context)]


def _sample(model: GPT, description: TokenDescription) -> list[int]:
    tokenizer = description.tokenizer
    first = ord("\n") if tokenizer.unit == "byte" else tokenizer.end or 0
    count = min(MAX_TOKENS, description.context)
    return model.generate(torch.tensor([[first]]), count, temperature=0.8, seed=0)[0, 1:].tolist()
