"""`translution evaluate`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tyro.conf import Positional

from translution.cli import parsing
from translution.data.options import Canvas, TableOptions
from translution.display import printable
from translution.training.options import Backend, Precision


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Score a run: the loss and the task's metrics, beside a trivial baseline."""

    run: Positional[str]
    """The folder that `train` wrote, or its subfolder `last`."""
    data: Positional[str]
    """The run's data, or other data of its kind."""
    split: str | None = None
    """train, val or test. Unset: the validation split, or all of data that is new to the run."""
    json: bool = False
    """Print one JSON object."""
    canvas: Canvas | None = None
    """Place the images otherwise than in training."""
    image_size: tuple[int, ...] | None = None
    """Another input size, such as 112 or 84x168. With a canvas, the canvas's size."""
    context: int | None = None
    """Another length for the windows of text."""
    resize: bool = False
    """Adapt the model's tables and positions to that size or context."""
    beams: int | None = None
    """For translation: the hypotheses that the search keeps. 1 is greedy. Unset: 5."""
    length_penalty: float | None = None
    """For translation: a hypothesis' log-probability is divided by its length to this power. Unset: 1."""
    examples: int | None = None
    """Score this many examples, drawn from a fixed seed. Unset: all."""
    batch_size: int | None = None
    """Examples at once on each process. Unset: 64 images, or 4,096 tokens."""
    skip_bad: bool = False
    """Leave out files that cannot be read, and count them."""
    precision: Precision = "float32"
    """bfloat16 turns autocast on."""
    device: str = "auto"
    """Such as cpu, cuda or cuda:1."""
    backend: Backend = "auto"
    """The backend of the Translution layers."""


def parse(args: Sequence[str]) -> Options:
    return parsing.parse(Options, "evaluate", args, sizes=True)


def run(options: Options) -> None:
    from translution.inference.evaluation import evaluate
    from translution.tasks.metrics import describe, tables
    from translution.training.world import is_first

    keywords = asdict(options)
    del keywords["json"]
    metrics = evaluate(**keywords, note=lambda line: print(printable(line), file=sys.stderr))
    if is_first():
        print(json.dumps(metrics) if options.json else describe(metrics), flush=True)
        for table in () if options.json else tables(metrics):
            print(table, file=sys.stderr)
