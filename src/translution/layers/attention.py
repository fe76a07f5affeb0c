"""Ordinary self-attention, the baseline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from translution import checks
from translution.geometry import Geometry, Stencil
from translution.geometry.rules import is_unset
from translution.layers.core.base import Grid
from translution.layers.core.dot_product import DotProductMixer
from translution.layers.rivals.positions import POSITION_TERMS, sharing_of
from translution.ops import relative_attention, rope
from translution.ops.relative.blockwise import in_blocks
from translution.ops.relative.definition import Operand, Problem, split_heads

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
        kv_heads: int | None = None,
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
        super().__init__(dim, heads, geometry, head_dim, kv_heads, dropout)
        self.rope, self.wants_positions = position == "rope", position == "absolute"
        if self.rope:
            rope.check_width(self.head_dim, len(geometry.axes))
        if position == "swin" and not all(axis.any_length for axis in geometry.axes):
            self.supports = tuple(ability for ability in self.supports if ability != "larger")
        taps = None if is_unset(taps) else taps
        stencil = Stencil.empty(geometry) if taps is None else Stencil.of_taps(geometry, taps)
        widths = self.inner, self.kv_inner, self.kv_inner
        self._add_projections(widths, stencil, conv=taps is not None, backend=backend, device=device, dtype=dtype)
        self.reset_parameters()
        term = POSITION_TERMS.get(position)
        self.relative = term and term(geometry, self.head_dim, heads, self.out.bias)  # a key of stored models

    def forward(self, x: Tensor, *, mask: Tensor | None = None, grid: Grid | None = None, **internal: Any) -> Tensor:
        """(batch, tokens, dim) in and out. The arguments are those of `Translution`."""
        call = self._prepare(x, mask, grid, **internal)
        queries, keys, values = call.operands(*[Operand(split_heads(x, self.head_dim)) for x in self._project(call)])
        scale = self.head_dim**-0.5
        if self.relative is None:
            mixed = relative_attention(queries, keys, values, None, call.pairs, scale=scale, **call.options)
        else:
            mixed = in_blocks(
                self.relative.attend, Problem(queries, keys, values, None, call.pairs, scale, **call.options)
            )
        return call.result(self.out(mixed.dense), mixed.weights)

    def why_not(self, ability: str) -> str:
        return "position=swin has a bias for each offset of that grid alone; give it a radius"
