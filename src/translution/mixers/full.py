"""The full layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from translution.geometry import Geometry, Region
from translution.mixers.base import Grid, join_heads
from translution.mixers.cache import Features
from translution.mixers.translution_base import TranslutionBase


class Translution(TranslutionBase):
    """Self-attention with its own Q, K and V matrix for every relative offset (arXiv 2510.10060).

    Args:
        dim: the width of a token.
        heads: the number of attention heads.
        grid: the shape that the tokens lie on, row-major: a length, or one size per axis.
        head_dim: the width of a head, by default `dim // heads`.
        causal: each token sees only itself and those before it.
        class_token: the input starts with one more token, which has no position.
        relative: which of "q", "k" and "v" have a table. The others are one matrix.
        rope: rotary positions on Q and K. Needs `relative="v"`.
        sharing: how offsets share rows: "none", "clip", "log", "wrap" or "absolute".
        radius: for "clip" and "log", the distance up to which each offset has its own row.
        max_distance: pairs further apart on any axis do not attend.
        dropout: the rate at which attention weights are dropped in training.
        init: the variance of table entries: "lecun" is 1 / in, and "paper" is 1 / (3 · in · out).
        backend: "auto", "reference", "torch", "native" or "triton".

    `sharing`, `radius` and `max_distance` take one value, or one per axis.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        head_dim: int | None = None,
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
        super().__init__(dim, heads, geometry, head_dim, rope, dropout, relative, init, backend)
        self._relative_scores = "q" in relative or "k" in relative
        if rope and self._relative_scores:
            raise ValueError(f"rope=True needs relative='v' in the full layer, got {relative!r}; α allows any")
        self._add_tables(dim, self.inner, device, dtype)
        self._plain = [letter for letter in "qkv" if letter not in relative]
        if self._plain:
            self.proj = nn.Linear(dim, len(self._plain) * self.inner, bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, dim, device=device, dtype=dtype)

    def _features(self, x: Tensor) -> tuple[Features, Features]:
        others = dict(zip(self._plain, self._split_heads(self.proj(x)), strict=True)) if self._plain else {}
        own = {"x": x} if "q" in self.relative else {"q": others.pop("q")}
        if "k" in self.relative or "v" in self.relative:
            others["x"] = x
        return own, others

    def _scores(self, own: Features, others: Features, region: Region) -> Tensor:
        if not self._relative_scores:
            return super()._scores(own, others, region)
        xq = join_heads(own["q"]) if self.q_table is None else own["x"]
        xk = join_heads(others["k"]) if self.k_table is None else others["x"]
        return self._pair_scores(xq * self.head_dim**-0.5, xk, region)

    def _values(self, weights: Tensor, others: Features, region: Region) -> Tensor:
        if self.v_table is None:
            return super()._values(weights, others, region)
        return self._pair_values(weights, others["x"], region)
