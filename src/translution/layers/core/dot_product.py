"""What attention and the depthwise layer share: tokens projected once, with an optional convolution and RoPE."""

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Neighbours, Stencil
from translution.geometry.rules import Span
from translution.layers.core.call import Call
from translution.layers.core.softmax import SoftmaxMixer
from translution.ops import BACKENDS
from translution.ops.window.operator import convolve_and_rotate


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
        features, weight = self.proj(call.inputs[0]), self.conv_weight
        if weight is None and not self.rope:
            return features.split_with_sizes(self.widths, 2)
        near, history = self._neighbours(call, (call.start, call.start + features.shape[1])), call.history("conv")
        return convolve_and_rotate(
            features, weight, near, history, self.widths, self.head_dim * self.rope, self.backend
        )

    def _neighbours(self, call: Call, outputs: Span) -> Neighbours:
        pairs = None if call.mask is None or call.mask.ndim == 2 else call.mask[:, outputs[0] : outputs[1]]
        return Neighbours(self.stencil, call.pairs.region.grid, outputs, pairs)
