"""Using a run on new files and text. Its folder holds all that this needs."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from translution.data.corpus import TEXT_ENDINGS
from translution.data.delimited import Row, read_lines
from translution.data.description import (
    ImageDescription,
    LabelledDescription,
    PointDescription,
    SequenceDescription,
    TextDescription,
)
from translution.data.files import VERSION, Reading, ending, walk
from translution.data.finder import PictureFinder
from translution.data.inputs import ARRAY_ENDINGS, input_batches, point_examples
from translution.data.labelled import encode_texts, padded
from translution.data.options import TableOptions
from translution.data.pictures import IMAGE_ENDINGS
from translution.data.points import batched, reference
from translution.data.tables import TABLE_ENDINGS, is_table, read_sheet
from translution.data.xyz import is_xyz
from translution.tasks.base import LabelledTask
from translution.training.evaluation import IMAGES_AT_ONCE, open_run
from translution.training.feeding import logits_and_targets
from translution.training.world import World, choose_device

_NO_OPTIONS = TableOptions()

Example = tuple[dict[str, Any], Any]  # where it came from, and the model's input


@dataclass(frozen=True)
class Prediction:
    source: dict[str, Any]  # any of its "file", its "index" in an array, its "line", and its "text"
    task: LabelledTask
    values: Tensor  # for each of the task's outputs: a probability or, in regression, the prediction
    forces: Tensor | None = None  # (atoms, 3)

    def likeliest(self, count: int = 1) -> list[tuple[str, float]]:
        order = self.values.argsort(descending=True, stable=True)[:count].tolist()
        return [(self.task.outputs[index], float(self.values[index])) for index in order]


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
    join: Callable[[Any], Any]
    if isinstance(description, LabelledDescription):
        given = _encoded([{"text": _as_read(text).strip()} for text in texts], description)
        read = partial(_texts_in, description=description, table=table)
        examples, join = chain(given, _examples(files, partial(_holds_texts, description), read, on_bad)), padded
    elif isinstance(description, TextDescription):
        advice = "use `translution generate`" if description.kind == "text" else "fine-tune it with `train --init`"
        raise ValueError(f"{run} is a language model, which classifies nothing; {advice}")
    elif texts or table.text_column:
        raise ValueError(f"{run} reads {description.kind}, so it takes no --text and no --text-column")
    elif isinstance(description, PointDescription):
        if table != _NO_OPTIONS:
            raise ValueError(f"{run} reads points, so it takes no options for CSV files")
        read, wanted = partial(_points_in, description=description), is_xyz if description.elements else _holds_arrays
        examples, join = chain(_examples(files, wanted, read, on_bad)), partial(batched, description=description)
    else:
        read = partial(_arrays_in, description=description, table=table, on_bad=on_bad)
        examples, join = chain(_examples(files, _holds_arrays, read, on_bad)), torch.stack
    while batch := list(islice(examples, IMAGES_AT_ONCE)):
        with torch.no_grad():
            outputs, _ = logits_and_targets(model, join([example for _, example in batch]), torch.empty(0), world)
        for (source, example), row in zip(batch, outputs.cpu(), strict=True):
            yield prediction(source, example, row, description)


def prediction(source: dict[str, Any], example: Any, row: Tensor, description: Any) -> Prediction:
    """From a model's outputs for one example."""
    task = description.task
    values = task.predictions(row[None, : len(task.outputs)])[0]
    if not getattr(description, "references", ()):
        return Prediction(source, task, values)
    forces = row[1:].view(-1, 3)[: len(example.positions)].double() * task.target_std[0] if description.forces else None
    return Prediction(source, task, values + torch.from_numpy(reference(example, description)), forces)


def _points_in(file: Path, description: PointDescription) -> Iterator[Example]:
    return (({"file": str(file), "index": n}, points) for n, points in enumerate(point_examples(file, description)))


