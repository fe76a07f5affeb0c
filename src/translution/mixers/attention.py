"""Ordinary self-attention, the baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from translution import checks
from translution.geometry import Geometry, Window
from translution.mixers.base import ABILITIES, Grid, join_heads
from translution.mixers.blockwise import allowed_pairs, fused_attention, mask_of
from translution.mixers.cache import Features
from translution.mixers.positions import RELATIVE, sharing_of
from translution.mixers.softmax import SoftmaxMixer

POSITIONS = ("absolute", "none", "rope", *RELATIVE)


class Attention(SoftmaxMixer):
    """Multi-head attention, on PyTorch's fused kernels unless its positions change the scores pair by pair.

    `position="absolute"` asks the model for learned positions. `radius` clips the offsets of "shaw" and "swin".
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
        position: str = "absolute",
        radius: int | Sequence[int] | None = None,
        max_distance: int | Sequence[int | None] | None = None,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rows = sharing_of(checks.one_of("position", position, POSITIONS), radius, grid)
        geometry = Geometry.create(grid, causal=causal, class_token=class_token, max_distance=max_distance, **rows)
        super().__init__(dim, heads, geometry, head_dim, position == "rope", dropout)
        if position != "swin":
            self.supports = tuple(ABILITIES)
        self.wants_positions = position == "absolute"
        self.proj = nn.Linear(dim, 3 * self.inner, bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, dim, device=device, dtype=dtype)
        self.relative = (
            RELATIVE[position](geometry, self.head_dim, heads, self.out.bias) if position in RELATIVE else None
        )

    def why_not(self, ability: str) -> str:
        return "position=swin has a bias for each offset of that grid alone; give it a radius"

    def _features(self, x: Tensor) -> tuple[Features, Features]:
        q, k, v = self._split_heads(self.proj(x))
        return {"q": q}, {"k": k, "v": v}

    def _scores(self, own: Features, others: Features, window: Window) -> Tensor:
        scores = super()._scores(own, others, window)
        return scores if self.relative is None else self.relative.scores(scores, own["q"], window)

    def _weights(self, own: Features, others: Features, window: Window, mask: Tensor | None) -> Tensor:
        weights = super()._weights(own, others, window, mask)
        return weights if self.relative is None else self.relative.weights(weights, window, mask)

    def _values(self, weights: Tensor, others: Features, window: Window) -> Tensor:
        values = weights @ others["v"]
        return join_heads(values if self.relative is None else self.relative.values(values, weights, window))

    def _attend_window(self, own: Features, others: Features, window: Window, mask: Tensor | None) -> Tensor:
        if self.relative is not None or self.geometry.limited or (self.geometry.causal and mask is not None):
            return super()._attend_window(own, others, window, mask)
        return self._attend(own, others, window, mask_of(mask, window))  # the fused kernel keeps no scores

    def _attend(self, own: Features, others: Features, window: Window, mask: Tensor | None) -> Tensor:
        if self.relative is not None:
            return super()._attend(own, others, window, mask)
        q, k, v, rate = own["q"], others["k"], others["v"], self.dropout if self.training else 0.0
        if mask is None and not self.geometry.limited and window.keys == (window.queries,):
            return join_heads(scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=self.geometry.causal))
        allowed = allowed_pairs(self.geometry, window, mask, q.device)
        return join_heads(fused_attention(q, k, v, allowed, rate, mask is not None))
