"""Using a run on new files and text. Its folder holds all that this needs."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from translution.data.description import ImageDescription, TextDescription
from translution.data.files import ending, walk
from translution.data.inputs import input_batches
from translution.data.pictures import IMAGE_ENDINGS
from translution.training.evaluation import IMAGES_AT_ONCE, open_run
from translution.training.world import choose_device

_ARRAYS = (".npy", ".npz")


@dataclass(frozen=True)
class Prediction:
    file: str
    index: int | None  # the example's place in an array file
    classes: tuple[str, ...]
    probabilities: Tensor

    def likeliest(self, count: int = 1) -> list[tuple[str, float]]:
        order = self.probabilities.argsort(descending=True, stable=True)[:count].tolist()
        return [(self.classes[index], float(self.probabilities[index])) for index in order]


def predict(
    run: str | os.PathLike[str],
    files: Iterable[str | os.PathLike[str]],
    *,
    device: str = "auto",
    backend: str = "auto",
    on_bad: Callable[[Exception], object] | None = None,
) -> Iterator[Prediction]:
    """Yields a prediction for each example in `files`, which may name folders.

    A file that cannot be read raises, unless `on_bad` takes its error; then the other files are still classified.
    """
    where = choose_device(device)
    model, description = open_run(run, device=where, backend=backend)
    if not isinstance(description, ImageDescription):
        raise ValueError(f"{run} is a language model, which classifies nothing; use `translution generate`")
    examples = _examples(files, description, on_bad)
    while batch := list(islice(examples, IMAGES_AT_ONCE)):
        with torch.no_grad():
            chances = model(torch.stack([example for _, _, example in batch]).to(where)).softmax(1).cpu()
        for (file, index, _), row in zip(batch, chances, strict=True):
            yield Prediction(file, index, description.classes, row)


def _examples(
    files: Iterable[str | os.PathLike[str]], description: ImageDescription, on_bad: Callable[[Exception], object] | None
) -> Iterator[tuple[str, int | None, Tensor]]:
    for given in files:
        path = Path(given).expanduser()
        found = [path]
        if path.is_dir():
            found = [path / file for file in walk(path) if ending(file) in (*IMAGE_ENDINGS, *_ARRAYS)]
        for file in found or [path]:
            try:
                if not found:
                    raise ValueError(f"{path} holds no images or arrays")
                rows = (row for batch in input_batches(file, description) for row in batch)
                for index, row in enumerate(rows):
                    yield str(file), index if ending(file) in _ARRAYS else None, row
            except (OSError, ValueError) as error:
                if on_bad is None:
                    raise
                on_bad(error)


def generate(
    run: str | os.PathLike[str],
    prompt: str,
    *,
    max_new_tokens: int = 200,
    device: str = "auto",
    backend: str = "auto",
    **sampling: Any,
) -> Iterator[str]:
    """Returns the text that follows `prompt`, piece by piece. `sampling` is passed to the model's `stream`."""
    where = choose_device(device)
    model, description = open_run(run, device=where, backend=backend)
    if not isinstance(description, TextDescription):
        raise ValueError(f"{run} is a classifier, which writes no text; use `translution predict`")
    tokenizer = description.tokenizer
    # As the training text was read.
    ids = tokenizer.encode(unicodedata.normalize("NFC", prompt.removeprefix("\ufeff").replace("\r\n", "\n")))
    if not ids and tokenizer.end is None:
        raise ValueError(f"the prompt {prompt!r} has no tokens; the model needs at least one to start from")
    steps = model.stream(torch.tensor([ids or [tokenizer.end]], device=where), max_new_tokens, **sampling)
    return tokenizer.stream(takewhile(lambda token: token != tokenizer.end, map(int, steps)), after=ids)