def _holds_texts(description: LabelledDescription, name: str) -> bool:
    return ending(name) in TEXT_ENDINGS or is_table(name, description.version)


def _holds_arrays(name: str) -> bool:
    return ending(name) in IMAGE_ENDINGS or ending(name) in ARRAY_ENDINGS


_WANTED: dict[Any, str] = {_holds_arrays: "images or arrays", is_xyz: "XYZ files"}


def _examples(
    files: Iterable[str | os.PathLike[str]],
    wanted: Callable[[str], bool],
    read: Callable[[Path], Iterator[Example]],
    on_bad: Callable[[Exception], object] | None,
) -> Iterator[Example]:
    for given in files:
        path = Path(given).expanduser()
        found = [path / file for file in walk(path) if wanted(file)] if path.is_dir() else [path]
        for file in found or [path]:
            try:
                if not found:
                    raise ValueError(f"{path} holds no {_WANTED.get(wanted, 'texts')}")
                yield from read(file)
            except (OSError, ValueError) as error:
                if on_bad is None:
                    raise
                on_bad(error)


def _arrays_in(
    file: Path,
    description: ImageDescription | SequenceDescription,
    table: TableOptions,
    on_bad: Callable[[Exception], object] | None,
) -> Iterator[Example]:
    """The examples in an image file or an array, or in the images that a table names."""
    if isinstance(description, ImageDescription) and ending(file) in TABLE_ENDINGS:
        finder = PictureFinder(file.parent, searches=True)
        sheet = read_sheet(file, table, Reading(), finder, description.task, usual=description.table)
        if not sheet.pictures:
            raise ValueError(f"no column of {file} names image files; if one does, give its --image-column")
        read = partial(_inputs_in, description=description)
        yield from _examples([file.parent / name for _, (name,) in sheet.rows if name], _holds_arrays, read, on_bad)
        return
    if table != _NO_OPTIONS:
        raise ValueError(f"{file} is no table, so it takes no options for CSV files")
    yield from _inputs_in(file, description)


def _inputs_in(file: Path, description: ImageDescription | SequenceDescription) -> Iterator[Example]:
    for index, row in enumerate(row for batch in input_batches(file, description) for row in batch):
        yield {"file": str(file)} | ({"index": index} if ending(file) in ARRAY_ENDINGS else {}), row


def _texts_in(file: Path, description: LabelledDescription, table: TableOptions) -> Iterator[Example]:
    """The rows of a table, or else the lines of a text file."""
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist; to classify a text itself, put --text before it")
    if ending(file) in TABLE_ENDINGS or table != _NO_OPTIONS:
        # JSON has only one reading, which the first version lacked.
        reading = Reading(description.version if is_table(file.name, 1) else VERSION, skip_bad=True)
        finder = PictureFinder(file.parent, searches=False)
        sheet = read_sheet(file, table, reading, finder, description.task, usual=description.table)
        if sheet.pictures:
            raise ValueError(
                f"{file} names image files, but the run reads texts; if they are texts, give --text-column"
            )
        rows = sheet.rows
    else:
        rows = [Row(line, [text.strip()]) for line, text in enumerate(read_lines(file), 1)]
    return _encoded([{"file": str(file), "line": line, "text": text} for line, (text,) in rows if text], description)


def _encoded(sources: list[dict[str, Any]], description: LabelledDescription) -> Iterator[Example]:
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
        raise ValueError(f"{run} is a classifier or a regressor, which writes no text; use `translution predict`")
    tokenizer = description.tokenizer
    ids = tokenizer.encode(_as_read(prompt))
    if not ids and tokenizer.end is None:
        raise ValueError(f"the prompt {prompt!r} has no tokens; the model needs at least one to start from")
    steps = model.stream(torch.tensor([ids or [tokenizer.end]], device=where), max_new_tokens, **sampling)
    return tokenizer.stream(takewhile(lambda token: token != tokenizer.end, map(int, steps)), after=ids)
