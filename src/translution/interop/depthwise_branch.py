"""The depthwise layer's gated sum over near offsets, at a low rank, added to the output of a host's attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from translution import checks
from translution.geometry import Geometry
from translution.geometry.stencil import Stencil
from translution.ops.window.definition import Sees, Window
from translution.ops.window.operator import window_sum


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
        tokens, weight = values.shape[1], (self.near_weight * self.rank**-0.5).to(values.dtype)
        grid, gates, own = grid or (tokens,), 1 + gates, torch.zeros_like(gates)
        if prefix := tokens - math.prod(grid):
            numbers = torch.arange(tokens, device=values.device)[:, None]
            alone = numbers < prefix if sees is None else (numbers < prefix) & sees(numbers, numbers)
            own = gates * values.where(alone, 0) * weight[self.stencil.offsets.index((0,) * len(grid))]
        stencil, outputs = self.stencil._replace(prefix=prefix), (tokens - gates.shape[1], tokens)
        (sums,) = window_sum(
            values, weight, Window(stencil, grid, outputs, (self.rank,), sees=sees), base=own, gate=gates
        )
        return linear(sums, self.up.to(sums.dtype))
