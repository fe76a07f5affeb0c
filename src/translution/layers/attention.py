"""Ordinary self-attention, the baseline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry
from translution.geometry.rules import is_unset
from translution.geometry.stencil import Stencil
from translution.layers.core.base import Grid
from translution.layers.core.cache import Cache
from translution.layers.core.softmax import NO_EXTRAS, Extras, SoftmaxMixer
from translution.layers.rivals.positions import POSITION_TERMS, sharing_of
from translution.ops import BACKENDS, rope
from translution.ops.relative.definition import split_heads
from translution.ops.relative.operator import in_blocks, relative_attention
from translution.ops.window.operator import window_sum

POSITIONS = ("absolute", "none", "rope", *POSITION_TERMS)


class Attention(SoftmaxMixer):
    """Multi-head attention, on fused kernels unless its positions change the scores pair by pair.

    `position="absolute"` asks the model for learned positions. `radius` clips the offsets of "shaw" and "swin".
    `taps`, for all axes or for each, adds a depthwise convolution to Q, K and V, as in Primer (arXiv 2109.08668).
    """

    takes_documents = True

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
        self.stencil = Stencil.of_taps(geometry, 1 if taps is None else taps)
        self.widths, self.backend = (self.inner, *[self.kv_inner] * 2), checks.one_of("backend", backend, BACKENDS)
        self.proj = nn.Linear(dim, sum(self.widths), bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, dim, device=device, dtype=dtype)
        shape = len(self.stencil.offsets), sum(self.widths)
        self.conv_weight = None if taps is None else nn.Parameter(self.out.bias.new_empty(shape))
        self.reset_parameters()
        term = POSITION_TERMS.get(position)
        self.relative: Any = term and term(geometry, self.head_dim, heads, self.out.bias)  # a stored key

    def reset_parameters(self) -> None:
        for weight in self.parameters(recurse=False):  # as PyTorch draws a convolution
            nn.init.uniform_(weight, -(len(weight) ** -0.5), len(weight) ** -0.5)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        grid: Grid | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """(batch, tokens, dim) in and out. The arguments are those of `Translution`."""
        call = self._prepare(x, mask, documents, grid, cache, queries, extras)
        features = self.proj(call.inputs[0])
        if self.conv_weight is None and not self.rope:
            qkv = features.split_with_sizes(self.widths, 2)
        else:
            features, window = call.window(features, self.stencil, self.widths, self.head_dim * self.rope)
            qkv = window_sum(features, self.conv_weight, window)
        problem = call.problem(self.head_dim**-0.5, [split_heads(part, self.head_dim) for part in qkv])
        mixed = relative_attention(problem) if self.relative is None else in_blocks(self.relative.attend, problem)
        return call.result(self.out(mixed.dense), mixed.weights)

    def why_not(self, ability: str) -> str:
        return "position=swin has a bias for each offset of that grid alone; give it a radius"
