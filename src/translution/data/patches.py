"""The size of a ViT's patches, for images and sequences alike."""

import math
from collections.abc import Sequence

from translution.layers.spec import format_value

PATCHES = 64

Size = tuple[int, ...]


def per_axis(size: Sequence[int], rank: int) -> Size:
    if len(size) not in (1, rank):
        raise ValueError(f"the size {format_value(size)} has {len(size)} axes, but the examples have {rank}")
    return tuple(size) * (rank // len(size))


def choose_patch(size: Size) -> tuple[Size, Size]:
    """A patch size that gives about `PATCHES` patches, and the nearest input size that it divides."""
    side = max(1.0, (math.prod(size) / PATCHES) ** (1 / len(size)))
    patches = []
    for length in size:
        ideal = min(side, length)
        near = [p for p in range(math.ceil(ideal / 1.5), math.floor(ideal * 1.5) + 1) if length % p == 0]
        patches.append(min(near, key=lambda p: abs(math.log(p / ideal)), default=round(ideal)))
    return tuple(patches), tuple(round(length / p) * p for length, p in zip(size, patches, strict=True))


def patch_for(size: Size, given: Sequence[int] | None) -> Size:
    if given is not None:
        return per_axis(given, len(size))
    patch, fitted = choose_patch(size)
    if fitted != size:
        advice = f"use --image-size {format_value(fitted)}, or give --patch-size"
        raise ValueError(f"no patch size suits images of {format_value(size)}; {advice}")
    return patch
