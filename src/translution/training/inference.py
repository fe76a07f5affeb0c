"""Using a run on new files and text. Its folder holds all that this needs."""

import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from translution.data.columns import read_columns
from translution.data.corpus import TEXT_ENDINGS
from translution.data.delimited import TABLE_ENDINGS, Row, read_lines
from translution.data.description import ImageDescription, LabelledDescription, TextDescription
from translution.data.files import ending, walk
from translution.data.inputs import input_batches
from translution.data.labelled import encode_texts, padded
from translution.data.options import TableOptions
from translution.data.pictures import IMAGE_ENDINGS
from translution.training.evaluation import IMAGES_AT_ONCE, open_run
from translution.training.feeding import logits_and_targets
from translution.training.world import World, choose_device

_ARRAYS = (".npy", ".npz")
_NO_OPTIONS = TableOptions()

Example = tuple[dict[str, Any], Any]  # where it came from, and the model's input


@dataclass(frozen=True)
class Prediction:
    source: dict[str, Any]  # any of its "file", its "index" in an array, its "line", and its "text"
    classes: tuple[str, ...]
    probabilities: Tensor

    def likeliest(self, count: int = 1) -> list[tuple[str, float]]:
        order = self.probabilities.argsort(descending=True, stable=True)[:count].tolist()
        return [(self.classes[index], float(self.probabilities[index])) for index in order]


def predict(
    run: str | os.PathLike[str],
    files: Iterable[str | os.PathLike[str]],
    *,
    texts: Sequence[str] = (),
    table: TableOptions = _NO_OPTIONS,
    device: str = "auto",
    backend: str = "auto",
    on_bad: Callable[[Exception], object] | None = None,
) -> Iterator[Prediction]:
    """Yields a prediction for each of `texts`, and for each example in `files`, which may name folders.

    A file that cannot be read raises, unless `on_bad` takes its error; then the other files are still classified.
    """
    world = World(choose_device(device))
    model, description = open_run(run, device=world.device, backend=backend)
    read: Callable[[Path], Iterator[Example]]
    join: Callable[[Any], Tensor]
    if isinstance(description, LabelledDescription):
        given = _encoded([{"text": _as_read(text).strip()} for text in texts], description)
        read = partial(_texts_in, description=description, table=table)
        examples, join = chain(given, _examples(files, TABLE_ENDINGS | TEXT_ENDINGS, read, on_bad)), padded
    elif not isinstance(description, ImageDescription):
        advice = "use `translution generate`" if description.kind == "text" else "fine-tune it with `train --init`"
        raise ValueError(f"{run} is a language model, which classifies nothing; {advice}")
    elif texts or table != _NO_OPTIONS:
        raise ValueError(f"{run} classifies images, so it takes no --text and no options for CSV files")
    else:
        read = partial(_images_in, description=description)
        examples, join = chain(_examples(files, {*IMAGE_ENDINGS, *_ARRAYS}, read, on_bad)), torch.stack
    while batch := list(islice(examples, IMAGES_AT_ONCE)):
        with torch.no_grad():
            logits, _ = logits_and_targets(model, join([example for _, example in batch]), torch.empty(0), world)
        for (source, _), row in zip(batch, logits.softmax(1).cpu(), strict=True):
            yield Prediction(source, description.classes, row)


def _examples(
    files: Iterable[str | os.PathLike[str]],
    endings: Collection[str],
    read: Callable[[Path], Iterator[Example]],
    on_bad: Callable[[Exception], object] | None,
) -> Iterator[Example]:
    for given in files:
        path = Path(given).expanduser()
        found = [path / file for file in walk(path) if ending(file) in endings] if path.is_dir() else [path]
        for file in found or [path]:
            try:
                if not found:
                    raise ValueError(f"{path} holds no {'texts' if '.csv' in endings else 'images or arrays'}")
                yield from read(file)
            except (OSError, ValueError) as error:
                if on_bad is None:
                    raise
                on_bad(error)


def _images_in(file: Path, description: ImageDescription) -> Iterator[Example]:
    for index, row in enumerate(row for batch in input_batches(file, description) for row in batch):
        yield {"file": str(file)} | ({"index": index} if ending(file) in _ARRAYS else {}), row


def _texts_in(file: Path, description: LabelledDescription, table: TableOptions) -> Iterator[Example]:
    """The rows of a table, or else the lines of a text file."""
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist; to classify a text itself, put --text before it")
    if ending(file) in TABLE_ENDINGS or table != _NO_OPTIONS:
        rows = read_columns(file, table, description.classes, [], labelled=False, usual=description.table.text_column)
    else:
        rows = [Row(line, [text.strip()]) for line, text in enumerate(read_lines(file), 1)]
    return _encoded([{"file": str(file), "line": line, "text": text} for line, (text,) in rows if text], description)


def _encoded(sources: list[dict[str, Any]], description: TextDescription) -> Iterator[Example]:
    return zip(sources, encode_texts([source["text"] for source in sources], description)[0], strict=True)


def _as_read(text: str) -> str:
    """A typed text as it would be read from a file."""
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff").replace("\r\n", "\n"))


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
    if description.kind == "masked":
        raise ValueError(f"{run} is an encoder, which writes no text; fine-tune it with `train --init`")
    if description.kind != "text" or not isinstance(description, TextDescription):
        raise ValueError(f"{run} is a classifier, which writes no text; use `translution predict`")
    tokenizer = description.tokenizer
    ids = tokenizer.encode(_as_read(prompt))
    if not ids and tokenizer.end is None:
        raise ValueError(f"the prompt {prompt!r} has no tokens; the model needs at least one to start from")
    steps = model.stream(torch.tensor([ids or [tokenizer.end]], device=where), max_new_tokens, **sampling)
    return tokenizer.stream(takewhile(lambda token: token != tokenizer.end, map(int, steps)), after=ids)
