"""Labelled images or volumes as examples for a ViT."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
from torch import Tensor

from translution.data.description import ImageDescription
from translution.data.files import Reading
from translution.data.options import DataOptions
from translution.data.picture_files import SCREENED_FILES, PictureFiles
from translution.data.pictures import DEEP
from translution.data.pixels import centre_box, check_range, conformed, decode_size, fitted, normalised
from translution.data.sources import SEQUENCES, ArraySource, Source
from translution.data.split import SourceSplit, spread
from translution.layers.spec import format_value
from translution.tasks.base import LabelledTask

_LARGEST_DEFAULT = 224
_SAMPLED = 128
_LEAST_KEPT = 0.25  # of an example, by the default crop

Size = tuple[int, ...]


class ImageSplit(SourceSplit):
    description: ImageDescription

    def size(self) -> str:
        return f"{len(self):,} {'images' if len(self.description.image_size) == 2 else 'volumes'}"

    def read(self, index: int) -> np.ndarray:
        """One example at its own size, with the description's channels."""
        example = self.source.read(int(self.members[index]), decode_size(self.description), self.description.deep)
        return conformed(self.name, example, self.description)

    def inputs(self, rows: np.ndarray) -> Tensor:
        """(examples, channels, *image_size)."""
        moved = self.description.canvas == "dynamic"
        places = _places(len(self), len(self.description.image_size))[rows] if moved else None
        return normalised([fitted(self.read(row), self.description) for row in rows], self.description, places)

    def check(self) -> None:
        """Raises now if the examples are of another rank, depth or range than the description's."""
        if self.read(0).dtype != np.uint8:
            peaks = [self.source.read(index).max(keepdims=True) for index in spread(len(self), _SAMPLED)]
            check_range(self.name, peaks, self.description)


@lru_cache(maxsize=4)
def _places(count: int, axes: int) -> np.ndarray:
    # RandomState, here and in `held_out`, because NumPy promises never to change its stream.
    return np.random.RandomState(0).random_sample((count, axes))


def describe_images(source: Source, task: LabelledTask, options: DataOptions, reading: Reading) -> ImageDescription:
    """Settles what the options leave open, from a sample of the training examples."""
    name, sample = source.labels.name, spread(len(source.labels), _SAMPLED)
    deep = _read_deep(source, reading.notes) if isinstance(source, PictureFiles) else []
    sample += sorted({deep[index] for index in spread(len(deep), _SAMPLED)} - {*sample})
    shapes, peaks = [], []
    for index in sample:
        example = source.read(index, 2 * _LARGEST_DEFAULT, bool(deep))
        shapes.append(example.shape)
        peaks += [] if example.dtype == np.uint8 else [float(np.abs(example.astype(np.float32)).max())]
    peak = max(peaks, default=255)
    white = 1.0 if 0.1 < peak <= 1 or peak == 0 else 255.0 if 128 <= peak <= 255 else _rounded(peak)
    sizes = [shape[:-1] for shape in shapes]
    own = _own_size(sizes)
    if reading.version > 1 and options.image_size is None and _kept(sizes, own) < _LEAST_KEPT:
        own = _uncropped(source, sizes, options)
    size = options.image_size or tuple(3 * side if options.canvas else side for side in own)
    if len(size) not in (1, len(own)):
        raise ValueError(f"image_size {size} has {len(size)} axes, but the examples in {name} have {len(own)}")
    size = size * len(own) if len(size) == 1 else size
    channels = options.channels or max(shape[-1] for shape in shapes)
    description = ImageDescription(
        version=reading.version,
        task=task,
        image_size=size,
        object_size=own if options.canvas else size,
        channels=channels,
        mean=(0.0,) * channels,
        std=(1.0,) * channels,
        white=white,
        deep=reading.version > 1 and (bool(deep) or white not in (1, 255)),
        canvas=options.canvas,
        center_crop=options.center_crop,
        layout=options.layout,
        table=options.table(),
        skip_bad=options.skip_bad,
    )
    _tell_losses(shapes, description, reading.notes)
    return description if options.canvas else _standardised(ImageSplit(source, description), sample)  # black stays 0


