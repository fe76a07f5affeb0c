"""Ordinary self-attention, the baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from translution import checks
from translution.geometry import Geometry, Window
from translution.mixers.base import Grid
from translution.mixers.blockwise import allowed_pairs, mask_of
from translution.mixers.cache import Features
from translution.mixers.softmax import SoftmaxMixer, join_heads

POSITIONS = ("absolute", "rope", "none")


class Attention(SoftmaxMixer):
    """Multi-head attention on PyTorch's fused kernels. `position="absolute"` asks the model for learned positions."""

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
        max_distance: int | Sequence[int | None] | None = None,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = Geometry.create(grid, causal=causal, class_token=class_token, max_distance=max_distance)
        super().__init__(
            dim, heads, geometry, head_dim, checks.one_of("position", position, POSITIONS) == "rope", dropout
        )
        self.wants_positions = position == "absolute"
        self.proj = nn.Linear(dim, 3 * self.inner, bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, dim, device=device, dtype=dtype)

    @property
    def any_length(self) -> bool:
        return True

    def _features(self, x: Tensor) -> tuple[Features, Features]:
        q, k, v = self._split_heads(self.proj(x))
        return {"q": q}, {"k": k, "v": v}

    def _attend_window(self, own: Features, others: Features, window: Window, mask: Tensor | None) -> Tensor:
        if self.geometry.limited or (self.geometry.causal and mask is not None):
            return super()._attend_window(own, others, window, mask)
        return self._attend(own, others, window, mask_of(mask, window))  # the fused kernel keeps no scores

    def _attend(self, own: Features, others: Features, window: Window, mask: Tensor | None) -> Tensor:
        q, k, v, rate = own["q"], others["k"], others["v"], self.dropout if self.training else 0.0
        if mask is None and not self.geometry.limited and window.keys == (window.queries,):
            return join_heads(scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=self.geometry.causal))
        allowed = allowed_pairs(self.geometry, window, mask, q.device)
        if mask is None or allowed is None:
            return join_heads(scaled_dot_product_attention(q, k, v, allowed, rate))
        some = allowed.any(-1, keepdim=True)
        return join_heads(scaled_dot_product_attention(q, k, v, allowed | ~some, rate) * some)
