"""The plan of pairs: all that a kernel knows of grids, causality, class tokens, sharing and distance."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from translution.geometry.rules import Geometry, Region, Span

Ints = NDArray[np.int64]
T = TypeVar("T")

_FAR_ROW_BYTES = 1000  # of Python objects
_OBJECT_BYTES = 300  # about what Python takes for an array, a tuple or a key
_MOST_RUNS = 255
_MOST_BYTES = max(1e6 * float(os.environ.get("TRANSLUTION_PLAN_CACHE_MB") or 48), 1)


def _size(value: Any) -> int:
    parts = value if isinstance(value, tuple | list) else ()
    return _OBJECT_BYTES + int(getattr(value, "nbytes", 0)) + sum(map(_size, parts))


# Plans, and what backends make of them, on the host and devices alike. One that outgrows the cache is kept alone.
PLANS: LRUCache[Hashable, Any] = LRUCache(_MOST_BYTES, lambda value: min(_size(value) + 4 * _OBJECT_BYTES, _MOST_BYTES))


@cached(PLANS, lambda key, make: key, threading.Lock())
def _remembered(key: Hashable, make: Callable[[], Any]) -> Any:
    return make()


class Workload(NamedTuple):
    """The sizes that decide whether a shared row is cheaper as a dense product."""

    batch: int
    width_in: int
    width_out: int
    heads: int
    call_cost: float  # multiply-adds that the device does in the time that a far row's PyTorch calls take


class FarRow(NamedTuple):
    """A row that many pairs share: those of `queries` × `keys` whose offset lies within `bounds` on every axis."""

    row: int
    queries: slice
    keys: slice
    bounds: tuple[Span, ...]  # lowest and highest offset, both included


@dataclass(frozen=True, eq=False)
class PairPlan:
    """Every attending pair of a region, exactly once, in either `runs` or `far`.

    A run `(row, query, key, length)` stands for the pairs `(query + t, key + t)` for `t < length`. Runs are sorted
    by row, and queries and keys count from the region's start.
    """

    geometry: Geometry
    region: Region
    runs: Ints
    far: tuple[FarRow, ...]

    @property
    def nbytes(self) -> int:
        return self.runs.nbytes + _FAR_ROW_BYTES * (len(self.far) + 1)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.region.shape

    @cached_property
    def address(self) -> int:
        return self.runs.ctypes.data

    @cached_property
    def pair_count(self) -> int:
        """In the runs."""
        return int(self.runs[:, 3].sum())

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.sha1(self.runs.data, usedforsecurity=False).digest()

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Caches a backend's own form of the runs. Plans with equal runs share it, so `key` must say all the rest."""
        return _remembered((self._digest, key), make)


def plan_pairs(geometry: Geometry, region: Region, workload: Workload | None = None) -> PairPlan:
    """Plans a region, in time proportional to its runs. Without a workload, every pair is in the runs."""
    return _remembered((geometry.text, region, workload), lambda: _plan(geometry, region, workload))


def _plan(geometry: Geometry, region: Region, workload: Workload | None) -> PairPlan:
    runs, modes = _runs(geometry, region), {axis.sharing for axis in geometry.axes}
    if workload is None or not len(runs) or "wrap" in modes or not modes & {"clip", "log"}:
        return PairPlan(geometry, region, np.ascontiguousarray(runs), ())
    far = _far_rows(geometry, region, runs, workload)
    ends = [0, *runs[:, 0].searchsorted([row.row + after for row in far for after in (0, 1)]), len(runs)]
    near = np.concatenate([runs[start:stop] for start, stop in zip(ends[::2], ends[1::2], strict=True)])
    return PairPlan(geometry, region, np.ascontiguousarray(near), far)


def _runs(geometry: Geometry, region: Region) -> Ints:
    parts, seen = [], 0
    for span in region.keys:
        part = _span_runs(geometry, region, span)
        part[:, 1] -= region.queries[0]
        part[:, 2] += seen - span[0]
        parts.append(part)
        seen += span[1] - span[0]
    runs = np.concatenate(parts)
    return runs[np.argsort(runs[:, 0], kind="stable")]


def spell_out(runs: Ints) -> Ints:
    """Each pair as `(row, query, key)`."""
    lengths = runs[:, 3]
    pairs = np.repeat(runs[:, :3], lengths, axis=0)
    pairs[:, 1:] += (np.arange(len(pairs)) - np.repeat(lengths.cumsum() - lengths, lengths))[:, None]
    return pairs


