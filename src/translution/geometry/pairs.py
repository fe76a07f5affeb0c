"""Who attends to whom in one call, and through which row of a table, and the blocks that a long call is cut into."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from translution.geometry.rules import Geometry, Region, Span

UNBLOCKED_TOKENS = 1024  # up to here one block serves, unless max_distance makes most pairs idle
BLOCK_PAIRS = 2**21
SMALLEST_BLOCK, LARGEST_BLOCK = 128, 512


class Pairs(NamedTuple):
    geometry: Geometry
    region: Region
    mask: Tensor | None = None  # True for the pairs that take part. It broadcasts over (batch, heads, queries, keys).
    bias: Tensor | None = None  # added to the scores. It broadcasts likewise.
    host: Geometry | None = None  # who attends, if a converted model decides that and `geometry` gives only the rows
    documents: Tensor | None = None  # (batch, tokens), `numbered`, for the whole input. A pair stays within one.

    @property
    def reach(self) -> Geometry:
        return self.geometry if self.host is None else self.host

    @property
    def is_square(self) -> bool:
        """Whether the queries are the keys."""
        return self.region.keys == (self.region.queries,)

    def rows(self, device: torch.device) -> Tensor:
        """Each pair's row, as (queries, keys)."""
        return self.geometry.row(*self.region.tokens(device), self.region.grid)

    def allowed(self, device: torch.device) -> Tensor | None:
        """The pairs that attend, or None if that is all of them."""
        reach, region, mask = self.reach, self.region, self.mask
        if self.documents is not None:
            query, key = region.tokens(device)
            same = (self.documents[:, query] == self.documents[:, key])[:, None]
            mask = same if mask is None else same & mask
        if not reach.limited and (not reach.causal or region.keys[-1][1] <= region.queries[0] + 1):
            return mask
        query, key = region.tokens(device)
        attends = reach.attends(query, key, region.grid) if reach.limited else query >= key
        return attends if mask is None else attends & mask

    def within(self, block: Region) -> "Pairs":
        """The pairs of a block of the region, which must have one span of keys."""
        query, key = self.region.queries[0], self.region.keys[0][0]

        def part(x: Tensor | None) -> Tensor | None:
            if x is not None and x.shape[-2] != 1:
                x = x[..., block.queries[0] - query : block.queries[1] - query, :]
            if x is not None and x.shape[-1] != 1:
                x = torch.cat([x[..., start - key : stop - key] for start, stop in block.keys], -1)
            return x

        return self._replace(region=block, mask=part(self.mask), bias=part(self.bias))


def block_size(geometry: Geometry, region: Region) -> int | None:
    """The queries in a block, or None if the region is short enough to run whole."""
    keys, reach = region.shape[1], geometry.axes[0].max_distance
    if reach is not None and keys > 4 * max(SMALLEST_BLOCK, span := reach * math.prod(region.grid[1:])):
        return min(max(span, 2 * SMALLEST_BLOCK), LARGEST_BLOCK)
    if keys > UNBLOCKED_TOKENS:
        return min(max(BLOCK_PAIRS // keys // 32 * 32, SMALLEST_BLOCK), LARGEST_BLOCK)  # so that lengths share plans
    return None


def query_blocks(geometry: Geometry, region: Region) -> list[Region]:
    """Splits a region that has one span of keys. Each block has only the keys that it can reach."""
    (start, stop), size = region.queries, block_size(geometry, region)
    if size is None:
        return [region]
    first = max(start, int(geometry.class_token))
    blocks = [region._replace(queries=(0, 1))] if start < first else []
    for low in range(first, stop, size):
        queries = low, min(low + size, stop)
        blocks.append(Region(region.grid, queries, _reachable(geometry, region, queries)))
    return blocks


def _reachable(geometry: Geometry, region: Region, queries: Span) -> tuple[Span, ...]:
    """Bounds the keys along the first axis, the only one along which tokens are consecutive."""
    axis, first, (low, high) = geometry.axes[0], int(geometry.class_token), region.keys[0]
    if geometry.causal:
        high = min(high, queries[1])
    if axis.max_distance is None:
        return ((low, high),)
    line, tokens = math.prod(region.grid[1:]), math.prod(region.grid)
    start = ((queries[0] - first) // line - axis.max_distance) * line
    stop = ((queries[1] - 1 - first) // line + 1 + axis.max_distance) * line
    if axis.sharing == "wrap" and stop - start >= tokens:
        return ((low, high),)
    turns = (-tokens, 0, tokens) if axis.sharing == "wrap" else (0,)
    spans = [(max(first + start + turn, low, first), min(first + stop + turn, high)) for turn in turns]
    # Past the end of a short source no key is in reach, but a block must have one.
    return tuple([span for span in [(0, first), *spans] if span[0] < span[1]]) or ((low, low + 1),)
