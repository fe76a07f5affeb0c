"""The parts of a pyramid. They take maps with the channels last, (batch, *size, channels)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution.layers.conv import Filters
from translution.models.block import Block
from translution.ops.maps.batch_norm import normalise
from translution.ops.maps.convolution import CONVOLVE
from translution.ops.maps.max_pool import max_pool

SPREAD = 0.03  # of first weights that a norm follows. It is the same in all, so that one rate of Muon suits them.
DAMPING = 0.003  # of the patches' mean variance. What varies less is not amplified further.
MOST_WHITENED = 512  # values in a patch


class Norm(nn.Module):
    """BatchNorm and GELU, and then any residual."""

    mean: Tensor
    variance: Tensor
    momentum = 0.2  # of the two

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width))
        self.register_buffer("mean", torch.empty(width))
        self.register_buffer("variance", torch.empty(width))

    def reset_parameters(self) -> None:
        for tensor, value in ((self.weight, 1), (self.bias, 0), (self.mean, 0), (self.variance, 1)):
            nn.init.constant_(tensor, value)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return normalise(
            x, residual, self.weight, self.bias, self.mean, self.variance, self.momentum if self.training else None
        )


class Stem(nn.Module):
    """A strided convolution of whitened patches, from (batch, channels, *size)."""

    whitening: Tensor | None

    def __init__(self, channels: int, width: int, stride: int, rank: int) -> None:
        super().__init__()
        self.stride, self.rank, self.reach = stride, rank, max(1, stride - 1)
        self.weight = nn.Parameter(torch.empty(width, *[2 * self.reach + 1] * rank, channels))
        values = self.weight[0].numel()
        self.register_buffer("whitening", torch.empty(values, values) if values <= MOST_WHITENED else None)
        self.norm = Norm(width)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=SPREAD)
        if self.whitening is not None:
            nn.init.eye_(self.whitening)

    @torch.no_grad()
    def whiten(self, images: Tensor) -> None:
        """Decorrelates patches like those of these images."""
        if self.whitening is None:
            return
        patches = F.pad(images.cpu(), [self.reach] * 2 * self.rank, "replicate")
        for axis in range(2, 2 + self.rank):
            patches = patches.unfold(axis, 2 * self.reach + 1, max(self.stride, patches.shape[axis] // 16))
        rows = patches.movedim(1, -1).reshape(-1, len(self.whitening)).double()
        variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
        self.whitening.copy_(axes * (variances + DAMPING * variances.mean() + 1e-6).rsqrt() @ axes.T)

    def forward(self, images: Tensor) -> Tensor:
        weight = (
            self.weight if self.whitening is None else (self.weight.flatten(1) @ self.whitening).view_as(self.weight)
        )
        images = images.movedim(1, -1).contiguous().movedim(-1, 1)
        x = CONVOLVE[self.rank - 1](images, weight.movedim(-1, 1), stride=self.stride, padding=self.reach)
        return self.norm(x.movedim(1, -1))


class ConvBlock(nn.Module):
    """A convolution, BatchNorm and GELU. It is residual, unless it `halves` the map "before" or "after" it."""

    def __init__(self, inputs: int, outputs: int, rank: int, *, halves: str | None = None) -> None:
        super().__init__()
        self.filters, self.norm, self.halves = Filters(inputs, outputs, rank), Norm(outputs), halves

    def reset_parameters(self) -> None:
        nn.init.normal_(self.filters.weight, std=SPREAD)

    def forward(self, x: Tensor) -> Tensor:
        if not self.halves:
            return self.norm(self.filters(x), x)
        rank = self.filters.rank
        return self.norm(max_pool(self.filters(x), rank) if self.halves == "after" else self.filters(max_pool(x, rank)))


class MixerBlock(Block):
    """The block of every other family, on a map."""

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return super().forward(tokens := x.flatten(1, -2), grid=tuple(x.shape[1:-1]), first=tokens).view(x.shape)


class Merge(nn.Module):
    """Doubles a coarser map, adds it to a finer one, and convolves the sum."""

    def __init__(self, coarse: int, fine: int, rank: int) -> None:
        super().__init__()
        self.narrow, self.block = nn.Linear(coarse, fine, bias=False), ConvBlock(fine, fine, rank)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        doubled = F.interpolate(self.narrow(coarse).movedim(-1, 1), scale_factor=2).movedim(1, -1)
        return self.block(fine + doubled[(slice(None), *map(slice, fine.shape[1:-1]))])
