"""Who attends to whom in one call, and through which row of a table."""

from typing import NamedTuple

import torch
from torch import Tensor

from translution.geometry.rules import Geometry, Region


class Pairs(NamedTuple):
    geometry: Geometry
    region: Region
    mask: Tensor | None = None  # True for the pairs that take part. It broadcasts over (batch, heads, queries, keys).
    bias: Tensor | None = None  # added to the scores. It broadcasts likewise.
    host: Geometry | None = None  # who attends, if a converted model decides that and `geometry` gives only the rows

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
        reach, region = self.reach, self.region
        if not reach.limited and (not reach.causal or region.keys[-1][1] <= region.queries[0] + 1):
            return self.mask
        query, key = region.tokens(device)
        attends = reach.attends(query, key, region.grid) if reach.limited else query >= key
        return attends if self.mask is None else attends & self.mask

    def within(self, block: Region) -> "Pairs":
        """The pairs of a block of the region, which must have one span of keys."""
        query, key = self.region.queries[0], self.region.keys[0][0]

        def part(x: Tensor | None) -> Tensor | None:
            if x is not None and x.shape[-2] != 1:
                x = x[..., block.queries[0] - query : block.queries[1] - query, :]
            if x is not None and x.shape[-1] != 1:
                x = torch.cat([x[..., start - key : stop - key] for start, stop in block.keys], -1)
            return x

        return Pairs(self.geometry, block, part(self.mask), part(self.bias), self.host)
