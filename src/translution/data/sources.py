"""Labelled images before any preprocessing: what the readers of folders, IDX and .npz files return."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from translution.data.mapped import MappedArray

MAX_CLASSES = 100_000


class Source(Protocol):
    name: str  # for messages
    classes: tuple[str, ...]
    labels: np.ndarray  # indices into `classes`

    def read(self, index: int, at_least: int | None = None) -> np.ndarray:
        """One example as (*size, channels). A large one may come back reduced, to no less than `at_least` a side."""

    def digest(self) -> str:
        """A hash that changes with the examples and their labels, but not with where they are kept."""


@dataclass
class ArraySource:
    name: str
    images: MappedArray
    layout: str
    classes: tuple[str, ...]
    labels: np.ndarray

    def read(self, index: int, at_least: int | None = None) -> np.ndarray:
        return channels_last(f"example {index} of {self.name}", self.images.rows(index, index + 1)[0], self.layout)

    def digest(self) -> str:
        labels = repr(self.classes).encode() + self.labels.astype("<i4").tobytes()
        return hashlib.sha256(self.images.digest() + labels).hexdigest()[:16]


def array_source(name: str, images: MappedArray, labels: MappedArray, layout: str | None) -> ArraySource:
    if len(images) != len(labels):
        raise ValueError(f"{name} has {len(images):,} examples but {len(labels):,} labels")
    return ArraySource(name, images, layout_of(name, images, layout), *_classes(name, labels))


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
        raise ValueError(f"{name} has shape {shape}; reshape it to (examples, [depth,] height, width[, channels])")
    first, last = shape[1] <= 4, shape[-1] <= 4
    axes = "HW" if len(shape) == 4 else "DHW"
    if first != last:
        return f"NC{axes}" if first else f"N{axes}C"
    if len(shape) == 4 and not first:
        return "NDHW"
    raise ValueError(f"{name} has shape {shape}, which could be NC{axes} or N{axes}C; say which with --layout")


def channels_last(name: str, example: np.ndarray, layout: str) -> np.ndarray:
    if example.dtype.kind == "f" and not np.isfinite(example).all():
        raise ValueError(f"{name} holds NaN or infinity")
    if "C" not in layout:
        return example[..., None]
    return np.moveaxis(example, 0, -1) if layout[1] == "C" else example


def _classes(name: str, array: MappedArray) -> tuple[tuple[str, ...], np.ndarray]:
    if len(array.shape) > 2 or array.dtype.kind not in "buifUS":
        raise ValueError(f"{name} has {array.dtype} labels of shape {array.shape}, expected one class per example")
    values = array.rows(0, len(array)).reshape(len(array), -1)
    if values.shape[1] > 1:
        if values.dtype.kind in "US" or not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
            raise ValueError(f"{name} has {values.shape[1]} labels per example, expected one class or one-hot rows")
        values = values.argmax(1)
    if values.dtype.kind == "f" and not (integral := np.isfinite(values) & (values == np.round(values))).all():
        raise ValueError(f"{name} has the label {values[~integral][0]}, expected whole numbers or names")
    found, labels = np.unique(values.ravel(), return_inverse=True)
    if len(found) > MAX_CLASSES:
        raise ValueError(f"{name} has {len(found):,} classes, past the limit of {MAX_CLASSES:,}")
    if found.dtype.kind == "S":
        return tuple(value.decode(errors="backslashreplace") for value in found), labels
    return tuple(str(value if found.dtype.kind == "U" else int(value)) for value in found), labels
