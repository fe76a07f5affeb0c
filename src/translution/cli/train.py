"""`translution train`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from translution.cli import parsing
from translution.display import printable
from translution.training.options import TrainOptions
from translution.training.presets import inherited

_START_AND_EXIT = 1.0  # seconds of Python's own


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Train a model on text, translations, images, volumes, sequences or molecules. The data decides the task."""

    data: Positional[str]
    """Class folders of images, IDX files, 'mnist', an .npz file, text files, a CSV, TSV, JSONL or Parquet table
    of texts or image files with labels, XYZ files, or train.bin and val.bin."""
    out: str
    """The folder for the run."""


def parse(args: Sequence[str]) -> Options:
    """Reads the flags twice: to learn the preset and any run to resume, and then over the defaults they bring."""
    given = parsing.parse(Options, "train", args, sizes=True)
    defaults = inherited(given, given.out)
    return parsing.parse(Options, "train", args, default=given.updated(**defaults), sizes=True) if defaults else given


def run(options: Options, began: float) -> None:
    """--time counts from `began`, by `time.monotonic`, which is before plugins and PyTorch are imported."""
    from translution.tasks.metrics import describe
    from translution.training.loop import fit
    from translution.training.world import is_first

    metrics = fit(options.data, options.out, options, began - _START_AND_EXIT)
    if is_first():
        print(f"validation {describe(metrics)}; the run is in {printable(shlex.quote(options.out))}")
