"""`translution export`."""

from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from translution.display import printable


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write a run as one ONNX file for other runtimes, or a language model as a folder for Hugging Face's tools."""

    run: Positional[str]
    """The folder that `train` wrote."""
    format: Literal["onnx", "transformers"] = "onnx"
    """onnx holds the run's scaling, a free batch axis, and the names of its classes. transformers holds the config,
    weights, tokenizer and a model card."""
    out: str | None = None
    """The file or folder to write. Unset: RUN/model.onnx, or RUN/transformers."""


def run(options: Options) -> None:
    from translution.inference.exporting import export

    onnx = options.format == "onnx"
    out = options.out or f"{options.run}/{'model.onnx' if onnx else 'transformers'}"
    takes = export(options.run, out, format=options.format)["input"]
    which = "agrees with PyTorch at two batch sizes" if onnx else "transformers opens after `import translution.hf`"
    print(f"Wrote {printable(out)}, which {which}. It takes {takes}.")
