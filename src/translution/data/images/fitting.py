"""The size and the scale that training images call for."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from translution.data.arrays.source import SEQUENCES
from translution.data.files import Reading
from translution.data.images.files import PictureFiles
from translution.data.images.pictures import COLOUR, DEEP
from translution.data.images.scale import Scale, finite
from translution.data.labelled import LabelledSplit
from translution.data.patches import Size, choose_patch, per_axis
from translution.layers.spec import format_value

LARGEST_SIDE = 224  # of a square, by default
SAMPLED = 128
_NARROWEST = 4  # an array's longer side over its shorter, past which it may hold sequences


def survey(train: LabelledSplit, reading: Reading, earlier: Any) -> tuple[dict[str, Any], list[int]]:
    """The fields of `Images`, with a mean of 0 and a std of 1; and the sample of the source that they come from."""
    source, files = train.source, isinstance(train.source, PictureFiles)
    deep = _deep_files(source, reading.notes) if files else []
    sample, shapes, ends = [*dict.fromkeys(train.sample(SAMPLED) + deep)], [], []
    if not (files or reading.get("layout") or reading.get("image_size")):
        _refuse_narrow(source)
    for index in sample:
        example = source.read(index, 2 * LARGEST_SIDE, bool(deep)) if files else source.read(index)
        shapes.append(finite(source.where(index), example).shape)
        ends += [] if example.dtype == np.uint8 else [float(example.min()), float(example.max())]
    scale = Scale.of(ends, files=files)
    if earlier and (earlier.scale.deep or not deep) and not earlier.scale.misreads(max(ends, default=0)):
        scale = earlier.scale
    canvas = None if reading.options.canvas == "none" else reading.get("canvas")
    own = earlier.object_size if earlier and earlier.canvas else _usual_size([shape[:-1] for shape in shapes])
    size = per_axis(reading.get("image_size") or [side * (3 if canvas else 1) for side in own], len(shapes[0]) - 1)
    if not (reading.get("image_size") or reading.get("patch_size") or hasattr(source, "masks")):
        size = choose_patch(size)[1]
    own, crop = own if canvas else size, reading.get("center_crop")
    if crop or any(shape[:-1] != own for shape in shapes):
        reading.notes.append(
            f"Resizing {'the centre' if crop else 'the whole'} of each example to {format_value(own)}."
        )
    channels = reading.get("channels", (3 if source.having(COLOUR).any() else 1) if files else shapes[0][-1])
    if channels < max(shape[-1] for shape in shapes):
        reading.notes.append("Reading colour as grey.")
    fields = {"image_size": size, "object_size": own, "scale": scale, "canvas": canvas, "center_crop": crop}
    layout = source.layout if reading.get("layout") and not files else None
    return fields | {"layout": layout, "mean": (0.0,) * channels, "std": (1.0,) * channels}, sample


def moments(examples: Iterable[np.ndarray]) -> dict[str, Any]:
    """Each channel's mean and deviation, to few digits, so that machines which sum in another order agree."""
    flat = (x.reshape(-1, x.shape[-1]).astype(np.float64) / (255 if x.dtype == np.uint8 else 1) for x in examples)
    means, variances = np.array([(values.mean(0), values.var(0)) for values in flat]).swapaxes(0, 1)
    std = tuple(float(f"{value:.4g}") if value > 1e-14 else 1.0 for value in np.sqrt(variances.mean(0) + means.var(0)))
    mean = tuple(round(float(m), 4 - math.floor(math.log10(s))) for m, s in zip(means.mean(0), std, strict=True))
    return {"mean": mean, "std": std}


def _deep_files(source: PictureFiles, notes: list[str]) -> list[int]:
    """The files whose values set the scale: none, if they are a few among 8-bit ones and a viewer could show them."""
    deep = np.flatnonzero(source.having(DEEP)).tolist()
    if 0 < len(deep) < len(source.labels):
        found = f"{len(deep):,} of {len(source.labels):,} images in {source.labels.name} hold {DEEP}"
        with suppress(ValueError):
            if 2 * len(deep) < len(source.labels) and all(source.read(index, deep=False).size for index in deep):
                notes.append(f"{found}, and are scaled to 8 bits as a viewer shows them.")
                return []
        notes.append(f"{found}: the largest value in those is read as white, like 255 in the others.")
    return deep[:: 1 + len(deep) // SAMPLED]


def _usual_size(sizes: Sequence[Size]) -> Size:
    """The images' own size, or else one with their typical proportions."""
    typical = np.median(sizes, 0)
    shrink = min(1, LARGEST_SIDE / math.sqrt(typical.prod())) if len(typical) == 2 else 1
    if shrink == 1 and len({*sizes}) == 1:
        return sizes[0]
    return tuple(max(1, round(side)) if side < 24 else 16 * round(side / 16) for side in typical * shrink)


def _refuse_narrow(source: Any) -> None:
    if source.layout == "NHW" and max(size := source.array.shape[1:]) > max(LARGEST_SIDE, _NARROWEST * min(size)):
        raise ValueError(
            f"{source.labels.name} has the shape {source.array.shape}, which is long and narrow for images; "
            f"{SEQUENCES}; for images give --layout NHW"
        )
