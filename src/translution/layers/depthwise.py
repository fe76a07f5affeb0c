"""The depthwise layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry
from translution.geometry.stencil import Stencil
from translution.layers.core.base import Grid
from translution.layers.core.cache import Cache
from translution.layers.core.softmax import NO_EXTRAS, Extras, SoftmaxMixer
from translution.ops import BACKENDS, relative_attention
from translution.ops.relative.definition import split_heads
from translution.ops.window.operator import window_sum


class DepthwiseTranslution(SoftmaxMixer):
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

    takes_documents = True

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
        self.rope, self.backend = checks.flag("rope", rope), checks.one_of("backend", backend, BACKENDS)
        self.stencil = Stencil.of_radius(geometry, radius, default=3 if len(geometry.axes) == 1 else 1)
        self.widths = self.inner, self.kv_inner, self.kv_inner, self.dim
        self.proj = nn.Linear(dim, sum(self.widths), bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, dim, device=device, dtype=dtype)
        rows, new = len(self.stencil.offsets), self.out.bias.new_empty
        self.conv_weight = nn.Parameter(new(rows, sum(self.widths))) if checks.flag("conv", conv) else None
        self.near_weight = nn.Parameter(new(rows, dim))
        self.reset_parameters()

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
        source: None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """(batch, tokens, dim) in and out. The arguments are those of `Translution`, but it refuses a `source`."""
        if source is not None:
            raise ValueError("DepthwiseTranslution takes no source; Translution and AlphaTranslution do")
        call = self._prepare(x, mask, documents, grid, cache, queries, extras)
        x = call.inputs[0]

        # Each feature gains its neighbours', and RoPE turns Q and K.
        features, window = call.window(self.proj(x), self.stencil, self.widths, self.head_dim * self.rope)
        *qkv, gate = window_sum(features, self.conv_weight, window)

        # Far: ordinary attention.
        far = relative_attention(call.problem(self.head_dim**-0.5, [split_heads(part, self.head_dim) for part in qkv]))

        # Near: a diagonal matrix for each offset, and a weight for each channel that the query chooses.
        x, window = call.window(x, self.stencil, (self.dim,), outputs=call.outputs)
        (y,) = window_sum(x, self.near_weight, window, base=self.out(far.dense), gate=call.output_rows(gate))
        return call.result(y, far.weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, radius={self.stencil.behind}" + ", conv=False" * (self.conv_weight is None)
