"""A decoder's attention over an encoder's output."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution.geometry.stencil import Stencil
from translution.ops.window.definition import Window
from translution.ops.window.operator import window_sum

# Stored models depend on these.
REACH = 32  # offsets past this share a score
GAIN = 4.0  # of the weights of offsets, which so learn that much faster
_NEIGHBOURS = Stencil((1,), (1,), False, 0)


class Source(NamedTuple):
    """What the encoder made of a batch. A decoder's batch may have several rows for each of its rows, in order."""

    states: Tensor  # (batch, tokens, dim)
    mask: Tensor | None  # (batch, tokens)
    values: Tensor | None = None  # if they are not made from the states
    projected: dict[nn.Module, tuple[Tensor, ...]] | None = None  # while decoding, each layer's keys and values
    start: int = 0  # the place of the decoder's first new token

    def select(self, rows: Tensor) -> "Source":
        states, mask, values = (None if x is None else x[rows] for x in (self.states, self.mask, self.values))
        assert states is not None
        projected = {layer: tuple(x[rows] for x in own) for layer, own in (self.projected or {}).items()}
        return Source(states, mask, values, projected)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """(rows, tokens, width) for such queries. A sentence's rows count as more tokens, and share its keys.

        `bias` is (heads, tokens, source tokens).
        """
        heads_of = [x.reshape(len(k), -1, heads, x.shape[-1] // heads).transpose(1, 2) for x in (q, k, v)]
        mask = None if self.mask is None else self.mask[:, None, None]
        if bias is not None:
            bias = bias.to(q.dtype).repeat(1, len(q) // len(k), 1)[None]
            mask = bias if mask is None else bias.where(mask, -torch.inf)
        out = F.scaled_dot_product_attention(heads_of[0], heads_of[1], heads_of[2], mask, scale=scale)
        return out.transpose(1, 2).reshape(q.shape)


class CrossAttention(nn.Module):
    """A residual branch after a norm, as in the Transformer, with weights for relative offsets on both of its sides.

    Keys and values add a depthwise sum over a source token and its two neighbours, so a query can ask for the word
    after the one that it has just translated. Each head adds a score for the offset from the query's place to the
    key's. Each head's queries and keys are normalised.
    """

    def __init__(self, dim: int, heads: int, head_dim: int, norm: nn.Module, dropout: float, backend: str) -> None:
        super().__init__()
        self.heads, self.norm, self.dropout, self.backend = heads, norm, nn.Dropout(dropout), backend
        self.query, self.proj = (nn.Linear(dim, count * heads * head_dim, bias=False) for count in (1, 2))
        self.out = nn.Linear(heads * head_dim, dim, bias=False)
        self.near_weight = nn.Parameter(torch.empty(3, 2 * heads * head_dim))
        self.offset_scores = nn.Parameter(torch.empty(heads, 2 * REACH + 1))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The first head begins by expecting the source's order, and the last expects nothing."""
        self.near_weight.zero_()
        slopes = 0.4 / GAIN * torch.linspace(1, 0, self.heads).square()
        self.offset_scores.copy_(-slopes[:, None] * torch.arange(-REACH, REACH + 1).abs())

    def forward(self, x: Tensor, source: Source, first: Tensor) -> Tensor:
        if self not in (projected := {} if source.projected is None else source.projected):
            projected[self] = self._keys_and_values(source)
        q, (k, v) = self._unit(self.query(self.norm(x))), projected[self]
        queries, keys = (torch.arange(own.shape[1], device=x.device) for own in (q, k))
        offsets = (keys - (source.start + queries[:, None])).clamp(-REACH, REACH)
        bias = F.embedding(offsets + REACH, GAIN * self.offset_scores.T).movedim(2, 0)
        return x + self.dropout(self.out(source.attend(q, k, v, self.heads, bias=bias)))

    def _keys_and_values(self, source: Source) -> tuple[Tensor, Tensor]:
        both = self.proj(source.states if source.mask is None else source.states.where(source.mask[..., None], 0))
        _, tokens, width = both.shape
        window = Window(_NEIGHBOURS, (tokens,), (0, tokens), (width // 2,) * 2, backend=self.backend)
        k, v = window_sum(both, GAIN * self.near_weight, window)
        return self._unit(k), v

    def _unit(self, x: Tensor) -> Tensor:
        heads = x.unflatten(2, (self.heads, -1))
        return F.layer_norm(heads, heads.shape[3:]).flatten(2).to(x.dtype)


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
