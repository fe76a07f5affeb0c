"""Unlabelled files as inputs for a trained ViT."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from translution.data.description import ImageDescription, PointDescription, SequenceDescription
from translution.data.files import ending
from translution.data.mapped import MappedArray
from translution.data.npz import read_array
from translution.data.pictures import read_picture
from translution.data.pixels import check_range, conformed, decode_size, fitted, normalised
from translution.data.points import Example, example_of
from translution.data.sequences import standardised
from translution.data.sources import channels_last, layout_of
from translution.data.xyz import is_xyz, read_frames

ARRAY_ENDINGS = (".npy", ".npz")


def read_inputs(path: str | Path, description: ImageDescription | SequenceDescription) -> Tensor:
    """(examples, channels, *image_size) from an image file, or from a .npy or .npz file of one example or many."""
    return torch.cat(list(input_batches(path, description)))


def input_batches(
    path: str | Path, description: ImageDescription | SequenceDescription, batch_size: int = 64
) -> Iterator[Tensor]:
    """What `read_inputs` returns, a batch at a time."""
    name = str(path)
    if isinstance(description, SequenceDescription):
        rows = _named_rows(Path(path), description)
        while batch := list(islice(rows, batch_size)):
            yield standardised(batch, description)
        return
    if ending(path) not in ARRAY_ENDINGS:
        picture = read_picture(path, decode_size(description), deep=description.deep, version=description.version)
        check_range(name, [picture], description)
        yield _prepared(name, [picture], description)
        return
    array, layout = _stacked(name, read_array(Path(path)), description)
    for start in range(0, len(array), batch_size):
        examples = [channels_last(name, row, layout) for row in array.rows(start, min(start + batch_size, len(array)))]
        check_range(name, examples, description)
        yield _prepared(name, examples, description)


def point_examples(path: Path, description: PointDescription) -> Iterator[Example]:
    """The frames of an XYZ file, or the clouds in an array."""
    if description.elements and not is_xyz(path):
        raise ValueError(f"{path} is not an XYZ file, and the run reads atoms")
    for name, array in read_frames(path) if description.elements else _named_rows(path, description):
        yield example_of(name, array, description)


def _named_rows(path: Path, description: SequenceDescription | PointDescription) -> Iterator[tuple[str, np.ndarray]]:
    if ending(path) not in ARRAY_ENDINGS:
        raise ValueError(f"{path} is not a .npy or .npz file, and the run reads {description.kind}")
    array, layout = read_array(path), str(description.layout)
    if len(array.shape) == len(layout) - 1:
        array = replace(array, shape=(1, *array.shape))
    layout_of(str(path), array, layout)
    for index in range(len(array)):
        yield f"example {index} of {path}", channels_last("", array.rows(index, index + 1)[0], layout)


def _stacked(name: str, array: MappedArray, description: ImageDescription) -> tuple[MappedArray, str]:
    """The array with a leading axis of examples, which a single example lacks, and its layout."""
    rank, shape = len(description.image_size), array.shape
    if not rank <= len(shape) <= rank + 2:
        raise ValueError(f"{name} has shape {shape}, expected one example or a stack of them, of {rank} axes each")
    layout, counts = description.layout, (1, 3, description.channels)
    # With one axis to spare, it is that of the channels if it has their number, and else that of the examples.
    if len(shape) == rank or (len(shape) == rank + 1 and (shape[-1] in counts or shape[0] == description.channels > 1)):
        array = replace(array, shape=(1, *shape))
    if len(array.shape) == rank + 1:
        layout = "NDHW" if rank == 3 else "NHW"
    elif layout is not None and "C" not in layout:
        layout = None
    return array, layout_of(name, array, layout)


def _prepared(name: str, examples: list[np.ndarray], description: ImageDescription) -> Tensor:
    examples = [conformed(name, example, description) for example in examples]
    # An input as large as the canvas is a canvas already.
    fits = description.canvas is not None and examples[0].shape[:-1] == description.image_size
    return normalised(examples if fits else [fitted(example, description) for example in examples], description)
