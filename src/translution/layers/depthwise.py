"""The depthwise layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from translution import checks
from translution.geometry import Geometry, Stencil
from translution.layers.core.base import Grid
from translution.layers.core.dot_product import DotProductMixer
from translution.ops import fused, relative_attention
from translution.ops.relative.definition import Operand, split_heads
from translution.ops.window.operator import add_gated_sum


class DepthwiseTranslution(DotProductMixer):
    """Attention, plus a diagonal matrix for each near offset δ. This layer is this library's, not the paper's.

        q, k, v, g = x · W
        q_i ← q_i + Σ_δ q_{i−δ} ⊙ conv_weight[δ]        and likewise k, v and g, each with its own channels
        y_i = Linear(Attention(RoPE q, RoPE k, v)_i) + g_i ⊙ Σ_δ x_{i−δ} ⊙ near_weight[δ]

    The second line is the convolution of Primer (arXiv 2109.08668) and CvT (arXiv 2103.15808). Masked tokens and places
    off the grid count as zero, and a class token has no neighbours. No weight depends on the grid's size.

    Args:
        dim: the width of a token.
        heads: the number of heads.
        grid: the tokens on each of one to three axes. A call may give another.
        radius: how far δ reaches, for all axes or for each. Unset: 3 on one axis, and 1 on more. A window may
            have up to 4,096 offsets.
        head_dim: the width of a head. Unset: `dim // heads`.
        kv_heads: the heads of K and V, each serving a group of queries' heads. Unset: `heads`.
        causal: whether a token sees only itself and those before it, in row-major order.
        class_token: whether one token comes before the grid's.
        conv: False leaves out the second line.
        rope: whether Q and K get rotary positions. An odd head's last channel is not turned.
        max_distance: how far attention reaches, for all axes or for each: at least `radius`. Unset: everywhere.
        dropout: on the attention weights.
        backend: "auto" takes the CPU or Triton kernels where they apply, and "torch" takes stock PyTorch calls.

    Raises:
        ValueError: for an option or an input that does not fit. The message names it.

    Example:
        layer = DepthwiseTranslution(64, heads=4, grid=(7, 7), class_token=True)
        y = layer(torch.randn(8, 21, 64), grid=(4, 5))  # (8, 21, 64)
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        radius: int | Sequence[int | None] | None = None,
        head_dim: int | None = None,
        kv_heads: int | None = None,
        causal: bool = False,
        class_token: bool = False,
        conv: bool = True,
        rope: bool = True,
        max_distance: int | Sequence[int | None] | None = None,
        dropout: float = 0.0,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = Geometry.create(grid, causal=causal, class_token=class_token, max_distance=max_distance)
        super().__init__(dim, heads, geometry, head_dim, kv_heads, dropout)
        self.rope = checks.flag("rope", rope)
        stencil = Stencil.of_radius(geometry, radius, default=3 if len(geometry.axes) == 1 else 1)
        widths, conv = (self.inner, self.kv_inner, self.kv_inner, self.dim), checks.flag("conv", conv)
        self._add_projections(widths, stencil, conv=conv, backend=backend, device=device, dtype=dtype)
        self.near_weight = self._window_weight(self.dim)
        self.reset_parameters()

    def forward(self, x: Tensor, *, mask: Tensor | None = None, grid: Grid | None = None, **internal: Any) -> Tensor:
        """(batch, tokens, dim) in and out. The arguments are those of `Translution`, with no `source`."""
        call = self._prepare(x, mask, grid, **internal)
        fused.check_available(self.backend, x)
        q, k, v, gate = self._project(call)

        # Far: ordinary attention.
        queries, keys, values = call.operands(*(Operand(split_heads(part, self.head_dim)) for part in (q, k, v)))
        far = relative_attention(queries, keys, values, None, call.pairs, scale=self.head_dim**-0.5, **call.options)

        # Near: a diagonal matrix for each offset, and a weight for each channel that the query chooses.
        x, gate, near = call.inputs[0], call.output_rows(gate), self._neighbours(call, call.pairs.region.queries)
        y = add_gated_sum(self.out(far.dense), gate, x, self.near_weight, near, call.history("near"), self.backend)
        return call.result(y, far.weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, radius={self.stencil.behind}" + ", conv=False" * (self.conv_weight is None)
