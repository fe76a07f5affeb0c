"""The one block of every model, handed its mixer."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.core.base import Layout, Mixer
from translution.layers.core.cache import Cache


class Affine(nn.Module):
    """A learned factor for each channel, and optionally a shift: a norm that takes no statistics."""

    def __init__(self, dim: int, *, start: float = 1.0, bias: bool = True) -> None:
        super().__init__()
        self.start = start
        self.weight = nn.Parameter(torch.full((dim,), start))
        self.bias = nn.Parameter(torch.zeros(dim)) if bias else None

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.start)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight if self.bias is None else torch.addcmul(self.bias, self.weight, x)


def make_norm(layout: Layout, dim: int) -> nn.Module:
    return Affine(dim) if layout.norm == "affine" else nn.LayerNorm(dim, layout.eps)


class Block(nn.Module):
    """A residual mixer and a residual GELU MLP, each after a LayerNorm, unless `layout` says otherwise."""

    def __init__(self, mixer: Mixer, dim: int, *, mlp_dim: int, dropout: float, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

        def scale() -> nn.Module:
            return nn.Identity() if layout.scale is None else Affine(dim, start=layout.scale, bias=False)

        self.mixer_norm = make_norm(layout, dim) if layout.normalised else nn.Identity()
        self.mixer = mixer
        self.mixer_scale = scale()
        if layout.mlp != "none":
            self.mlp_norm = make_norm(layout, dim)
            up, down = nn.Linear(dim, mlp_dim), nn.Linear(mlp_dim, dim)
            self.mlp = nn.Sequential(
                OrderedDict(up=up, gelu=nn.GELU(layout.gelu), dropout=nn.Dropout(dropout), down=down)
            )
            self.mlp_scale = scale()
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        grid: tuple[int, ...] | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
        pairs: Any = None,
    ) -> Tensor:
        """(batch, tokens, dim) in and out, or (points, dim) with their `pairs`. `queries` are the rows to compute."""
        layout = self.layout
        if layout.mlp == "before":
            x = self._feed_forward(x)
        if pairs is None:
            mixed = self.mixer(self._mixer_input(x), mask=mask, grid=grid, cache=cache, queries=queries)
        else:
            mixed = self.mixer(self._mixer_input(x), pairs)
        if layout.residual:
            mixed = (x if queries is None else x[:, queries[0] : queries[1]]) + self._branch(mixed, self.mixer_scale)
        x = self.mixer_norm(mixed) if layout.norm == "post" else mixed
        return self._feed_forward(x) if layout.mlp == "after" else x

    def attention_weights(
        self, x: Tensor, *, mask: Tensor | None = None, grid: tuple[int, ...] | None = None
    ) -> Tensor | None:
        """The mixer's (batch, heads, tokens, tokens) weights for this block's input, if it has any."""
        weights: Any = getattr(self.mixer, "attention_weights", None)
        return None if weights is None else weights(self._mixer_input(x), mask=mask, grid=grid)

    def _mixer_input(self, x: Tensor) -> Tensor:
        return x if self.layout.norm == "post" else self.mixer_norm(x)

    def _branch(self, y: Tensor, scale: nn.Module) -> Tensor:
        """Skips what does nothing, as in decoding a module's call costs more than most arithmetic."""
        y, dropout = y if self.layout.scale is None else scale(y), self.dropout
        return dropout(y) if dropout.training else y

    def _feed_forward(self, x: Tensor) -> Tensor:
        post = self.layout.norm == "post"
        x = x + self._branch(self.mlp(x if post else self.mlp_norm(x)), self.mlp_scale)
        return self.mlp_norm(x) if post else x