def _span_runs(geometry: Geometry, region: Region, keys: Span) -> Ints:
    """The runs between the region's queries and one span of keys, in token numbers."""
    first, grid, queries = int(geometry.class_token), region.grid, region.queries
    if queries[1] - queries[0] == 1:  # decoding plans anew for each token, so this must be quick
        runs = _single(queries[0], np.arange(*keys))
    else:
        parts = [_diagonals(geometry, grid, (max(queries[0], first), queries[1]), (max(keys[0], first), keys[1]))]
        if first and queries[0] == 0 < queries[1]:
            parts.append(_single(0, np.arange(*keys)))
        if first and keys[0] == 0 < keys[1]:
            parts.append(_single(np.arange(max(queries[0], 1), queries[1]), 0))
        runs = np.concatenate(parts)
    runs = runs[geometry.attends(runs[:, 1], runs[:, 2], grid)]
    if geometry.absolute:
        runs = _single(*spell_out(runs)[:, 1:].T)
    runs[:, 0] = geometry.row(runs[:, 1], runs[:, 2], grid)
    return runs


def _single(query: Any, key: Any) -> Ints:
    """A run of length 1 for each pair. The caller fills in the rows."""
    runs = np.ones((np.broadcast(query, key).size, 4), np.int64)
    runs[:, 1], runs[:, 2] = query, key
    return runs


def _diagonals(geometry: Geometry, grid: tuple[int, ...], queries: Span, keys: Span) -> Ints:
    """Cuts the grid into lines along its last axis. Each diagonal between two lines has one offset, so is a run."""
    if queries[0] >= queries[1] or keys[0] >= keys[1]:
        return np.empty((0, 4), np.int64)
    first, width, last = int(geometry.class_token), grid[-1], geometry.axes[-1]

    def lines(span: Span) -> tuple[Ints, Ints, Ints]:
        starts = np.arange(span[0] - (span[0] - first) % width, span[1], width)
        return starts, np.maximum(span[0] - starts, 0), np.minimum(span[1] - starts, width)

    (query_line, query_low, query_high), (key_line, key_low, key_high) = lines(queries), lines(keys)
    a, b = np.nonzero(geometry.attends(query_line[:, None], key_line[None, :], grid))
    reach = width if last.max_distance is None or last.sharing == "wrap" else last.max_distance
    lowest, highest = query_low.min() - key_high.max() + 1, query_high.max() - 1 - key_low.min()
    shift = np.arange(max(lowest, -reach), min(highest, reach) + 1)
    start = np.maximum(query_low[a, None], key_low[b, None] + shift)
    length = np.minimum(query_high[a, None], key_high[b, None] + shift) - start
    columns = np.zeros_like(start), query_line[a, None] + start, key_line[b, None] + start - shift, length
    return np.stack(columns, axis=-1)[length > 0]


def _far_rows(geometry: Geometry, region: Region, runs: Ints, work: Workload) -> tuple[FarRow, ...]:
    """The rows for which projecting each token once, then a masked product, costs less than going pair by pair."""
    row, query, key, length = runs.T
    starts = np.concatenate([[0], np.flatnonzero(row[1:] != row[:-1]) + 1])

    def extent(low: Ints, high: Ints) -> tuple[Ints, Ints]:
        return np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)

    (query_low, query_high), (key_low, key_high) = extent(query, query + length), extent(key, key + length)
    queries, keys = (query_high - query_low).astype(float), (key_high - key_low).astype(float)
    matrix = float(work.width_in * work.width_out)
    # In multiply-adds per sample. Reading or masking one score costs about as much as 64 of them.
    near = np.add.reduceat(length, starts) * (matrix + 64 * work.heads)
    dense = np.minimum(queries, keys) * matrix + queries * keys * (work.width_out + 64 * work.heads)
    projected = np.maximum(queries, keys) * work.width_in * np.minimum(work.width_out, work.heads * queries)
    # Many runs cost the host more than the calls do, if each length plans them anew.
    many_runs = (np.append(starts[1:], len(row)) - starts > _MOST_RUNS) & (len(geometry.axes) == 1)
    worth = 1.5 * (dense + projected) + work.call_cost / work.batch * ~many_runs < near
    worth &= row[starts] < math.prod(geometry.table_shape)  # a class row has no offset to bound
    if not worth.any():
        return ()
    key_tokens = np.concatenate([np.arange(*span) for span in region.keys])
    bounds = [extent(d, d) for d in geometry.offsets(query + region.queries[0], key_tokens[key], region.grid)]
    return tuple(
        FarRow(
            int(row[starts[i]]),
            slice(int(query_low[i]), int(query_high[i])),
            slice(int(key_low[i]), int(key_high[i])),
            tuple((int(low[i]), int(high[i])) for low, high in bounds),
        )
        for i in np.flatnonzero(worth)
    )
