"""One call of a softmax mixer, once checked: its inputs, its pairs, and the steps that every such layer takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from translution.geometry import Pairs
from translution.geometry.rules import Span
from translution.geometry.stencil import Stencil
from translution.layers.core.cache import Cache
from translution.ops import rope
from translution.ops.relative.definition import Problem
from translution.ops.window.definition import Window

ABSENT = (None, None, None)


class Extras(NamedTuple):
    """What `attention_weights` and `AsMultiheadAttention` ask of a call beyond its other arguments."""

    value_source: Tensor | None = None  # where the values come from, if not from `source`
    bias: Tensor | None = None  # added to the scores. It broadcasts over (batch, heads, queries, keys).
    need_weights: bool = False  # whether `forward` returns the attention weights too
    dropout: bool = True  # False turns it off in training


NO_EXTRAS = Extras()


class Call(NamedTuple):
    inputs: tuple[Any, Any, Any]  # for the queries, the keys and the values, with any padding zeroed
    pairs: Pairs
    heads: int
    options: tuple[float, str, bool]  # a `Problem`'s dropout, backend and need_weights
    mask: Tensor | None  # as it was given
    start: int  # the number of the input's first token: 0, except in decoding
    outputs: Span | None  # the input's tokens that get an output, if not all
    cache: Cache | None
    places: tuple[Tensor | None, Tensor | None] = (None, None)  # of the real queries and keys, if padded to one grid

    def project(self, linear: Callable[[Tensor], Tensor], widths: Sequence[int]) -> list[Any]:
        """A fused projection's parts for the queries, the keys and the values. A part of width 0 is None."""
        parts: list[Any] = []
        previous = projected = None
        for index, (x, width) in enumerate(zip(self.inputs, widths, strict=True)):
            if width and x is not previous:
                previous, projected = x, linear(x).split_with_sizes(widths, 2)
            parts.append(projected[index] if width and projected else None)
        return parts

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE, on (batch, heads, tokens, head_dim)."""
        return rope.rotate(q, k, self.pairs.region.grid, self.pairs.geometry.class_token, self.start)

    def output_rows(self, x: Any) -> Any:
        """The part of `x`, with the input's tokens on its last axis but one, for the tokens that get an output."""
        return x if self.outputs is None or x is None else x[..., self.outputs[0] : self.outputs[1], :]

    def window(
        self, x: Tensor, stencil: Stencil, widths: tuple[int, ...], head_dim: int = 0, outputs: Span | None = None
    ) -> tuple[Tensor, Window]:
        """The input of a window sum, after any cached tokens that it reaches, and the window for these `outputs`."""
        grid, mask, (start, stop), held = self.pairs.region.grid, self.mask, outputs or (0, x.shape[1]), 0
        if self.cache is not None:
            held = min(stencil.behind[0], self.start)
            x, grid = self.cache.recent(widths, x, held) if stencil.behind[0] else x, (held + x.shape[1],)
        first = self.start - held
        sees = None if mask is None or mask.ndim == 2 else lambda query, key: mask[:, first + query, first + key]
        return x, Window(stencil, grid, (held + start, held + stop), widths, head_dim, first, sees, self.options[1])

    def problem(
        self, scale: float, dense: Sequence[Any], per_pair: Sequence[Any] = ABSENT, tables: Sequence[Any] = ABSENT
    ) -> Problem:
        """From the parts of Q, K and V. It keeps the queries that get an output, and adds cached keys and values."""
        (q, k, v), (xq, xk, xv) = dense, per_pair
        if self.cache is not None:
            k, xk, v, xv = self.cache.extend([k, xk, v, xv], self.pairs.geometry.axes[0].max_distance)
        q, xq = self.output_rows(q), self.output_rows(xq)
        return Problem._make([self.pairs, self.heads, scale, q, k, v, xq, xk, xv, *tables, *self.options])

    def result(self, y: Tensor, weights: Any) -> Any:
        """What `forward` returns: `y`, with the weights if they were asked for."""
        queries, keys = [slice(None) if places is None else places for places in self.places]
        y = y if self.places[0] is None else y[:, queries]
        return (y, weights[:, :, queries][..., keys]) if self.options[2] else y


def spread(x: Tensor, axis: int, places: Tensor | None, size: int) -> Tensor:
    """`x` with `size` tokens on `axis`: its own at these `places`, and zeros between them."""
    if places is None:
        return x
    return torch.index_copy(x.new_zeros(*x.shape[:axis], size, *x.shape[axis + 1 :]), axis, places, x)
