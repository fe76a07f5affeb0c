"""`translution predict`."""

import json
import sys
from dataclasses import dataclass

from tyro.conf import Positional

from translution.checks import whole
from translution.cli import UsageError
from translution.training.options import Backend


@dataclass(frozen=True, kw_only=True)
class Options:
    """Classify images or volumes. Prints a line for each: its file, then classes and probabilities, between tabs."""

    run: Positional[str]
    """The folder that `train` wrote."""
    files: Positional[tuple[str, ...]]
    """Image files, folders of them, or .npy and .npz files of one example or many."""
    top: int = 1
    """How many of the likeliest classes to give."""
    json: bool = False
    """Print a JSON object a line."""
    device: str = "auto"
    """Such as cpu, cuda or cuda:1."""
    backend: Backend = "auto"
    """The kernels that the Translution layers run on."""


def run(options: Options) -> None:
    whole("top", options.top)
    if not options.files:
        raise UsageError("no files to classify; expected `translution predict RUN FILE...`")

    from translution.training.inference import predict

    failures: list[Exception] = []
    found = predict(options.run, options.files, device=options.device, backend=options.backend, on_bad=failures.append)
    for prediction in found:
        best = prediction.likeliest(options.top)
        if options.json:
            place = {"file": prediction.file} | ({} if prediction.index is None else {"index": prediction.index})
            top = [{"class": name, "probability": chance} for name, chance in best]
            print(json.dumps(place | top[0] | ({"top": top} if options.top > 1 else {})))
        else:
            place_text = prediction.file + ("" if prediction.index is None else f"[{prediction.index}]")
            print(_cell(place_text), *(f"{_cell(name)}\t{chance:.4f}" for name, chance in best), sep="\t")
    if len(failures) == 1:
        raise failures[0]
    if failures:
        for failure in failures:
            print(_cell(str(failure)), file=sys.stderr)
        raise ValueError(f"{len(failures)} files could not be classified; the lines above name them")


def _cell(text: str) -> str:
    """A name as one cell of a line: tabs, line breaks and terminal escapes in it are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
