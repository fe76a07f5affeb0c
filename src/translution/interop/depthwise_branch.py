"""The depthwise layer's gated sum over near offsets, at a low rank, added to the output of a host's attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from translution import checks
from translution.geometry import Geometry, Stencil

# From queries of (queries, 1) and their keys of (queries, offsets) to whether each pair attends, for each example.
Sees = Callable[[Tensor, Tensor], Tensor]


class DepthwiseBranch(nn.Module):
    """v, g = x · down        y_i = ((1 + g_i) ⊙ Σ_δ v_{i−δ} ⊙ near_weight[δ]) · up / √rank

    `up` starts at zero, so the host's output does not change. Class and register tokens have only the zero offset.
    Without the division it needs a far lower learning rate than a LoRA beside it.
    """

    def __init__(self, dim: int, geometry: Geometry, *, rank: int, radius: int | Sequence[int]) -> None:
        """Builds on the meta device, as `Branch` does."""
        super().__init__()
        self.geometry, self.rank = geometry, checks.integer("rank", rank)
        self.stencil = Stencil.of_radius(geometry, radius, default=1)
        self.down = nn.Parameter(torch.empty(2 * rank, dim, device="meta"))
        self.near_weight = nn.Parameter(torch.empty(len(self.stencil.offsets), rank, device="meta"))
        self.up = nn.Parameter(torch.empty(dim, rank, device="meta"))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = self.down.shape[1] ** -0.5
        self.down.uniform_(-bound, bound)
        self.down[self.rank :] = 0
        self.near_weight.normal_(0, len(self.near_weight) ** -0.5)
        self.near_weight[self.stencil.offsets.index((0,) * len(self.stencil.shape))] = 1
        self.up.zero_()

    def options(self) -> dict[str, Any]:
        shape = {"radius": list(self.stencil.behind), "grid": list(self.geometry.grid)}
        return {"mixer": "depthwise", "rank": self.rank, **shape}

    def extra_repr(self) -> str:
        return f"rank={self.rank}, radius={self.stencil.behind}"

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """The values and the gates, each (batch, tokens, rank)."""
        return linear(x, self.down.to(x.dtype)).chunk(2, 2)

    def forward(self, values: Tensor, gates: Tensor, *, grid: tuple[int, ...] | None, sees: Sees | None) -> Tensor:
        """The `gates` are those of the last tokens of `values`. A sequence needs no `grid`."""
        decoding = gates.shape[1] == 1 and values.shape[1] == len(self.near_weight) and self.geometry.causal
        if decoding and grid is None and sees is None:  # the values are one window, and need no search
            neighbours = values.flip(1)[:, None]
        else:
            neighbours = self._neighbours(values, gates.shape[1], grid or (values.shape[1],), sees)
        sums = (neighbours * (self.near_weight * self.rank**-0.5).to(values.dtype)).sum(2)
        return linear(torch.addcmul(sums, sums, gates), self.up.to(sums.dtype))

    def _neighbours(self, values: Tensor, queries: int, grid: tuple[int, ...], sees: Sees | None) -> Tensor:
        """(batch, queries, offsets, rank), with zeros where there is no token to see."""
        tokens, stencil = values.shape[1], self.stencil
        query = torch.arange(tokens - queries, tokens, device=values.device)[:, None]
        place = query - (tokens - math.prod(grid))
        offset = torch.arange(stencil.skipped, math.prod(stencil.shape), device=values.device)
        shift, own, near, stride = torch.zeros_like(offset), offset >= 0, place >= 0, 1
        for size, extent, ahead in reversed([*zip(grid, stencil.shape, stencil.ahead, strict=True)]):
            step, offset = offset % extent - ahead, offset // extent
            source = place // stride % size - step
            shift, own, stride = shift + step * stride, own & (step == 0), stride * size
            near = near & (source >= 0) & (source < size)
        key = query - shift * near
        near = near | own if sees is None else (near | own) & sees(query, key)
        return values.index_select(1, key.flatten()).unflatten(1, key.shape).where(near[..., None], 0)
