"""Ordinary self-attention, the baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor

from translution import checks
from translution.geometry import Geometry, Region, Stencil
from translution.mixers.base import Grid, join_heads
from translution.mixers.cache import Features
from translution.mixers.dot_product import DotProductMixer
from translution.mixers.positions import POSITION_TERMS, sharing_of
from translution.mixers.softmax import SoftmaxMixer
from translution.ops import rope

POSITIONS = ("absolute", "none", "rope", *POSITION_TERMS)


class Attention(DotProductMixer):
    """Multi-head attention, on fused kernels unless its positions change the scores pair by pair.

    `position="absolute"` asks the model for learned positions. `radius` clips the offsets of "shaw" and "swin".
    `taps`, for all axes or for each, adds a depthwise convolution to Q, K and V, as in Primer (arXiv 2109.08668).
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
        taps: int | Sequence[int] | None = None,
        dropout: float = 0.0,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rows = sharing_of(checks.one_of("position", position, POSITIONS), radius, grid)
        geometry = Geometry.create(grid, causal=causal, class_token=class_token, max_distance=max_distance, **rows)
        super().__init__(
            dim,
            heads,
            geometry,
            head_dim=head_dim,
            parts=3,
            stencil=Stencil.empty(geometry) if taps is None else Stencil.of_taps(geometry, taps),
            conv=taps is not None,
            rope=position == "rope",
            dropout=dropout,
            backend=backend,
            device=device,
            dtype=dtype,
        )
        if self.rope:
            rope.check_width(self.head_dim, len(geometry.axes))
        if position == "swin" and not all(axis.any_length for axis in geometry.axes):
            self.supports = tuple(ability for ability in self.supports if ability != "larger")
        self.wants_positions = position == "absolute"
        self.reset_parameters()
        self.relative = (
            POSITION_TERMS[position](geometry, self.head_dim, heads, self.out.bias)
            if position in POSITION_TERMS
            else None
        )

    def why_not(self, ability: str) -> str:
        return "position=swin has a bias for each offset of that grid alone; give it a radius"

    def _scores(self, own: Features, others: Features, region: Region) -> Tensor:
        scores = super()._scores(own, others, region)
        return scores if self.relative is None else self.relative.scores(scores, own["q"], region)

    def _weights(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        weights = super()._weights(own, others, region, mask)
        return weights if self.relative is None else self.relative.weights(weights, region, mask)

    def _values(self, weights: Tensor, others: Features, region: Region) -> Tensor:
        values = weights @ others["v"]
        return join_heads(values if self.relative is None else self.relative.values(values, weights, region))

    def _attend_region(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        kind = DotProductMixer if self.relative is None else SoftmaxMixer
        return kind._attend_region(self, own, others, region, mask)

    def _attend(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        kind = DotProductMixer if self.relative is None else SoftmaxMixer
        return kind._attend(self, own, others, region, mask)
