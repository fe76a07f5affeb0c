"""Convolutions over the grid: lightweight, dynamic, dilated, ConvS2S and DGCNN."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution import checks
from translution.geometry.rules import per_axis
from translution.geometry.stencil import Stencil
from translution.layers.core.base import Grid, Layout
from translution.layers.core.token_mixer import TokenMixer, zero_padded
from translution.ops.window.definition import Window
from translution.ops.window.operator import window_sum

Sizes = int | Sequence[int] | None

MAX_TAPS = 4096
_CONVOLVE = (F.conv1d, F.conv2d, F.conv3d)


class _Convolution(TokenMixer):
    """`taps` and `dilation` take one value or one per axis. `index` is the block's place in its model."""

    supports = ("causal", "padding", "left_padding", "smaller", "larger")
    takes_documents = True
    _reach: int
    _taps_on_a_line = 7
    _dilations: tuple[int, ...] = (1,)  # by block, and then from the start again

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        taps: Sizes = None,
        dilation: Sizes = None,
        index: int = 0,
        **host: Any,
    ) -> None:
        super().__init__(dim, heads, grid, **host)
        rank = len(self.geometry.axes)
        if rank > (1 if self.causal else 3):
            raise ValueError(f"a convolution takes up to three axes, or one if causal, got {self.geometry.grid}")
        taps = (self._taps_on_a_line if rank == 1 else 3) if taps is None else taps
        dilation = self._dilations[index % len(self._dilations)] if dilation is None else dilation
        self.taps = tuple(checks.integer("taps", count) for count in per_axis("taps", taps, rank))
        self.dilation = tuple(checks.integer("dilation", step) for step in per_axis("dilation", dilation, rank))
        if math.prod(self.taps) > MAX_TAPS:
            raise ValueError(f"a kernel may have up to {MAX_TAPS:,} taps, got {self.taps}")
        spans = [(count - 1) * step for count, step in zip(self.taps, self.dilation, strict=True)]
        self._reach = spans[0]
        sides = [(span, 0) if self.causal else (span // 2, span - span // 2) for span in spans]
        self._padding = (0, 0, *(side for pair in reversed(sides) for side in pair))
        self._add_weights()

    def _add_weights(self) -> None:
        raise NotImplementedError

    def why_not(self, ability: str) -> str:
        if ability == "class_token":
            return "that token has no neighbours; use pool='mean'"
        return "a kernel has no weight of its own for each pair"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, taps={self.taps}, dilation={self.dilation}"

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...], documents: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def _mix_documents(self, x: Tensor, mask: Tensor | None, documents: Tensor) -> Tensor:
        return self.mix(x, mask, (x.shape[1],), documents)

    def _by_tap(self, x: Tensor) -> list[Tensor]:
        """On one axis, what each tap reads of (batch, tokens, width)."""
        padded = F.pad(x, self._padding)
        return [padded.narrow(1, start, x.shape[1]) for start in range(0, self._reach + 1, self.dilation[0])]

    def _in_document(self, documents: Tensor) -> list[Tensor]:
        """For each tap, whether it stays within its token's document, as (batch, tokens, 1)."""
        return [ids == documents[..., None] for ids in self._by_tap(documents[..., None])]

    def _convolve(self, x: Tensor, grid: tuple[int, ...], weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        padded = F.pad(x.unflatten(1, grid), self._padding).movedim(-1, 1)
        dilation = self.dilation
        if len(grid) == 1:  # as an image of one row, for which the kernels take the channels last as they are
            padded, weight, dilation = padded[:, :, None], weight[:, :, None], (1, *dilation)
        return _CONVOLVE[len(dilation) - 1](padded, weight, bias, 1, 0, dilation, groups).flatten(2).mT


class LightConv(_Convolution):
    """A GLU, then a depthwise kernel that is a softmax over its taps, one for each head (arXiv 1901.10430)."""

    def _add_weights(self) -> None:
        inner = self.heads * self.head_dim
        self.proj, self.out = nn.Linear(self.dim, 2 * inner), nn.Linear(inner, self.dim)
        self._add_kernel()

    def _add_kernel(self) -> None:
        self.kernel = nn.Parameter(torch.empty(self.heads, math.prod(self.taps)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for kernel in self.parameters(recurse=False):
            nn.init.xavier_uniform_(kernel)

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...], documents: Tensor | None = None) -> Tensor:
        return self.out(self._depthwise(zero_padded(F.glu(self.proj(x)), mask), grid, documents))

    def _depthwise(self, x: Tensor, grid: tuple[int, ...], documents: Tensor | None) -> Tensor:
        weight = self._drop(self.kernel.softmax(-1)).repeat_interleave(self.head_dim, 0)
        if documents is None:
            return self._convolve(x, grid, weight.view(-1, 1, *self.taps), None, len(weight))
        # A window sum has a row for each offset in its span, from the last token's to the first's.
        rows = F.pad(weight.T.flip(0)[:, None], (0, 0, 0, self.dilation[0] - 1)).flatten(0, 1)[: self._reach + 1]
        stencil = Stencil(self._padding[2:3], self._padding[3:], self.causal, 0)
        window = Window(stencil, grid, (0, grid[0]), (len(weight),), documents=documents)
        return window_sum(x, rows, window, gate=x.new_ones(len(weight)).expand_as(x))[0]


class DilatedConv(LightConv):
    """The lightweight convolution, with its taps further apart in later blocks (arXiv 2105.03322)."""

    _dilations = (1, 2, 4, 8)


class DynamicConv(LightConv):
    """The lightweight convolution, with each token's kernel a linear map of that token."""

    def _add_kernel(self) -> None:
        self.predict = nn.Linear(self.heads * self.head_dim, self.heads * math.prod(self.taps), bias=False)

    def _depthwise(self, x: Tensor, grid: tuple[int, ...], documents: Tensor | None) -> Tensor:
        kernels = self._drop(self.predict(x).unflatten(1, grid).unflatten(-1, (self.heads, -1, 1)).softmax(-2))
        kernels = kernels if documents is None else kernels * torch.stack(self._in_document(documents), 3)[..., None]
        padded = F.pad(x.unflatten(1, grid), self._padding).unflatten(-1, (self.heads, -1))
        corners = product(*(range(0, n * step, step) for n, step in zip(self.taps, self.dilation, strict=True)))
        total = None
        for corner, weight in zip(corners, kernels.to(x.dtype).unbind(-2), strict=True):
            shifted = padded[(slice(None), *(slice(low, low + size) for low, size in zip(corner, grid, strict=True)))]
            total = shifted * weight if total is None else torch.addcmul(total, shifted, weight)
        assert total is not None
        return total.reshape(x.shape)


class ConvS2S(_Convolution):
    """A full convolution to twice the width and a GLU, with a residual of its own (arXiv 1705.03122)."""

    layout = Layout(normalised=False, residual=False)
    _taps_on_a_line = 3

    def _add_weights(self) -> None:
        self.weight = nn.Parameter(torch.empty(2 * self.dim, self.dim, *self.taps))
        self.bias = nn.Parameter(torch.empty(2 * self.dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (12 / self.weight[0].numel()) ** 0.5  # a variance of 4 / inputs, as a GLU keeps a quarter
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...], documents: Tensor | None = None) -> Tensor:
        if documents is None:
            both = self._convolve(self._drop(x), grid, self.weight, self.bias, 1)
        else:
            taps = zip(self._by_tap(self._drop(x)), self._in_document(documents), strict=True)
            read = torch.cat([inputs.where(inside, 0) for inputs, inside in taps], 2)
            both = F.linear(read, self.weight.mT.flatten(1), self.bias)
        value, gate = both.chunk(2, -1)
        return self._combine(x, value, gate.sigmoid())

    def _combine(self, x: Tensor, value: Tensor, gate: Tensor) -> Tensor:
        return (x + value * gate) * 0.5**0.5


class DGCNN(ConvS2S):
    """Su Jianlin's dilated, gated convolution: the gate chooses between the input and the convolution's result."""

    _dilations = (1, 2, 4, 8, 16, 1)

    def _combine(self, x: Tensor, value: Tensor, gate: Tensor) -> Tensor:
        return x + (value - x) * gate
