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
    """Answer for new examples. Prints a line for each: where it is, then its classes or values; or its translation."""

    run: Positional[str]
    """The folder that `train` wrote."""
    files: Positional[tuple[str, ...]] = ()
    """Image files, folders or tables of them, XYZ files, or .npy and .npz files of one example or many. For texts:
    tables, or text files with one a line."""
    text: tuple[str, ...] = ()
    """Texts to classify or translate, each in quotes."""
    top: int = 1
    """How many of the likeliest classes to give. A multi-label run gives all those above one half."""
    out: Path | None = None
    """A folder for a segmenter's masks: a PNG for each input, at its size and in the form of the training masks."""
    beams: int | None = None
    """For translation: the hypotheses that the search keeps. 1 is greedy. Unset: 5."""
    length_penalty: float | None = None
    """For translation: a hypothesis' log-probability is divided by its length to this power. Unset: 1."""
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
    decoding = {"beams": options.beams, "length_penalty": options.length_penalty}
    for answer in predictor.stream(
        [*options.text, *map(Path, options.files)], table, options.top, notes, options.out, **decoding
    ):
        if isinstance(answer, Exception):
            failures.append(answer)
        else:
            answer = {key: value for key, value in answer.items() if key != "mask" or options.out}
            if options.json:
                print(json.dumps(answer))
            elif "output" in answer:  # alone on its line, as tools for translation expect
                print(printable(answer["output"]))
                notes += [f"The text or the translation of {_place(answer)} was cut."] * ("truncated" in answer)
            else:
                print(_line(answer, predictor.kind.task.cells(answer, options.top)))
    for line in [*notes, *map(str, failures if len(failures) > 1 else ())]:
        print(printable(line), file=sys.stderr)
    if failures:
        raise (
            failures[0]
            if len(failures) == 1
            else ValueError(f"{len(failures):,} inputs have no answer; the lines above name them")
        )


def _place(answer: dict[str, Any]) -> str:
    within = f"[{answer['index']}]" if "index" in answer else f":{answer['line']}" if "line" in answer else ""
    return (answer.get("file") or answer["text"]) + within


def _line(answer: dict[str, Any], cells: list[tuple[str, str]]) -> str:
    values = [f"{inert(name)}\t{value}" for name, value in cells]
    masks = [inert(answer["mask"])] if "mask" in answer else []
    return "\t".join([inert(_place(answer)), *masks, *values, *["truncated"] * ("truncated" in answer)])
