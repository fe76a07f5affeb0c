"""`translution predict`."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from translution.checks import integer
from translution.cli import UsageError
from translution.data.options import TABLE_FLAGS, TableOptions
from translution.display import inert, printable
from translution.training.options import Backend


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Label new examples. Prints a line for each: where it is, then classes and probabilities, or targets' values."""

    run: Positional[str]
    """The folder that `train` wrote."""
    files: Positional[tuple[str, ...]] = ()
    """Image files, folders or tables of them, XYZ files, or .npy and .npz files of one example or many. For texts:
    tables, or text files with one a line."""
    text: tuple[str, ...] = ()
    """Texts to classify, each in quotes."""
    top: int = 1
    """How many of the likeliest classes to give. A multi-label run gives all those above one half."""
    out: Path | None = None
    """A folder for a segmenter's masks: a PNG for each input, at its size and in the form of the training masks."""
    json: bool = False
    """Print a JSON object a line."""
    device: str = "auto"
    """Such as cpu, cuda or cuda:1."""
    backend: Backend = "auto"
    """The backend of the Translution layers."""


def run(options: Options) -> None:
    integer("top", options.top)
    if not options.files and not options.text:
        raise UsageError("no files to classify; expected `translution predict RUN FILE...`, or --text")

    from translution.inference.prediction import Predictor

    predictor, notes, failures = Predictor(options.run, device=options.device, backend=options.backend), list[str](), []
    if options.text and predictor.kind.is_path(options.text[0]):
        raise ValueError(f"{options.run} reads {predictor.kind.holds}, so it takes no --text")
    table = TableOptions(**{name: getattr(options, name) for name in TABLE_FLAGS})
    for answer in predictor.stream([*options.text, *map(Path, options.files)], table, options.top, notes, options.out):
        if isinstance(answer, Exception):
            failures.append(answer)
        else:
            answer = {key: value for key, value in answer.items() if key != "mask" or options.out}
            print(json.dumps(answer) if options.json else _line(answer, predictor.kind.task.cells(answer, options.top)))
    for line in [*notes, *map(str, failures if len(failures) > 1 else ())]:
        print(printable(line), file=sys.stderr)
    if failures:
        raise (
            failures[0]
            if len(failures) == 1
            else ValueError(f"{len(failures):,} inputs have no answer; the lines above name them")
        )


def _line(answer: dict[str, Any], cells: list[tuple[str, str]]) -> str:
    place = answer.get("file") or answer["text"]
    place += f"[{answer['index']}]" if "index" in answer else f":{answer['line']}" if "line" in answer else ""
    values = [f"{inert(name)}\t{value}" for name, value in cells]
    masks = [inert(answer["mask"])] if "mask" in answer else []
    return "\t".join([inert(place), *masks, *values, *["truncated"] * ("truncated" in answer)])
