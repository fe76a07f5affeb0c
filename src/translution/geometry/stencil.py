"""The near offsets that a depthwise sum covers."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from translution import checks
from translution.geometry.rules import Geometry, per_axis

MAX_AXES = 3
MAX_OFFSETS = 4096


class Stencil(NamedTuple):
    """A box of offsets δ = query − key, from `-ahead` to `behind` on each axis."""

    behind: tuple[int, ...]
    ahead: tuple[int, ...]
    causal: bool
    prefix: int  # class and register tokens, which come before the grid and have no neighbours

    @staticmethod
    def of_radius(geometry: Geometry, radius: int | Sequence[int | None] | None, default: int) -> "Stencil":
        given = per_axis("radius", radius, len(geometry.axes))
        radii = [default if size is None else checks.integer("radius", size, 0) for size in given]
        return _checked(geometry, radii, radii, f"radius={default if radius is None else radius!r}")

    @staticmethod
    def of_taps(geometry: Geometry, taps: int | Sequence[int]) -> "Stencil":
        """The taps are centred, except that a causal layer's first axis has them all behind."""
        spans = [checks.integer("taps", count) - 1 for count in per_axis("taps", taps, len(geometry.axes))]
        behind = [span if geometry.causal and axis == 0 else span // 2 for axis, span in enumerate(spans)]
        return _checked(geometry, behind, [span - b for span, b in zip(spans, behind, strict=True)], f"taps={taps!r}")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([behind + ahead + 1 for behind, ahead in zip(self.behind, self.ahead, strict=True)])

    @property
    def offsets(self) -> list[tuple[int, ...]]:
        """The offset of each row of a weight: row-major over the box, from the zero offset on if causal."""
        box = product(*[range(-ahead, behind + 1) for behind, ahead in zip(self.behind, self.ahead, strict=True)])
        return [offset for offset in box if not self.causal or offset >= (0,) * len(offset)]

    @property
    def skipped(self) -> int:
        """How many offsets of the box lie in a causal layer's future."""
        return math.prod(self.shape) - len(self.offsets)


def _checked(geometry: Geometry, behind: list[int], ahead: list[int], given: str) -> Stencil:
    if len(geometry.axes) > MAX_AXES and any(behind + ahead):
        raise ValueError(f"{given} needs a grid of at most {MAX_AXES} axes, got {geometry.grid}")
    for axis, *sides in zip(geometry.axes, behind, ahead, strict=True):
        if axis.max_distance is not None and max(sides) > axis.max_distance:
            raise ValueError(f"{given} reaches further than max_distance={axis.max_distance}")
    ahead = [0, *ahead[1:]] if geometry.causal else ahead
    stencil = Stencil(tuple(behind), tuple(ahead), geometry.causal, int(geometry.class_token))
    if (count := math.prod(stencil.shape)) > MAX_OFFSETS:
        raise ValueError(f"{given} gives a window of {count:,} offsets, past the limit of {MAX_OFFSETS:,}")
    return stencil
