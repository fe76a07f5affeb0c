"""Cross-attention's grids. The queries' and the source's start at the origin of one grid that holds both."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Embedding(NamedTuple):
    """A grid inside a `common` one. Tokens run along the first axis, so only the other axes need padding."""

    grid: tuple[int, ...]
    common: tuple[int, ...]
    class_token: bool

    @property
    def pads(self) -> bool:
        return self.grid[1:] != self.common[1:]

    def pad(self, x: Tensor, axis: int) -> Tensor:
        """`x`, which has the tokens on `axis`, with zeros where the common grid has more."""
        if not self.pads:
            return x
        first, x = int(self.class_token), x.movedim(axis, -1)
        sides = [
            side
            for size, common in zip(self.grid[:0:-1], self.common[:0:-1], strict=True)
            for side in (0, common - size)
        ]
        patches = F.pad(x[..., first:].unflatten(-1, self.grid), sides).flatten(-len(self.grid))
        return torch.cat([x[..., :first], patches], -1).movedim(-1, axis)

    def crop(self, x: Tensor, axis: int) -> Tensor:
        """The inverse of `pad`."""
        if not self.pads:
            return x
        first, x = int(self.class_token), x.movedim(axis, -1)
        patches = x[..., first:].unflatten(-1, (self.grid[0], *self.common[1:]))[(..., *map(slice, self.grid))]
        return torch.cat([x[..., :first], patches.flatten(-len(self.grid))], -1).movedim(-1, axis)
