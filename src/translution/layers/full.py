"""The full layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from translution.geometry import Geometry
from translution.layers.core.base import Grid
from translution.layers.core.cache import Cache
from translution.layers.core.softmax import NO_EXTRAS, Extras
from translution.layers.core.tables import TranslutionBase
from translution.ops import relative_attention
from translution.ops.relative.definition import split_heads


class Translution(TranslutionBase):
    """Self-attention with its own Q, K and V matrix for every relative offset (arXiv 2510.10060).

        q_ij, k_ij, v_ij = x_i · Tq[δ],  x_j · Tk[δ],  x_j · Tv[δ]        where δ is the offset from j to i
        y_i = Linear(Σ_j softmax_j(q_ij · k_ij / √head_dim) v_ij)         for each head

    Args:
        dim: the width of a token.
        heads: the number of attention heads.
        grid: the shape that the tokens lie on, row-major: a length, or one size per axis.
        head_dim: the width of a head, by default `dim // heads`.
        kv_heads: the heads of K and V, which must divide `heads`. By default `heads`. The K and V tables shrink, but
            are widened for each call, so it saves parameters and no time.
        causal: each token sees only itself and those before it, in row-major order. Not with `class_token`.
        class_token: the input starts with one more token, which has no position.
        relative: which of "q", "k" and "v" have a table. The others are one bias-free matrix.
        rope: rotary positions on Q and K. Needs `relative="v"`. The base is 10,000, channel `t` pairs with
            `t + head_dim / 2`, and the axes share the angles evenly, in order.
        sharing: how offsets share rows: "none", "clip", "log", "wrap" or "absolute".
        radius: for "clip" and "log", the distance up to which each offset has its own row.
        max_distance: pairs further apart on any axis do not attend, and have no rows. The class token is exempt.
        dropout: the rate at which attention weights are dropped in training.
        init: the variance of table entries: "lecun" is 1 / in, and "paper" is 1 / (3 · in · out).
        backend: "auto", "reference", "torch", "native" or "triton". It is not part of the `state_dict`.

    `sharing`, `radius` and `max_distance` take one value, or one per axis.

    Raises:
        ValueError: for an option or an input that does not fit. The message names it.
        MemoryError: before they are allocated, if the tables would not fit.

    Example:
        layer = Translution(32, heads=2, grid=(7, 7), class_token=True)
        y = layer(torch.randn(8, 50, 32))  # (8, 50, 32)
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        head_dim: int | None = None,
        kv_heads: int | None = None,
        causal: bool = False,
        class_token: bool = False,
        relative: str = "qkv",
        rope: bool = False,
        sharing: str | Sequence[str] = "none",
        radius: int | Sequence[int | None] | None = None,
        max_distance: int | Sequence[int | None] | None = None,
        dropout: float = 0.0,
        init: str = "lecun",
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = Geometry.create(
            grid, causal=causal, class_token=class_token, sharing=sharing, radius=radius, max_distance=max_distance
        )
        super().__init__(dim, heads, geometry, head_dim, kv_heads, dropout)
        self._set_options(relative, rope, init, backend)
        if rope and ("q" in relative or "k" in relative):
            raise ValueError(f"rope=True needs relative='v' in the full layer, got {relative!r}; α allows any")
        widths = {"q": self.inner, "k": self.kv_inner, "v": self.kv_inner}
        self._add_tables(dim, widths, device, dtype)
        self._proj_widths = [0 if letter in relative else width for letter, width in widths.items()]
        if any(self._proj_widths):
            self.proj = nn.Linear(dim, sum(self._proj_widths), bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, dim, device=device, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        grid: Grid | None = None,
        source: Tensor | None = None,
        source_grid: Grid | None = None,
        source_mask: Tensor | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """(batch, tokens, dim) in and out. `cache`, `queries` and `extras` serve the built-in models, and may change.

        Args:
            x: row-major over the grid, after the class token if there is one.
            mask: boolean, and True for what takes part: (batch, tokens) for padding, or (batch, tokens, tokens) for
                pairs, with the class token. Padded inputs are zeroed first, so even NaN is harmless there, and they
                keep their places on the grid. A query with no keys gives the last Linear's bias.
            documents: (batch, tokens) integers, for sequences that are packed into one row, on one axis. Each run of
                equal ids is a document, and gets the outputs that it would get alone.
            grid: this input's shape, if it is not the one built for. A 1-D layer reads it from `x`. A larger grid needs
                "clip" or "log" sharing, or a `max_distance`.
            source: (batch, source tokens, dim), for cross-attention: the keys and values come from it. It lies on the
                axes of `x` and starts at the origin, with its own class token if the layer has one. A causal query
                sees the source up to its own position.
            source_grid: the source's shape. On one axis it is its length; on more, it defaults to the grid of `x`.
                Where the grids differ after the first axis, the call costs what the wider one would.
            source_mask: (batch, source tokens) for padding, or (batch, tokens, source tokens) for pairs. `mask` is then
                only the padding of `x`.
        """
        call = self._prepare(x, mask, documents, grid, cache, queries, extras)
        call = self._with_source(call, source, source_grid, source_mask, extras.value_source)
        (xq, xk, xv), tables = call.inputs, (self.q_table, self._repeat(self.k_table), self._repeat(self.v_table))

        # A letter with a table is multiplied pair by pair. One without is projected once, as in attention.
        q, k, v = call.project(self.proj, self._proj_widths) if any(self._proj_widths) else (None, None, None)
        if q is None or k is None:
            q, k, xq, xk = None, None, xq if q is None else q, xk if k is None else self._repeat(k)
        else:
            q, k, xq, xk = split_heads(q, self.head_dim), split_heads(k, self.head_dim), None, None
            q, k = call.rotate(q, k) if self.rope else (q, k)
        v, xv = (None, xv) if v is None else (split_heads(v, self.head_dim), None)

        mixed = relative_attention(call.problem(self.head_dim**-0.5, (q, k, v), (xq, xk, xv), tables))
        return call.result(self.out(mixed.per_pair if v is None else mixed.dense), mixed.weights)

    def _repeat(self, x: Any) -> Any:
        """Widens a last axis of `kv_heads × head_dim` to `heads × head_dim`. None stays None."""
        if x is None or (group := self.heads // self.kv_heads) == 1:
            return x
        return x.unflatten(-1, (self.kv_heads, self.head_dim)).repeat_interleave(group, -2).flatten(-2)
