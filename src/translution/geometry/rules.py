"""A layer's geometry, and the region of it that one call computes."""

import json
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from translution import checks

SHARING = ("none", "clip", "log", "wrap", "absolute")
CLASS_ROWS = 3  # class with class, class query, class key
MAX_ROWS = 2**31 - 1

Span = tuple[int, int]
Array = Any  # a NumPy array or a tensor of integers. The rules use only what the two have in common.


class Region(NamedTuple):
    """The queries and keys of one call, as spans of the input's tokens. A class token is token 0."""

    grid: tuple[int, ...]
    queries: Span
    keys: tuple[Span, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries[1] - self.queries[0], sum([stop - start for start, stop in self.keys])

    def tokens(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The token numbers of the queries, as a column, and of the keys, as a row."""
        keys = torch.cat([torch.arange(start, stop, device=device) for start, stop in self.keys])
        return torch.arange(self.queries[0], self.queries[1], device=device)[:, None], keys[None, :]


def as_grid(grid: Any) -> tuple[int, ...]:
    sizes = tuple(grid) if isinstance(grid, Sequence) and not isinstance(grid, str) else (grid,)
    if not sizes:
        raise ValueError("grid must have at least one axis, got ()")
    return tuple([checks.integer("each size of grid", size) for size in sizes])


def coordinates(position: Array, grid: Sequence[int]) -> list[Array]:
    """Row-major positions as one coordinate per axis."""
    if len(grid) == 1:
        return [position]
    return [position // math.prod(grid[axis + 1 :]) % max(size, 1) for axis, size in enumerate(grid)]


def renumber(token: Array, grid: Sequence[int], larger: Sequence[int], first: int) -> Array:
    """The number that a token has in a larger grid with the same origin. `first` tokens come before either grid."""
    position: Array = 0
    for size, coordinate in zip(larger, coordinates(token - first, grid), strict=True):
        position = position * size + coordinate
    return (position + first) * (token >= first)


def per_axis(name: str, value: Any, rank: int) -> list[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be one value, or one for each of the grid's {rank} axes, got {value!r}")
    return list(value)


def is_unset(value: Any) -> bool:
    """Whether a per-axis option is None, for all axes or for each."""
    return all(part is None for part in value) if isinstance(value, list | tuple) else value is None


@dataclass(frozen=True)
class Axis:
    """How one axis of a grid maps offsets to rows."""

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


@dataclass(frozen=True)
class Geometry:
    axes: tuple[Axis, ...]
    causal: bool
    class_token: bool
    text: str  # the three fields above as JSON: how a geometry passes through a custom op
    limited: bool  # whether any axis has a max_distance

    @staticmethod
    def create(
        grid: Any,
        *,
        causal: bool = False,
        class_token: bool = False,
        sharing: Any = "none",
        radius: Any = None,
        max_distance: Any = None,
    ) -> "Geometry":
        """Checks a layer's options, alone and together."""
        sizes = as_grid(grid)
        modes = [checks.one_of("sharing", mode, SHARING) for mode in per_axis("sharing", sharing, len(sizes))]
        checks.flag("class_token", class_token)
        if checks.flag("causal", causal) and class_token:
            raise ValueError("causal=True cannot have a class token, which would see nothing: set class_token=False")
        if causal and "wrap" in modes:
            raise ValueError("sharing='wrap' cannot be causal, as a circle has no past: use sharing='clip' or 'log'")
        if "absolute" in modes and (set(modes) != {"absolute"} or not is_unset(max_distance)):
            raise ValueError("sharing='absolute' covers all axes and pairs: for max_distance use sharing='none'")
        if not is_unset(radius) and not {"clip", "log"} & set(modes):
            raise ValueError(f"radius={radius!r} needs sharing='clip' or 'log', got sharing={sharing!r}")
        radii, limits = per_axis("radius", radius, len(sizes)), per_axis("max_distance", max_distance, len(sizes))
        axes = []
        for size, mode, exact, limit in zip(sizes, modes, radii, limits, strict=True):
            if mode in ("clip", "log") and exact is None:
                raise ValueError(f"sharing={mode!r} needs a radius, such as radius=4")
            exact = checks.integer("radius", exact) if mode in ("clip", "log") else 0
            axes.append(Axis(size, mode, exact, None if limit is None else checks.integer("max_distance", limit, 0)))
        geometry = Geometry.parse(json.dumps([[astuple(axis) for axis in axes], causal, class_token]))
        if geometry.rows > MAX_ROWS:
            raise ValueError(f"these options need {geometry.rows:,} rows, past {MAX_ROWS:,}: use sharing='log'")
        return geometry

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(text: str) -> "Geometry":
        axes, causal, class_token = json.loads(text)
        return Geometry(
            tuple(Axis(*axis) for axis in axes), causal, class_token, text, any(axis[3] is not None for axis in axes)
        )

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple([axis.size for axis in self.axes])

    @property
    def absolute(self) -> bool:
        return self.axes[0].sharing == "absolute"

    @property
    def table_shape(self) -> tuple[int, ...]:
        """Rows per axis, before a causal table drops its first half and without the class rows."""
        return (self.tokens(self.grid),) * 2 if self.absolute else tuple([axis.rows for axis in self.axes])

    @property
    def rows(self) -> int:
        rows = math.prod(self.table_shape)
        if self.absolute:
            return (rows + self.tokens(self.grid)) // 2 if self.causal else rows
        return (rows + 1) // 2 if self.causal else rows + CLASS_ROWS * self.class_token

    def tokens(self, grid: Sequence[int]) -> int:
        return math.prod(grid) + int(self.class_token)

    def nearer_than(self, distance: int) -> "Geometry":
        """This causal geometry on one axis, with only the offsets below `distance`."""
        size, sharing, radius = self.axes[0].size, self.axes[0].sharing, self.axes[0].radius
        text = f'[[[{size}, "{sharing}", {radius}, {distance - 1}]], true, false]'  # torch.compile cannot trace json
        return Geometry((Axis(size, sharing, radius, distance - 1),), True, False, text, True)

    def all_pairs(self, grid: tuple[int, ...]) -> Region:
        return Region(grid, (0, self.tokens(grid)), ((0, self.tokens(grid)),))

    def check_fits(self, grid: Sequence[int]) -> None:
        """Refuses an input's grid if the tables have no rows for it."""
        for axis, size in zip(self.axes, grid, strict=True):
            if axis.sharing == "wrap" and size != axis.size:
                raise ValueError(
                    f"sharing='wrap' takes only the grid it was built for, {self.grid}, got {tuple(grid)}: "
                    "use sharing='clip' or 'log' for other sizes"
                )
            if size > axis.size and not axis.any_length:
                raise ValueError(
                    f"the input's grid {tuple(grid)} is larger than the grid {self.grid} that the layer was built "
                    "for: build it with sharing='clip', sharing='log' or a max_distance"
                )

    def offsets(self, query: Array, key: Array, grid: Sequence[int]) -> list[Array]:
        """Per axis, the offset from key to query, both given as token numbers."""
        first = int(self.class_token)
        pairs = zip(coordinates(query - first, grid), coordinates(key - first, grid), strict=True)
        return [here - there for here, there in pairs]

    def attends(self, query: Array, key: Array, grid: Sequence[int]) -> Array:
        """Whether each pair of token numbers takes part."""
        result = query >= key if self.causal else (query >= 0) & (key >= 0)
        if self.limited:
            for axis, offset in zip(self.axes, self.offsets(query, key, grid), strict=True):
                result = result & axis.reaches(offset)
        return result | (query == 0) | (key == 0) if self.class_token else result

    def row(self, query: Array, key: Array, grid: Sequence[int]) -> Array:
        """The table row of each pair of token numbers. Pairs that do not attend get some valid row."""
        if self.absolute:
            query, key = self.slot(query, grid), self.slot(key, grid)
            start = query * (query + 1) // 2 if self.causal else query * self.tokens(self.grid)
            return start + key
        row: Array = 0
        for axis, offset in zip(self.axes, self.offsets(query, key, grid), strict=True):
            row = row * axis.rows + axis.row(offset)
        count = math.prod(self.table_shape)
        if self.class_token:
            patches = (query > 0) & (key > 0)
            return row * patches + (count + (key > 0) + 2 * (query > 0)) * ~patches
        return (row - count // 2).clip(min=0) if self.causal else row

    def slot(self, token: Array, grid: Sequence[int]) -> Array:
        """The number that a token of a smaller grid has in the built one."""
        return renumber(token, grid, self.grid, int(self.class_token))
