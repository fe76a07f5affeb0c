"""What attention and the depthwise layer share: tokens projected once, with an optional convolution and RoPE."""

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry, Neighbours, Region, Stencil
from translution.geometry.rules import Span
from translution.mixers.base import ABILITIES, join_heads
from translution.mixers.blockwise import allowed_pairs, fused_attention, mask_of
from translution.mixers.cache import Cache, Features
from translution.mixers.softmax import SoftmaxMixer
from translution.ops import BACKENDS
from translution.ops.attention import plain_attention
from translution.ops.window import convolve_and_rotate


class DotProductMixer(SoftmaxMixer):
    """`proj` gives `parts` features of each token, starting with Q, K and V. With `conv`, each is convolved."""

    def __init__(
        self,
        dim: int,
        heads: int,
        geometry: Geometry,
        *,
        head_dim: int | None,
        parts: int,
        stencil: Stencil,
        conv: bool,
        rope: bool,
        dropout: float,
        backend: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(dim, heads, geometry, head_dim, rope, dropout)
        self.supports = tuple(ABILITIES)
        self.backend = checks.one_of("backend", backend, BACKENDS)
        self.parts, self.stencil = parts, stencil
        self.proj = nn.Linear(dim, parts * self.inner, bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, dim, device=device, dtype=dtype)
        self.conv_weight = self._window_weight(parts) if conv else None

    def reset_parameters(self) -> None:
        if self.conv_weight is not None:
            bound = len(self.conv_weight) ** -0.5
            nn.init.uniform_(self.conv_weight, -bound, bound)

    def _window_weight(self, parts: int) -> nn.Parameter:
        return nn.Parameter(self.out.bias.new_empty(len(self.stencil.offsets), parts * self.inner))

    def _project(self, x: Tensor, mask: Tensor | None, region: Region, cache: Cache | None) -> tuple[Tensor, ...]:
        """The parts for each token of `x`, as (batch, tokens, heads × head_dim). Padding in `x` must be zero."""
        features, weight, end = self.proj(x), self.conv_weight, region.keys[0][1]
        if weight is None and not self.rope:
            return features.chunk(self.parts, 2)
        if cache is not None and weight is not None:
            features = cache.after_recent(features, self.stencil.behind[0])
        first = end - features.shape[1]
        near = self._neighbours(region, mask, first, (end - x.shape[1], end))
        head_dim = self.head_dim * self.rope
        return convolve_and_rotate(
            features, weight, near, parts=self.parts, head_dim=head_dim, position=first, backend=self.backend
        )

    def _neighbours(self, region: Region, mask: Tensor | None, first: int, outputs: Span) -> Neighbours:
        """For a sum over the tokens from `first` on, which is 0 except in decoding, with results at `outputs`."""
        grid, (start, stop) = region.grid, outputs
        pairs = None if mask is None or mask.ndim == 2 else mask[:, start:stop, first:]
        return Neighbours(self.stencil, (grid[0] - first, *grid[1:]), (start - first, stop - first), pairs)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(x.shape[0], x.shape[1], self.heads, self.head_dim).transpose(1, 2)

    def _placed_features(
        self, x: Tensor, mask: Tensor | None, region: Region, cache: Cache | None
    ) -> tuple[Features, Features]:
        q, k, v = map(self._by_head, self._project(x, mask, region, cache)[:3])
        return {"q": q}, {"k": k, "v": v}

    def _attend_region(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        if self.geometry.limited or (self.geometry.causal and mask is not None):
            return super()._attend_region(own, others, region, mask)
        return self._attend(own, others, region, mask_of(mask, region))  # the fused kernels keep no scores

    def _attend(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        q, k, v, rate = own["q"], others["k"], others["v"], self.dropout if self.training else 0.0
        if mask is None and not self.geometry.limited and region.keys == (region.queries,):
            return join_heads(plain_attention(q, k, v, self.geometry.causal, rate, self.backend))
        allowed = allowed_pairs(self.geometry, region, mask, q.device)
        if allowed is None:
            return join_heads(plain_attention(q, k, v, False, rate, self.backend))
        return join_heads(fused_attention(q, k, v, allowed, rate, mask is not None))
