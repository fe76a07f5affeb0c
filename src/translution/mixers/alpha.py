"""The α layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry, Region
from translution.mixers.base import Grid, join_heads
from translution.mixers.blockwise import allowed_pairs
from translution.mixers.cache import Features
from translution.mixers.translution_base import TranslutionBase
from translution.ops import dense
from translution.ops.step import alpha_step


class AlphaTranslution(TranslutionBase):
    """Ordinary attention plus a narrow Translution, under one softmax (arXiv 2510.10060).

    The narrow branch is `rank` wide in each head, so a table's matrices are `rank · heads` square. `rope` turns the
    dense Q and K, whatever `relative` is. All other options are those of `Translution`.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        rank: int = 8,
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
        self.rank = checks.integer("rank", rank)
        width = self.rank * self.heads
        self._add_tables(width, width, device, dtype)
        self._narrow = ["u", "w"] * ("q" in relative or "k" in relative) + ["z"] * ("v" in relative)
        self.proj = nn.Linear(dim, 3 * self.inner, bias=False, device=device, dtype=dtype)
        if self._narrow:
            self.down = nn.Linear(dim, len(self._narrow) * width, bias=False, device=device, dtype=dtype)
        if "v" in relative:
            self.up = nn.Linear(width, self.inner, bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, dim, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.rank}"

    def _features(self, x: Tensor) -> tuple[Features, Features]:
        q, k, v = self._split_heads(self.proj(x))
        own, others = {"q": q}, {"k": k, "v": v}
        if self._narrow:
            others.update(zip(self._narrow, self.down(x).chunk(len(self._narrow), 2), strict=True))
        if "u" in others:
            own["u"] = others.pop("u")
        return own, others

    @property
    def _scale(self) -> float:
        return self.head_dim**-0.5 / 2

    def _narrow_scores(self, own: Features, others: Features, region: Region) -> Tensor:
        return self._pair_scores(own["u"] * self._scale, others["w"], region)

    def _add_narrow_values(self, mixed: Tensor, weights: Tensor, others: Features, region: Region) -> Tensor:
        if self.v_table is None:
            return mixed
        return (mixed + self.up(self._pair_values(weights, others["z"], region))) * 0.5

    def _scores(self, own: Features, others: Features, region: Region) -> Tensor:
        if "u" not in own:
            return super()._scores(own, others, region)
        return self._narrow_scores(own, others, region).add_((own["q"] * self._scale) @ others["k"].mT)

    def _values(self, weights: Tensor, others: Features, region: Region) -> Tensor:
        return self._add_narrow_values(super()._values(weights, others, region), weights, others, region)

    def _attend(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        """Takes a fused CPU kernel where one applies."""
        if "u" not in own or (self.training and self.dropout):
            return super()._attend(own, others, region, mask)
        q, k, v = own["q"], others["k"], others["v"]
        if "z" in others and not torch.compiler.is_compiling() and q.shape[2] == 1:
            features, tables = (q, k, v, own["u"], others["w"], others["z"]), (self.q_table, self.k_table, self.v_table)
            if both := alpha_step(features, tables, self.geometry, region, mask, self._scale, self.backend):
                return both[0].lerp_(self.up(both[1]), 0.5)
        if not dense.takes(self.backend, q, k, v):
            return super()._attend(own, others, region, mask)
        allowed = allowed_pairs(self.geometry, region, mask, q.device)
        weights, mixed = dense.attend(self._narrow_scores(own, others, region), q, k, v, allowed, self._scale)
        return self._add_narrow_values(join_heads(mixed), weights, others, region)
