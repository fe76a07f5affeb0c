"""What sequences and point clouds share: rows of channels in an array, which NaN pads at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from translution.data.arrays.idx import IDX
from translution.data.arrays.npz import NPZ, is_array, read_array
from translution.data.arrays.source import ArraySource, as_array, blocks_of, channels_last, layout_of
from translution.data.files import Reading
from translution.data.labelled import Input, Labelled, LabelledSplit

_SAMPLED = 2048


@dataclass(frozen=True, kw_only=True)
class Padded(Labelled):
    readers = (NPZ, IDX)
    layouts: ClassVar[tuple[str, ...]]
    unit: ClassVar[str]  # what a row is

    layout: str
    mean: tuple[float, ...]  # of each channel that is standardised
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.layout not in self.layouts or len(self.mean) != len(self.std) or min(self.std, default=1) <= 0:
            raise ValueError(f"expected a layout such as {self.layouts[-1]}, and a positive std for each mean")

    @classmethod
    def takes(cls, source: Any) -> bool:
        return isinstance(source, ArraySource) and source.layout in cls.layouts

    @classmethod
    def unpadded(cls, name: str, example: np.ndarray, channels: int | None = None) -> np.ndarray:
        """The rows before the padding, in float64."""
        if channels not in (None, example.shape[1]):
            raise ValueError(f"{name} has {example.shape[1]} channels, expected {channels}; check --layout")
        values = example.astype(np.float64)
        if not len(present := np.flatnonzero(~np.isnan(values).all(1))):
            raise ValueError(f"{name} holds only NaN")
        rows = values[: present[-1] + 1]
        if not (finite := np.isfinite(rows)).all():
            row, channel = np.argwhere(~finite)[0]
            raise ValueError(
                f"{name} holds {rows[row, channel]} at {cls.unit} {row}, channel {channel}, but NaN may only pad the "
                "end of every channel; fill the gap, or check --layout"
            )
        return rows

    @classmethod
    def sampled(cls, split: LabelledSplit, most: int = _SAMPLED) -> Iterator[np.ndarray]:
        return (cls.unpadded(split.source.where(index), split.source.read(index)) for index in split.sample(most))

    @classmethod
    def moments(cls, split: LabelledSplit) -> tuple[Sequence[float], Sequence[float]]:
        """Each channel's mean and deviation over a sample. A constant channel's deviation is 1."""
        count, mean, squares = 0, np.zeros(1), np.zeros(1)
        for rows in cls.sampled(split):  # Chan's update, which a large mean cannot upset
            shift, count = rows.mean(0) - mean, count + len(rows)
            squares = squares + len(rows) * (rows.var(0) + shift**2 * (count - len(rows)) / count)
            mean = mean + shift * len(rows) / count
        std = np.sqrt(squares / count)
        return tuple(mean.tolist()), tuple(np.where(std > 1e-14 * np.abs(mean), std, 1).tolist())

    def is_input(self, name: str) -> bool:
        return is_array(name)

    def inputs_in(self, file: Path, reading: Reading) -> Iterator[Input]:
        if not is_array(file.name):
            raise ValueError(f"{file} is not a .npy or .npz file, and the run reads {self.holds}")
        for index, example in enumerate(self._examples(str(file), read_array(file))):
            yield {"file": str(file), "index": index}, example

    def inputs_of(self, name: str, value: Any) -> Iterator[Input]:
        return (({}, example) for example in self._examples(name, as_array(name, value)))

    def _examples(self, name: str, array: Any) -> Iterator[Any]:
        blocks = blocks_of(array, single=len(array.shape) == len(self.layout) - 1)
        rows = (row for block in blocks for row in channels_last(block, layout_of(name, block, self.layout)))
        return (self.prepare(f"example {index} of {name}", row) for index, row in enumerate(rows))
