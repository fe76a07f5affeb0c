"""Plain convolution: Translution's value tables on the nearest offsets, with every pair's weight fixed at one."""

from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.core.base import Grid
from translution.layers.core.token_mixer import TokenMixer
from translution.ops.maps.convolution import convolve


class Filters(nn.Module):
    """(batch, *size, inputs) to (batch, *size, outputs), by three taps on each of `rank` axes."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.rank, self.weight = rank, nn.Parameter(torch.empty(outputs, *[3] * rank, inputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight[0].numel() ** -0.5  # as PyTorch draws a convolution
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.rank)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets PyTorch's own convolution."""
        return torch.fx.symbolic_trace(self)


class Conv(TokenMixer):
    """A full matrix for each offset of up to one place on each axis. It has no heads."""

    supports = ("padding", "left_padding", "smaller", "larger")

    def __init__(self, dim: int, heads: int, grid: Grid, **host: Any) -> None:
        super().__init__(dim, heads, grid, **host)
        if len(self.geometry.axes) > 3:
            raise ValueError(f"a convolution takes up to three axes, got {self.geometry.grid}")
        self.filters = Filters(dim, dim, len(self.geometry.axes))

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...]) -> Tensor:
        return self.filters(x.unflatten(1, grid)).flatten(1, -2) if x.shape[1] else x

    def why_not(self, ability: str) -> str:
        return "it reads the nearest tokens on every side, by their places alone"
