"""How one axis of a grid maps offsets to rows."""

from dataclasses import dataclass
from typing import Any

SHARING = ("none", "clip", "log", "wrap", "absolute")

# A NumPy array or a tensor of integers. The rules use only what the two have in common.
Array = Any


@dataclass(frozen=True)
class Axis:
    size: int
    sharing: str
    radius: int
    max_distance: int | None

    @property
    def half(self) -> int:
        """The number of rows on either side of the zero offset."""
        if self.sharing == "clip":
            return self.radius if self.max_distance is None else min(self.radius, self.max_distance)
        if self.sharing == "log":
            reach = max(self.size - 1, self.radius) if self.max_distance is None else self.max_distance
            return reach if reach <= self.radius else self.radius + (reach - self.radius).bit_length()
        return self.size - 1 if self.max_distance is None else self.max_distance

    @property
    def rows(self) -> int:
        return min(self.size, 2 * self.half + 1) if self.sharing == "wrap" else 2 * self.half + 1

    @property
    def any_length(self) -> bool:
        return self.sharing in ("clip", "log") or (self.sharing == "none" and self.max_distance is not None)

    @property
    def shared_from(self) -> int | None:
        """The offset from which on all use the last row, if there is one."""
        if self.sharing not in ("clip", "log") or self.max_distance is not None:
            return None
        return self.radius if self.half == self.radius else self.radius + 2 ** (self.half - self.radius - 1)

    def row(self, offset: Array) -> Array:
        """The row of each offset. Offsets that `reaches` excludes get some valid row."""
        if self.sharing == "wrap":
            turn = offset % self.size
            return (turn - (turn > self.half) * (self.size - self.rows)).clip(min=0)
        if self.sharing != "log":
            return offset.clip(min=-self.half, max=self.half) + self.half
        distance = abs(offset)
        bucket = distance.clip(max=min(self.radius, self.half))
        for bit in range(self.half - self.radius):
            bucket += distance >= self.radius + 2**bit
        return self.half + offset.clip(min=-1, max=1) * bucket

    def reaches(self, offset: Array) -> Array:
        """Whether each offset is within `max_distance`."""
        if self.max_distance is None:
            return abs(offset) >= 0
        if self.sharing == "wrap":
            return (offset + self.max_distance) % self.size <= 2 * self.max_distance
        return abs(offset) <= self.max_distance
