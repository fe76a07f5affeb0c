"""translution inspect"""

from dataclasses import dataclass
from pathlib import Path

import tyro


@dataclass(frozen=True)
class Options:
    """Draws a run's loss curves, its attention or its mask over an input, and what its tables hold by offset."""

    run: tyro.conf.Positional[Path]
    """A folder written by `translution train`, finished or not."""
    input: Path | None = None
    """An image, a .npy or .npz array, or a text file. Unset: a blank image, or a sample of the model's own text."""
    prompt: str | None = None
    """Text to attend over, instead of a file."""
    out: Path | None = None
    """The folder for the pictures. Unset: RUN/inspect."""


def run(options: Options) -> None:
    from translution.report.inspection import inspect_run

    folder = options.run.expanduser()
    out = (options.out or folder / "inspect").expanduser()
    for line in inspect_run(folder, out, file=options.input and options.input.expanduser(), prompt=options.prompt):
        print(line)
