"""The one block of every model, handed its mixer."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.core.base import Layout, Mixer
from translution.layers.core.cache import Cache
from translution.layers.cross import Source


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


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


def make_norm(layout: Layout, dim: int, lean: bool = False) -> nn.Module:
    return Affine(dim) if layout.norm == "affine" else nn.LayerNorm(dim, layout.eps, elementwise_affine=not lean)


class Block(nn.Module):
    """A residual mixer and a residual GELU MLP, each after a LayerNorm, unless `layout` says otherwise.

    A `lean` block follows modded-nanogpt and nanochat. Its norms have no weights, its MLP has ReLU² and no biases, and
    its output projections start at zero. It first adds a learned `share` of the tokens that entered the stack.
    A decoder's block has `cross`-attention after its mixer.
    """

    def __init__(
        self,
        mixer: Mixer,
        dim: int,
        *,
        mlp_dim: int,
        dropout: float,
        layout: Layout,
        lean: bool = False,
        cross: nn.Module | None = None,
        hidden_dropout: bool = True,
    ) -> None:
        super().__init__()
        self.layout = layout
        self.share = nn.Parameter(torch.zeros(dim)) if lean else None

        def scale() -> nn.Module:
            return nn.Identity() if layout.scale is None else Affine(dim, start=layout.scale, bias=False)

        self.mixer_norm = make_norm(layout, dim, lean) if layout.normalised else nn.Identity()
        self.mixer = mixer
        self.mixer_scale = scale()
        self.cross = cross
        if layout.mlp != "none":
            self.mlp_norm = make_norm(layout, dim, lean)
            up, down = nn.Linear(dim, mlp_dim, bias=not lean), nn.Linear(mlp_dim, dim, bias=not lean)
            activation = {"relu2": SquaredReLU()} if lean else {"gelu": nn.GELU(layout.gelu)}
            self.mlp = nn.Sequential(
                OrderedDict(up=up, **activation, dropout=nn.Dropout(dropout * hidden_dropout), down=down)
            )
            self.mlp_scale = scale()
        self.dropout = nn.Dropout(dropout)

    def reset_parameters(self) -> None:
        """Zeroes the end of each branch of a lean block, so it must follow the resets of the submodules."""
        if self.share is not None:
            ends = [module for name, module in self.named_modules() if name in ("mixer.out", "cross.out", "mlp.down")]
            for parameter in (self.share, *nn.ModuleList(ends).parameters()):
                nn.init.zeros_(parameter)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        grid: tuple[int, ...] | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
        pairs: Any = None,
        documents: Tensor | None = None,
        first: Tensor | None = None,
        source: Source | None = None,
    ) -> Tensor:
        """(batch, tokens, dim) in and out, or (points, dim) with their `pairs`. `queries` are the rows to compute.

        `first` is the input of the stack, for a lean block, and `source` is for a decoder's.
        """
        layout, x = self.layout, self._with_share(x, first)
        if layout.mlp == "before":
            x = self._feed_forward(x)
        if pairs is None:
            packed = {} if documents is None else {"documents": documents}
            mixed = self.mixer(self._mixer_input(x), mask=mask, grid=grid, cache=cache, queries=queries, **packed)
        else:
            mixed = self.mixer(self._mixer_input(x), pairs)
        if layout.residual:
            mixed = (x if queries is None else x[:, queries[0] : queries[1]]) + self._branch(mixed, self.mixer_scale)
        x = self.mixer_norm(mixed) if layout.norm == "post" else mixed
        x = x if self.cross is None else self.cross(x, source, first)
        return self._feed_forward(x) if layout.mlp == "after" else x

    def attention_weights(
        self, x: Tensor, *, mask: Tensor | None = None, grid: tuple[int, ...] | None = None, first: Tensor | None = None
    ) -> Tensor | None:
        """The mixer's (batch, heads, tokens, tokens) weights for this block's input, if it has any."""
        weights: Any = getattr(self.mixer, "attention_weights", None)
        return None if weights is None else weights(self._mixer_input(self._with_share(x, first)), mask=mask, grid=grid)

    def _with_share(self, x: Tensor, first: Tensor | None) -> Tensor:
        return x if first is None or self.share is None else torch.addcmul(x, first, self.share)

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
