"""The one block of every model, handed its mixer."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from translution.mixers.base import Mixer
from translution.mixers.cache import Cache


class Block(nn.Module):
    """Pre-norm residual mixer, then pre-norm residual GELU MLP."""

    def __init__(self, mixer: Mixer, dim: int, *, mlp_dim: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.mixer_norm = nn.LayerNorm(dim)
        self.mixer = mixer
        self.mlp_norm = nn.LayerNorm(dim)
        self.mlp = nn.Sequential(
            OrderedDict(
                up=nn.Linear(dim, mlp_dim), gelu=nn.GELU(), dropout=nn.Dropout(dropout), down=nn.Linear(mlp_dim, dim)
            )
        )
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        grid: tuple[int, ...] | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
    ) -> Tensor:
        """(batch, tokens, dim) in and out. With `queries=(start, stop)`, only those rows are computed."""
        mixed = self.mixer(self.mixer_norm(x), mask=mask, grid=grid, cache=cache, queries=queries)
        if queries is not None:
            x = x[:, queries[0] : queries[1]]
        x = x + self.dropout(mixed)
        return x + self.dropout(self.mlp(self.mlp_norm(x)))

    def attention_weights(
        self, x: Tensor, *, mask: Tensor | None = None, grid: tuple[int, ...] | None = None
    ) -> Tensor:
        """The mixer's (batch, heads, tokens, tokens) weights for this block's input."""
        mixer: Any = self.mixer
        return mixer.attention_weights(self.mixer_norm(x), mask=mask, grid=grid)