def _read_deep(source: PictureFiles, notes: list[str]) -> list[int]:
    """The files whose values set the scale: none, if they are a few among 8-bit ones and a viewer could show them."""
    deep, count = source.deep, min(len(source), SCREENED_FILES)
    if not deep or len(deep) == count:
        return deep
    found = f"{len(deep):,} of {count:,} images in {source.labels.name} hold {DEEP}"
    with suppress(ValueError):
        if 2 * len(deep) < count and all(source.read(index, deep=False).size for index in deep):
            notes.append(f"{found}, and are scaled to 8 bits as a viewer shows them.")
            return []
    notes.append(f"{found}: the largest value in those is read as white, like 255 in the others.")
    return deep


def _standardised(split: ImageSplit, sample: Sequence[int]) -> ImageDescription:
    description = split.description
    moments = np.zeros((2, description.channels))
    for index in sample:
        values = split.examples([index])[0].numpy().reshape(description.channels, -1).astype(np.float64)
        moments += np.stack([values.mean(1), np.square(values).mean(1)]) / len(sample)
    std = np.sqrt((moments[1] - moments[0] ** 2).clip(0))
    digits = 7 if description.deep else 4  # its values may vary by a small part of their mean
    return replace(
        description,
        mean=tuple(_rounded(value, digits) for value in moments[0]),
        std=tuple(_rounded(value) if value > 1e-6 else 1.0 for value in std),
    )


def _own_size(sizes: Sequence[Size]) -> Size:
    if len(set(sizes)) == 1 and (len(sizes[0]) == 3 or max(sizes[0]) <= _LARGEST_DEFAULT):
        return sizes[0]
    side = statistics.median(min(size) for size in sizes)
    return (min(_LARGEST_DEFAULT, 16 * max(1, round(side / 16))),) * 2


def _kept(sizes: Sequence[Size], target: Size, fraction: float = 1.0) -> float:
    """The share of a typical example that lies in its centre crop."""
    boxes = (centre_box(size, target, fraction) for size in sizes)
    areas = (math.prod(edge.stop - edge.start for edge in box) for box in boxes)
    return statistics.median(area / math.prod(size) for area, size in zip(areas, sizes, strict=True))


def _uncropped(source: Source, sizes: Sequence[Size], options: DataOptions) -> Size:
    """A size with the proportions of long, narrow examples, once `--layout` has said that they are images."""
    typical = sorted(sizes, key=lambda size: size[0] / size[1])[len(sizes) // 2]
    scale = min(1, _LARGEST_DEFAULT / math.sqrt(math.prod(typical)))
    size = tuple(max(1, round(side * scale)) for side in typical)
    if options.layout is not None:
        return size
    loss = f"a square crop would keep {_kept(sizes, (1, 1)):.0%} of each example in {source.labels.name}"
    if isinstance(source, ArraySource):
        advice = f"{SEQUENCES}; for" if source.layout == "NHW" else "for"
        raise ValueError(f"{loss}, of shape {source.array.shape}; {advice} whole images give --layout {source.layout}")
    raise ValueError(f"{loss}; keep them whole with --image-size {format_value(size)}, or give a square one")


def _tell_losses(shapes: Sequence[Size], description: ImageDescription, notes: list[str]) -> None:
    sizes, target = [shape[:-1] for shape in shapes], description.object_size
    if (kept := _kept(sizes, target, description.center_crop)) < 0.99:
        notes.append(f"Cropping each example to its centre, which keeps {kept:.0%} of a typical one.")
    if any(size != target for size in sizes):
        notes.append(f"Resizing each example to {format_value(target)}.")
    if description.channels < max(shape[-1] for shape in shapes):
        notes.append("Reading colour as grey.")


def _rounded(value: float, digits: int = 4) -> float:
    """Few digits, so that machines which sum in another order agree on a description."""
    return float(f"{value:.{digits}g}")
