"""Labelled images or volumes as examples for a classifier."""

import hashlib
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from translution.data.classes import class_ids, held_out, require_two
from translution.data.description import Cut, ImageDescription
from translution.data.options import DataOptions
from translution.data.pixels import check_range, conformed, decode_size, fitted, normalised
from translution.data.sources import Source

_LARGEST_DEFAULT = 224
_SAMPLED = 128


class ImageSplit:
    def __init__(self, source: Source, description: ImageDescription, members: np.ndarray | None = None) -> None:
        """Takes the examples `members` of a source, or all. Class ids are the description's, whatever it lacks."""
        ids = class_ids(source.name, source.classes, description.classes)
        self.source, self.description, self.name = source, description, source.name
        self.members = np.arange(len(source.labels)) if members is None else members
        self.labels = ids[source.labels[self.members]]

    def __len__(self) -> int:
        return len(self.members)

    def size(self) -> str:
        return f"{len(self):,} {'images' if len(self.description.image_size) == 2 else 'volumes'}"

    def digest(self) -> str:
        return hashlib.sha256(self.source.digest().encode() + self.members.astype("<i8").tobytes()).hexdigest()[:16]

    def read(self, index: int) -> np.ndarray:
        """One example at its own size, with the description's channels."""
        example = self.source.read(int(self.members[index]), decode_size(self.description))
        return conformed(self.name, example, self.description)

    def examples(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Inputs (examples, channels, *image_size) and class ids (examples,), the same at every call."""
        rows = np.array(indices, np.int64)
        places = self._places[rows] if self.description.canvas == "dynamic" else None
        examples = [fitted(self.read(row), self.description) for row in rows]
        return normalised(examples, self.description, places), torch.from_numpy(self.labels[rows])

    @cached_property
    def _places(self) -> np.ndarray:
        # RandomState, here and in `held_out`, because NumPy promises never to change its stream.
        return np.random.RandomState(0).random_sample((len(self), len(self.description.image_size)))

    def check(self) -> None:
        """Raises now if the examples are of another rank, depth or range than the description's."""
        if self.read(0).dtype != np.uint8:
            peaks = [self.source.read(index).max(keepdims=True) for index in _spread(len(self))]
            check_range(self.name, peaks, self.description)

    def cut(self, cut: Cut) -> tuple["ImageSplit", "ImageSplit"]:
        chosen = held_out(self.name, self.labels, cut)
        train, val = (ImageSplit(self.source, self.description, self.members[part]) for part in (~chosen, chosen))
        return train, val


def describe_images(source: Source, options: DataOptions) -> ImageDescription:
    """Settles what the options leave open, from a sample of the training examples."""
    require_two(source.name, source.classes)
    sample = _spread(len(source.labels))
    shapes, peak = [], 0.0
    for index in sample:
        example = source.read(index, 2 * _LARGEST_DEFAULT)
        shapes.append(example.shape)
        peak = max(peak, 255 if example.dtype == np.uint8 else float(np.abs(example.astype(np.float32)).max()))
    own = _own_size([shape[:-1] for shape in shapes])
    size = options.image_size or tuple(3 * side if options.canvas else side for side in own)
    if len(size) not in (1, len(own)):
        raise ValueError(f"image_size {size} has {len(size)} axes, but the examples in {source.name} have {len(own)}")
    size = size * len(own) if len(size) == 1 else size
    channels = options.channels or max(shape[-1] for shape in shapes)
    description = ImageDescription(
        classes=source.classes,
        image_size=size,
        object_size=own if options.canvas else size,
        channels=channels,
        mean=(0.0,) * channels,
        std=(1.0,) * channels,
        white=1.0 if 0.1 < peak <= 1 or peak == 0 else 255.0 if 128 <= peak <= 255 else _rounded(peak),
        canvas=options.canvas,
        center_crop=options.center_crop,
        layout=options.layout,
        skip_bad=options.skip_bad,
    )
    if options.canvas:  # black stays 0
        return description
    split, moments = ImageSplit(source, description), np.zeros((2, channels))
    for index in sample:
        values = split.examples([index])[0].numpy().reshape(channels, -1).astype(np.float64)
        moments += np.stack([values.mean(1), np.square(values).mean(1)]) / len(sample)
    std = np.sqrt((moments[1] - moments[0] ** 2).clip(0))
    return replace(
        description,
        mean=tuple(map(_rounded, moments[0])),
        std=tuple(_rounded(value) if value > 1e-6 else 1.0 for value in std),
    )


def _own_size(sizes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if len(set(sizes)) == 1 and (len(sizes[0]) == 3 or max(sizes[0]) <= _LARGEST_DEFAULT):
        return sizes[0]
    side = statistics.median(min(size) for size in sizes)
    return (min(_LARGEST_DEFAULT, 16 * max(1, round(side / 16))),) * 2


def _spread(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _SAMPLED)).round().astype(int).tolist()


def _rounded(value: float) -> float:
    """Four digits, so that machines which sum in another order agree on a description."""
    return float(f"{value:.4g}")
