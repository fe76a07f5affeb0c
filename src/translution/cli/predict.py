"""`translution predict`."""

import json
import math
import sys
from dataclasses import dataclass
from typing import Any

from tyro.conf import Positional

from translution.checks import integer
from translution.cli import UsageError
from translution.data.options import TableOptions
from translution.report.text import inert, printable
from translution.training.options import Backend


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Label new examples. Prints a line for each: where it is, then classes and probabilities, or targets' values."""

    run: Positional[str]
    """The folder that `train` wrote."""
    files: Positional[tuple[str, ...]] = ()
    """Image files, folders or tables of them, XYZ files, or .npy and .npz files of one example or many. For texts:
    CSV, TSV or JSONL files, or text files with one a line."""
    text: tuple[str, ...] = ()
    """Texts to classify, each in quotes."""
    top: int = 1
    """How many of the likeliest classes to give. A multi-label run gives all those above one half."""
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

    from translution.training.inference import predict

    failures: list[Exception] = []
    found = predict(
        options.run,
        options.files,
        texts=options.text,
        table=options.table(),
        device=options.device,
        backend=options.backend,
        on_bad=failures.append,
    )
    for prediction in found:
        source, (pairs, fields) = prediction.source, _answer(prediction, options.top)
        if options.json:
            print(json.dumps(source | fields))
        else:
            place = source["file"] if "file" in source else source["text"]
            place += f"[{source['index']}]" if "index" in source else f":{source['line']}" if "line" in source else ""
            print(inert(place), *(f"{inert(name)}\t{value}" for name, value in pairs), sep="\t")
    if len(failures) == 1:
        raise failures[0]
    if failures:
        for failure in failures:
            print(printable(str(failure)), file=sys.stderr)
        raise ValueError(f"{len(failures)} files could not be classified; the lines above name them")


def _answer(prediction: Any, top: int) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    """The names and values for a line of text, and the fields for a JSON object."""
    task = prediction.task
    values = dict(zip(task.outputs, prediction.values.tolist(), strict=True))
    if task.name == "regression":
        digits = [max(0, 4 - math.floor(math.log10(std))) for std in task.target_std]
        pairs = [(name, f"{value:.{count}f}") for (name, value), count in zip(values.items(), digits, strict=True)]
        forces = {} if prediction.forces is None else {"forces": prediction.forces.tolist()}
        return pairs, ({"value": values[task.outputs[0]]} if len(values) == 1 else {}) | {"values": values} | forces
    if task.name == "multilabel":
        present = prediction.likeliest(sum(value > 0.5 for value in values.values()))
        best = prediction.likeliest(top) if top > max(1, len(present)) else present
        fields = {"classes": [name for name, _ in present], "probabilities": values}
    else:
        best = prediction.likeliest(top)
        listed = [{"class": name, "probability": chance} for name, chance in best]
        fields = listed[0] | ({"top": listed} if top > 1 else {})
    return [(name, f"{chance:.4f}") for name, chance in best], fields
