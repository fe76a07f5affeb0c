"""The α layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry, Window
from translution.mixers.base import Grid
from translution.mixers.cache import Features
from translution.mixers.relative import RelativeMixer


class AlphaTranslution(RelativeMixer):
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
        self.rank = checks.whole("rank", rank)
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

    def _scores(self, own: Features, others: Features, window: Window) -> Tensor:
        if "u" not in own:
            return super()._scores(own, others, window)
        scale = self.head_dim**-0.5 / 2
        narrow = self._pair_scores(own["u"] * scale, others["w"], window)
        return narrow.add_((own["q"] * scale) @ others["k"].mT)

    def _values(self, weights: Tensor, others: Features, window: Window) -> Tensor:
        dense = super()._values(weights, others, window)
        if self.v_table is None:
            return dense
        narrow = self._pair_values(weights, others["z"], window)
        return (dense + self.up(narrow)) * 0.5
