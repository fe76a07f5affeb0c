"""A decoder's attention over an encoder's output."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn


class Source(NamedTuple):
    """What the encoder made of a batch. A decoder's batch may have several rows for each of its rows, in order."""

    states: Tensor  # (batch, tokens, dim)
    mask: Tensor | None  # (batch, tokens)
    values: Tensor | None = None  # if they are not made from the states
    projected: dict[nn.Module, Tensor] | None = None  # while decoding, each layer's keys and values

    def select(self, rows: Tensor) -> "Source":
        states, mask, values = (None if x is None else x[rows] for x in (self.states, self.mask, self.values))
        assert states is not None
        return Source(states, mask, values, {layer: x[rows] for layer, x in (self.projected or {}).items()})

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float | None = None) -> Tensor:
        """(rows, tokens, width) for such queries. A sentence's rows count as more tokens, and share its keys."""
        heads_of = [x.reshape(len(k), -1, heads, x.shape[-1] // heads).transpose(1, 2) for x in (q, k, v)]
        mask = None if self.mask is None else self.mask[:, None, None]
        out = F.scaled_dot_product_attention(heads_of[0], heads_of[1], heads_of[2], mask, scale=scale)
        return out.transpose(1, 2).reshape(q.shape)


class CrossAttention(nn.Module):
    """A residual branch after a norm, as in the Transformer."""

    def __init__(self, dim: int, heads: int, head_dim: int, norm: nn.Module, dropout: float) -> None:
        super().__init__()
        self.heads, self.norm, self.dropout = heads, norm, nn.Dropout(dropout)
        self.query, self.proj = (nn.Linear(dim, count * heads * head_dim, bias=False) for count in (1, 2))
        self.out = nn.Linear(heads * head_dim, dim, bias=False)

    def forward(self, x: Tensor, source: Source, first: Tensor) -> Tensor:
        if self not in (projected := {} if source.projected is None else source.projected):
            projected[self] = self.proj(source.states)
        k, v = projected[self].chunk(2, -1)
        return x + self.dropout(self.out(source.attend(self.query(self.norm(x)), k, v, self.heads)))


class KeepingLinear(nn.Linear):
    """It starts with the variance of its input, as in ConvS2S."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.in_features**-0.5)
        nn.init.zeros_(self.bias)


class MultiStepAttention(nn.Module):
    """ConvS2S's (arXiv 1705.03122, 3.3 and 3.4). The query adds the decoder's `first` tokens, and there is one head."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query, self.out = KeepingLinear(dim, dim), KeepingLinear(dim, dim)

    def forward(self, x: Tensor, source: Source, first: Tensor) -> Tensor:
        assert source.values is not None
        context = source.attend((self.query(x) + first) * 0.5**0.5, source.states, source.values, 1, scale=1)
        return (x + self.out(context)) * 0.5**0.5
