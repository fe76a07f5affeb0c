"""The α layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry
from translution.layers import alpha_step
from translution.layers.core.base import Grid
from translution.layers.core.cache import Cache
from translution.layers.core.softmax import NO_EXTRAS, Extras
from translution.layers.core.tables import TranslutionBase
from translution.ops import relative_attention
from translution.ops.relative.definition import split_heads


def narrow_widths(relative: str, width: int) -> list[int]:
    """The widths of the narrow queries, keys and values: 0 for those that α with these letters lacks."""
    return [width * ("q" in relative or "k" in relative)] * 2 + [width * ("v" in relative)]


class AlphaTranslution(TranslutionBase):
    """Ordinary attention plus a narrow Translution, under one softmax (arXiv 2510.10060).

        Q, K, V = x · W        q, k, v = x · down        δ is the offset from j to i
        a_ij = softmax_j((Q_i · K_j + (q_i · Tq[δ]) · (k_j · Tk[δ])) / 2 / √head_dim)        for each head
        y_i = Linear((Σ_j a_ij V_j + (Σ_j a_ij v_j · Tv[δ]) · up) / 2)

    The narrow branch is `rank` wide in each head, so a table's matrices are `rank · heads` square. `rope` turns the
    dense Q and K, whatever `relative` is, and `kv_heads` groups the dense K and V.
    All other options are those of `Translution`.

    It is called as `Translution` is, with (batch, tokens, dim) in and out.

    Raises:
        ValueError: for an option or an input that does not fit. The message names it.
        MemoryError: before they are allocated, if the tables would not fit.

    Example:
        layer = AlphaTranslution(64, heads=4, grid=128, causal=True, sharing="log", radius=8)
        y = layer(torch.randn(2, 300, 64))  # (2, 300, 64)
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        rank: int = 8,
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
        self.rank = checks.integer("rank", rank)
        width = self.rank * self.heads
        self._add_tables(width, dict.fromkeys("qkv", width), device, dtype)
        self._proj_widths = [self.inner, self.kv_inner, self.kv_inner]
        self._down_widths = narrow_widths(relative, width)
        self.proj = nn.Linear(dim, sum(self._proj_widths), bias=False, device=device, dtype=dtype)
        if relative:
            self.down = nn.Linear(dim, sum(self._down_widths), bias=False, device=device, dtype=dtype)
        if "v" in relative:
            self.up = nn.Linear(width, self.inner, bias=False, device=device, dtype=dtype)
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
        """(batch, tokens, dim) in and out. The arguments are those of `Translution`."""
        call = self._prepare(x, mask, documents, grid, cache, queries, extras)
        call = self._with_source(call, source, source_grid, source_mask, extras.value_source)
        if (decoded := alpha_step.decode(self, call)) is not None:  # all that follows, in one kernel
            return decoded
        q, k, v = (split_heads(part, self.head_dim) for part in call.project(self.proj, self._proj_widths))
        q, k = call.rotate(q, k) if self.rope else (q, k)
        narrow = call.project(self.down, self._down_widths) if self.relative else (None, None, None)

        # Where there are two branches, the layer takes their mean.
        scale, tables = (
            self.head_dim**-0.5 / (1 if narrow[0] is None else 2),
            (self.q_table, self.k_table, self.v_table),
        )
        dense, per_pair, weights = relative_attention(call.problem(scale, (q, k, v), narrow, tables))
        return call.result(self.out(dense if per_pair is None else (dense + self.up(per_pair)) * 0.5), weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.rank}"
