"""A run as one ONNX file, with its preprocessing inside. `hf/exporting.py` has the other format."""

import json
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from translution import __version__, memory
from translution.atomic import replacing
from translution.checks import one_of
from translution.data.kind import Graph
from translution.extras import require
from translution.formats import Format
from translution.runs.opening import open_run

FORMAT = Format("translution-onnx")
FORMATS = ("onnx", "transformers")
MAX_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph
TOLERANCE = 1e-3  # of the largest output of the model itself

_CPU = torch.device("cpu")


class _Whole(nn.Module):
    """From values in the user's units to the task's own outputs."""

    def __init__(self, model: nn.Module, kind: Any) -> None:
        super().__init__()
        self.model, self.kind = model, kind

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.kind.outputs(self.model, self.kind.from_graph(inputs), torch.empty(0), _CPU)[0]
        return tuple(self.kind.task.exported(outputs).values())


def export(run: str | os.PathLike[str], out: str | os.PathLike[str], *, format: str = "onnx") -> dict[str, str]:
    """Writes a run for other tools. Returns metadata, whose "input" says what the exported model takes.

    "onnx" is one file, written once it agrees with PyTorch at two batch sizes. Its batch axis is free, and the run's
    scaling is inside. "transformers" is a folder for a language model, which `import translution.hf` makes known.

    Raises:
        ValueError: for a model that the format cannot hold, such as one of points, or if the file does not agree.
        MemoryError: for the paper's layers on thousands of tokens, since the file computes a vector for each pair.
        FileExistsError: if that would replace anything but an .onnx file or an earlier export.

    Example:
        classes = export("runs/photos", "photos.onnx")["classes"]  # needs a trained run
    """
    one_of("format", format, FORMATS)
    if format == "transformers":
        return import_module("translution.hf.exporting").export_folder(run, Path(out).expanduser())
    path, runtime = Path(out).expanduser(), require("onnxruntime", "onnx")
    require("onnxscript", "onnx")
    if path.is_dir() or (path.exists() and path.suffix.lower() != ".onnx"):
        raise FileExistsError(f"{path} exists and is no .onnx file; choose another --out")
    model, kind = open_run(run, device=_CPU)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        graph: Graph = kind.graph()
    if (size := sum(parameter.nbytes for parameter in model.parameters())) > MAX_BYTES:
        raise ValueError(f"{run} has {size:,} bytes of weights, past the limit of {MAX_BYTES:,} for one ONNX file")
    # The file holds a vector for each pair of tokens where a layer has tables, and its check about ten of those.
    widths = [table.shape[-1] for name, table in model.named_parameters() if name.endswith("_table")]
    pairs = len(graph.example) * math.prod(model.config.grid) ** 2
    memory.require(40 * pairs * max(widths, default=0), _CPU, "the pairs of this export", "fewer tokens or depthwise")
    whole, width = _Whole(model, kind).eval(), max(1, len(kind.task.outputs))
    names = [*kind.task.exported(torch.zeros(1, width))]
    with _quietly():
        program: Any = torch.onnx.export(
            whole,
            (graph.example[:2].clone(),),
            input_names=[graph.name],
            output_names=names,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    metadata = {**FORMAT.header(), **graph.metadata, "translution": __version__}
    metadata |= {"task": kind.task.name, "input": graph.meaning}
    if kind.task.outputs:
        metadata["targets" if "values" in names else "classes"] = json.dumps(kind.task.outputs)
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    content = program.model_proto.SerializeToString()
    _check(run, whole, graph, runtime.InferenceSession(content, providers=["CPUExecutionProvider"]))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write_bytes(content)
    return metadata


@torch.no_grad()
def _check(run: object, whole: _Whole, graph: Graph, session: Any) -> None:
    """At batch sizes that the export did not see."""
    for inputs in (graph.example[:1], graph.example):
        for expected, found in zip(whole(inputs), session.run(None, {graph.name: inputs.numpy()}), strict=True):
            scale = max(expected.abs().max().item(), 1e-30)
            if found.shape != expected.shape or not abs(found - expected.numpy()).max() <= TOLERANCE * scale:
                raise ValueError(
                    f"the export of {run} differs from PyTorch on {len(inputs)} inputs, so it was not written"
                )


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        with warnings.catch_warnings(action="ignore"):
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"ONNX cannot express this model: {cause}") from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
