"""An array of examples with their labels, and the names of its axes."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from translution.data.cache import remembered
from translution.data.cut import array_key
from translution.data.files import Reading
from translution.data.labelled import Source
from translution.data.mapped import MappedArray
from translution.tasks.labels import Labels

MAX_LABEL_VALUES = 2**31
SEQUENCES = "for sequences give --layout NTC or NCT, where T is the axis of steps"


@dataclass
class ArraySource(Source):
    array: MappedArray
    layout: str
    labels: Labels

    def read(self, index: int) -> np.ndarray:
        """(*size, channels)."""
        return channels_last(self.array.rows(index, index + 1), self.layout)[0]

    def keys(self) -> np.ndarray:
        def compute() -> bytes:
            rows = (row for block in self.array.blocks() for row in channels_last(block, self.layout))
            return np.fromiter(map(array_key, rows), "<u8", len(self.array)).tobytes()

        return np.frombuffer(remembered([self.array.path], ("keys", self.array.offset, self.layout), compute), "<u8")

    def digest(self) -> bytes:
        return hashlib.sha256(self.array.digest() + self.labels.digest()).hexdigest()[:16].encode()


def array_source(name: str, examples: MappedArray, labels: MappedArray, reading: Reading) -> ArraySource:
    if len(examples) != len(labels):
        raise ValueError(f"{name} has {len(examples):,} examples but {len(labels):,} labels")
    usual = reading.settled.get("layout") or ""
    layout = reading.options.layout or (usual if len(usual) == len(examples.shape) else None)
    return ArraySource(examples, layout_of(name, examples, layout), _labels(name, labels))


def layout_of(name: str, array: Any, layout: str | None) -> str:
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


def channels_last(examples: np.ndarray, layout: str) -> np.ndarray:
    if "C" not in layout:
        return examples[..., None]
    return np.moveaxis(examples, 1, -1) if layout[1] == "C" else examples


def as_array(name: str, value: Any) -> np.ndarray:
    """An array, a tensor or nested lists of numbers."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    if (array := np.asarray(value)).dtype.kind not in "buif" or not array.size:
        raise ValueError(f"{name} is a {type(value).__name__}, expected a path or an array of numbers")
    return array


def blocks_of(array: MappedArray | np.ndarray, *, single: bool) -> Iterator[np.ndarray]:
    """Stacks of examples, from an array of many or of a `single` one."""
    if isinstance(array, MappedArray):
        return iter([array.rows(0, len(array))[None]]) if single else array.blocks()
    return iter([array[None] if single else array])


def _labels(name: str, array: MappedArray) -> Labels:
    if len(array.shape) > 2 or array.dtype.kind not in "buifUS":
        raise ValueError(
            f"{name} has {array.dtype} labels of shape {array.shape}, expected a class or a row of numbers for each "
            "example; masks go in a folder, as picture files"
        )
    if math.prod(array.shape) > MAX_LABEL_VALUES:
        raise ValueError(f"{name} has labels of shape {array.shape}, past the limit of {MAX_LABEL_VALUES:,} values")
    values = array.rows(0, len(array)).reshape(len(array), -1)
    if values.dtype.kind not in "US":
        return Labels(name, values)
    found, ids = np.unique(values, return_inverse=True)
    words = (word.decode(errors="backslashreplace") if isinstance(word, bytes) else word for word in found.tolist())
    return Labels(name, ids.reshape(values.shape), tuple(words))
