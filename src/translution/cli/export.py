"""`translution export`."""

from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from translution.display import printable


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write a run as one file for other runtimes, and check that against PyTorch."""

    run: Positional[str]
    """The folder that `train` wrote."""
    format: Literal["onnx"] = "onnx"
    """onnx holds the run's scaling, a free batch axis, and the names of its classes."""
    out: str | None = None
    """The file to write. Unset: RUN/model.onnx."""


def run(options: Options) -> None:
    from translution.inference.exporting import export

    out = options.out or f"{options.run}/model.onnx"
    metadata = export(options.run, out, format=options.format)
    print(f"Wrote {printable(out)}, which agrees with PyTorch at two batch sizes. It takes {metadata['input']}.")
