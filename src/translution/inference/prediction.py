"""Answers for new examples, from a run's folder alone."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from io import IOBase
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from translution.checks import integer
from translution.data.options import DataOptions, TableOptions
from translution.data.pipeline import read_inputs
from translution.runs.opening import open_run
from translution.training.world import choose_device

Answer = dict[str, Any]


class Predictor:
    """A run, loaded once. Calling it with `(inputs, **options)` returns what `predict` does, as a server needs.

    Example:
        Path("moods.csv").write_text("text,label\\n" + "".join(f"wow {n},good\\nugh {n},bad\\n" for n in range(20)))
        train("moods.csv", "runs/moods", dim=16, depth=1, heads=2, steps=5, overwrite=True)
        (answer,) = Predictor("runs/moods")(["wow"], top=2)  # answer["class"], answer["probability"], answer["top"]
    """

    def __init__(self, run: str | os.PathLike[str], *, device: str = "auto", backend: str = "auto") -> None:
        self._device = choose_device(str(device))
        self._model, kind = open_run(run, device=self._device, backend=backend)
        self.kind = kind.predictor(run)

    def __call__(
        self,
        inputs: Any,
        *,
        top: int = 1,
        out: str | os.PathLike[str] | None = None,
        beams: int | None = None,
        length_penalty: float | None = None,
        note: Callable[[str], object] = lambda line: None,
        **table: Any,
    ) -> list[Answer]:
        notes, answers = list[str](), []
        for answer in self.stream(
            _listed(inputs),
            TableOptions(**table),
            integer("top", top),
            notes,
            out,
            beams=beams,
            length_penalty=length_penalty,
        ):
            if isinstance(answer, Exception):
                raise answer
            answers.append(answer)
        for line in notes:
            note(line)
        return answers

    def stream(
        self, given: Iterable[Any], table: TableOptions, top: int, notes: list[str], out: Any = None, **decoding: Any
    ) -> Iterator[Answer | Exception]:
        """An answer for each example, in order, or the error that takes its place."""
        found, taken = enumerate(read_inputs(self.kind, given, DataOptions(**vars(table)), notes)), set[str]()
        kind = self.kind.decoding(**decoding)
        while batch := list(islice(found, self.kind.at_once)):
            examples = [item[1] for _, item in batch if not isinstance(item, Exception)]
            answers = iter(kind.answers(self._model, examples, self._device, top) if examples else ())
            for index, item in batch:
                if isinstance(item, Exception):
                    yield item
                elif (answer := next(answers)) is None:
                    yield FloatingPointError(f"the outputs for {item[0].get('file', f'input {index}')} are not finite")
                else:
                    answer = (item[0] or {"index": index}) | answer
                    yield answer if out is None else kind.written(answer, Path(out).expanduser(), taken)


def predict(
    run: str | os.PathLike[str],
    inputs: Any,
    *,
    top: int = 1,
    device: str = "auto",
    backend: str = "auto",
    **options: Any,
) -> list[Answer]:
    """Returns a dict for each example, in order, as `translution predict --json` prints it.

    Args:
        inputs: the path of a file or a folder, an array of one example or many, or a list of paths, texts, PIL images,
            arrays or `ase.Atoms`. For a run that reads texts, a string in a list is always a text, and a file is a
            `Path`. Values are on the training data's scale; after 8-bit images, floats from 0 to 1 serve too.
        top: how many of the likeliest classes to list under "top".
        options: the flags for tables, such as `text_column`; `note`, which is told what was passed over; and `out`, a
            folder for a segmenter's masks. An answer's "mask" is the path there, or with no `out` an array. A
            translation is "output", and takes `beams` and `length_penalty`.

    Raises:
        ValueError: for any input that cannot be answered. It names the file and the line.

    Example:
        Path("moods.csv").write_text("text,label\\n" + "".join(f"wow {n},good\\nugh {n},bad\\n" for n in range(20)))
        train("moods.csv", "runs/moods", dim=16, depth=1, heads=2, steps=5, overwrite=True)
        classes = [answer["class"] for answer in predict("runs/moods", ["wow", "ugh"])]
    """
    return Predictor(run, device=device, backend=backend)(inputs, top=top, **options)


def _listed(inputs: Any) -> Iterable[Any]:
    """A lone array, image or structure is one input, though it can be iterated. A column of a data frame is many."""
    if isinstance(inputs, str | os.PathLike):
        return [Path(inputs)]
    if isinstance(inputs, dict | bytes | set | IOBase) or hasattr(inputs, "columns"):
        raise TypeError(f"inputs must be a path, an array or a list, got a {type(inputs).__name__}")
    if isinstance(inputs, list) and inputs and all(isinstance(item, list) for item in inputs):  # as JSON holds an array
        with suppress(ValueError):  # or they differ in size
            return [np.array(inputs)]
    numbers = hasattr(inputs, "shape") and getattr(inputs.dtype, "kind", "f") in "buif"
    return [inputs] if numbers or hasattr(inputs, "get_positions") or not isinstance(inputs, Iterable) else inputs
