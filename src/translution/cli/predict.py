"""`translution predict`."""

import json
import sys
from dataclasses import dataclass

from tyro.conf import Positional

from translution.checks import integer
from translution.cli import UsageError
from translution.data.options import TableOptions
from translution.report.text import printable
from translution.training.options import Backend


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Classify images, volumes or texts. Prints a line for each: where it is, then classes and probabilities."""

    run: Positional[str]
    """The folder that `train` wrote."""
    files: Positional[tuple[str, ...]] = ()
    """Image files, folders of them, or .npy and .npz files of one example or many. For texts: CSV or TSV files, or
    text files with one a line."""
    text: tuple[str, ...] = ()
    """Texts to classify, each in quotes."""
    top: int = 1
    """How many of the likeliest classes to give."""
    json: bool = False
    """Print a JSON object a line."""
    device: str = "auto"
    """Such as cpu, cuda or cuda:1."""
    backend: Backend = "auto"
    """The kernels that the Translution layers run on."""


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
        best, source = prediction.likeliest(options.top), prediction.source
        if options.json:
            top = [{"class": name, "probability": chance} for name, chance in best]
            print(json.dumps(source | top[0] | ({"top": top} if options.top > 1 else {})))
        else:
            place = source["file"] if "file" in source else source["text"]
            place += f"[{source['index']}]" if "index" in source else f":{source['line']}" if "line" in source else ""
            print(printable(place), *(f"{printable(name)}\t{chance:.4f}" for name, chance in best), sep="\t")
    if len(failures) == 1:
        raise failures[0]
    if failures:
        for failure in failures:
            print(printable(str(failure)), file=sys.stderr)
        raise ValueError(f"{len(failures)} files could not be classified; the lines above name them")
