"""What attention and the depthwise layer share: tokens projected once, with an optional convolution and RoPE."""

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Neighbours, Stencil
from translution.geometry.rules import Span
from translution.mixers.call import Call
from translution.mixers.softmax import SoftmaxMixer
from translution.ops import BACKENDS
from translution.ops.window import convolve_and_rotate


class DotProductMixer(SoftmaxMixer):
    def _add_projections(
        self,
        widths: tuple[int, ...],
        stencil: Stencil,
        *,
        conv: bool,
        backend: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`proj` gives features of these `widths`, starting with Q, K and V. With `conv`, each is convolved."""
        self.backend = checks.one_of("backend", backend, BACKENDS)
        self.widths, self.stencil = widths, stencil
        self.proj = nn.Linear(self.dim, sum(widths), bias=False, device=device, dtype=dtype)
        self.out = nn.Linear(self.inner, self.dim, device=device, dtype=dtype)
        self.conv_weight = self._window_weight(sum(widths)) if conv else None

    def reset_parameters(self) -> None:
        for weight in self.parameters(recurse=False):  # a row for each offset, drawn as PyTorch draws a convolution
            nn.init.uniform_(weight, -(len(weight) ** -0.5), len(weight) ** -0.5)

    def _window_weight(self, channels: int) -> nn.Parameter:
        return nn.Parameter(self.out.bias.new_empty(len(self.stencil.offsets), channels))

    def _project(self, call: Call) -> tuple[Tensor, ...]:
        """Each new token's features, as (batch, tokens, width): projected, convolved, and Q and K rotated."""
        features, weight, end = self.proj(call.inputs[0]), self.conv_weight, call.pairs.region.keys[0][1]
        if weight is None and not self.rope:
            return features.split_with_sizes(self.widths, 2)
        features = features if weight is None else call.with_recent("features", features, self.stencil)
        near, first = self._neighbours(call, features, (call.start, end)), end - features.shape[1]
        return convolve_and_rotate(features, weight, near, self.widths, self.head_dim * self.rope, first, self.backend)

    def _neighbours(self, call: Call, x: Tensor, outputs: Span) -> Neighbours:
        """For a sum over `x`, with results at `outputs`. In decoding, `x` holds only the latest tokens."""
        first = call.pairs.region.keys[0][1] - x.shape[1]
        grid, mask, (start, stop) = call.pairs.region.grid, call.mask, outputs
        pairs = None if mask is None or mask.ndim == 2 else mask[:, start:stop, first:]
        return Neighbours(self.stencil, (grid[0] - first, *grid[1:]), (start - first, stop - first), pairs)
