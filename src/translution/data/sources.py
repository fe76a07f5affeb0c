"""Labelled examples before any preprocessing: what the readers of picture files, IDX and .npz files return."""

import hashlib
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from translution.data.mapped import MappedArray
from translution.tasks.labels import Labels

MAX_LABEL_VALUES = 2**31
SEQUENCES = "for sequences give --layout NTC or NCT, where T is the axis of steps"


class Source(Protocol):
    labels: Labels

    def read(self, index: int, at_least: int | None = None, deep: bool = True) -> np.ndarray:
        """One example as (*size, channels). For the other arguments, see `read_picture`."""

    def digest(self, version: int) -> str:
        """A hash that changes with the examples and their labels, but not with where they are kept."""


@dataclass
class ArraySource:
    array: MappedArray
    layout: str
    labels: Labels

    def read(self, index: int, at_least: int | None = None, deep: bool = True) -> np.ndarray:
        return channels_last(
            f"example {index} of {self.labels.name}", self.array.rows(index, index + 1)[0], self.layout
        )

    def digest(self, version: int) -> str:
        if version == 1:
            classes, ids = self.labels.single()
            labels = repr(classes).encode() + ids.astype("<i4").tobytes()
        else:
            labels = self.labels.digest()
        return hashlib.sha256(self.array.digest(version) + labels).hexdigest()[:16]


def array_source(name: str, examples: MappedArray, labels: MappedArray, layout: str | None) -> ArraySource:
    if len(examples) != len(labels):
        raise ValueError(f"{name} has {len(examples):,} examples but {len(labels):,} labels")
    return ArraySource(examples, layout_of(name, examples, layout), _labels(name, labels))


def layout_of(name: str, array: MappedArray, layout: str | None) -> str:
    """Names the axes of an array of examples. An axis of up to 4 entries is taken for channels."""
    shape = array.shape
    if array.dtype.kind not in "buif":
        raise ValueError(f"{name} holds values of type {array.dtype}, expected numbers")
    if layout is not None:
        if len(layout) != len(shape):
            raise ValueError(f"{name} has shape {shape}, which is not {layout}")
        return layout
    if len(shape) == 3:
        return "NHW"
    if len(shape) not in (4, 5):
        raise ValueError(
            f"{name} has shape {shape}; reshape it to (examples, [depth,] height, width[, channels]), or give "
            "--layout NT for sequences of one value a step"
        )
    first, last = shape[1] <= 4, shape[-1] <= 4
    axes = "HW" if len(shape) == 4 else "DHW"
    if first != last:
        return f"NC{axes}" if first else f"N{axes}C"
    if len(shape) == 4 and not first:
        return "NDHW"
    raise ValueError(f"{name} has shape {shape}, which could be NC{axes} or N{axes}C; say which with --layout")


def channels_last(name: str, example: np.ndarray, layout: str) -> np.ndarray:
    if "H" in layout and example.dtype.kind == "f" and not np.isfinite(example).all():
        raise ValueError(f"{name} holds NaN or infinity" + f"; {SEQUENCES}" * (layout == "NHW"))
    if "C" not in layout:
        return example[..., None]
    return np.moveaxis(example, 0, -1) if layout[1] == "C" else example


def _labels(name: str, array: MappedArray) -> Labels:
    if len(array.shape) > 2 or array.dtype.kind not in "buifUS":
        raise ValueError(
            f"{name} has {array.dtype} labels of shape {array.shape}, expected a class or a row of numbers for each "
            "example; segmentation is not offered"
        )
    if math.prod(array.shape) > MAX_LABEL_VALUES:
        raise ValueError(f"{name} has labels of shape {array.shape}, past the limit of {MAX_LABEL_VALUES:,} values")
    values = array.rows(0, len(array)).reshape(len(array), -1)
    if values.dtype.kind not in "US":
        return Labels(name, values)
    found, ids = np.unique(values, return_inverse=True)
    words = (word.decode(errors="backslashreplace") if isinstance(word, bytes) else word for word in found.tolist())
    return Labels(name, ids.reshape(values.shape), tuple(words))
