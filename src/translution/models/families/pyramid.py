"""The staged model for images, volumes and sequences: a classifier, or with a decoder a segmenter."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution.layers.core.base import Mixer
from translution.layers.registry import build_mixer
from translution.models.base import Model, check_initialisable
from translution.models.config import PyramidConfig
from translution.models.families.stages import ConvBlock, Merge, MixerBlock, Norm, Stem


class Pyramid(Model):
    """A stem, and stages that each halve the map. The early ones are convolutions, and the last two have the mixers.

    With two `views` the model also learns each input's mirror image, through a head of its own. So a `b` is never
    taught as a `d`. In training half of a batch is mirrored, and an answer is the mean of both views.
    """

    config: PyramidConfig

    def __init__(self, config: PyramidConfig, *, backend: str = "auto") -> None:
        nn.Module.__init__(self)
        self.config, self.positions, self.lean = replace(config, positions="none"), None, False
        widths, rank = config.widths, len(config.image_size)
        self.blocks, self.ends = nn.ModuleList(), list[int]()  # and the place of each stage's last block
        for stage, (width, specs) in enumerate(zip(widths, config.plan, strict=True)):
            self.placed_at = len(self.blocks)  # in the end, the first block of the last stage
            self.blocks.append(
                ConvBlock(widths[stage - 1], width, rank, halves=config.downsample)
                if stage
                else Stem(config.channels, width, config.stride, rank)
            )
            self.blocks.extend(self._stage_block(spec, stage, backend) for spec in specs)
            self.ends.append(len(self.blocks) - 1)
        self.ramps = nn.Parameter(torch.empty(rank, widths[-1]))
        self.dropout = nn.Dropout(config.dropout)
        dense = config.pool == "none"
        self.decoder = nn.ModuleList(Merge(*pair, rank) for pair in pairwise(widths[::-1] * dense))
        sizes = (widths[0], config.classes * config.stride**rank) if dense else (widths[-1], config.classes)
        self.head: Any = nn.Linear(*sizes)
        self.mirror_head = nn.Linear(*sizes) if config.views == 2 else None

    def _stage_block(self, spec: Any, stage: int, backend: str) -> nn.Module:
        config, width = self.config, self.config.widths[stage]
        if spec.name == "conv":
            return ConvBlock(width, width, len(config.image_size))
        heads = max(1, config.heads * width // config.dim)
        host: Any = {"head_dim": config.head_dim, "dropout": config.dropout}
        mixer = build_mixer(spec, width, heads, config.grids[stage], index=len(self.mixers), backend=backend, **host)
        check_initialisable(mixer)
        mlp_dim = max(1, config.mlp_dim * width // config.dim)
        return MixerBlock(mixer, width, mlp_dim=mlp_dim, dropout=config.dropout, layout=mixer.layout, lean=True)

    @property
    def mixers(self) -> list[Mixer]:
        return [block.mixer for block in self._blocks() if hasattr(block, "mixer")]

    def hidden(self) -> list[nn.Module]:
        return [self.blocks, self.decoder]

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.ramps)
        for head in (self.head, self.mirror_head):
            if isinstance(head, nn.Linear):
                nn.init.normal_(head.weight, std=1 / head.in_features)
                nn.init.zeros_(head.bias)

    def whiten(self, images: Tensor) -> None:
        """Fits the stem to a batch of training inputs, before the first step. The model then learns sooner."""
        self._check(images)
        self._blocks()[0].whiten(images)

    def slow_statistics(self, share: float) -> None:
        """Makes BatchNorm's running statistics follow the batches at this share of their usual pace."""
        for module in self.modules():
            if isinstance(module, Norm):
                module.momentum = share * Norm.momentum

    def forward(self, images: Tensor) -> Tensor:
        """(batch, channels, *size) in; (batch, classes) logits out, or (batch, classes, *size) under pool="none"."""
        self._check(images)
        size, dense = images.shape[2:], self.config.pool == "none"
        if dense and (rest := -size[-1] % self.config.stride):  # so that both views have the same places
            images = F.pad(images, (0, rest))
        if self.mirror_head is None:
            logits = self._logits(self.head, self.features(images))
        else:
            if self.training:
                half = (len(images) + int(torch.randint(2, ()))) // 2
                features = self.features(torch.cat([images[:half], self._mirrored(images[half:])]))
                plain, mirrored = features.split([half, len(images) - half])
            else:
                plain, mirrored = self.features(images), self.features(self._mirrored(images))
            both = (
                self._logits(self.head, plain),
                self._logits(self.mirror_head, mirrored.flip(-2) if dense else mirrored),
            )
            logits = torch.cat(both) if self.training else (both[0] + both[1]) / 2
        return self._by_pixel(logits, size) if dense else logits

    def features(self, images: Tensor) -> Tensor:
        """The map that the head reads, with the channels last."""
        *finer, x = self.maps(images)
        for merge, fine in zip(self.decoder, finer[::-1], strict=False):
            x = merge(x, fine)
        return x

    def maps(self, images: Tensor, weights: list[Tensor | None] | None = None) -> list[Tensor]:
        """Each stage's output, with the channels last. Each mixer's attention weights are added to any list."""
        x, found = images, []
        for index, block in enumerate(self._blocks()):
            if weights is not None and hasattr(block, "mixer"):
                weights.append(block.attention_weights(own := x.flatten(1, -2), grid=tuple(x.shape[1:-1]), first=own))
            x = self._call(block, x)
            if index == self.placed_at:
                x = self._placed(x)
            found += [x] * (index in self.ends)
        return found

    def attention_maps(self, inputs: Tensor, *, mask: Tensor | None = None) -> list[Tensor | None]:
        """The (batch, heads, tokens, tokens) weights of each block that is no convolution, or None if it has none."""
        if mask is not None:
            raise ValueError("a pyramid takes no mask")
        self._check(inputs)
        self.maps(inputs, weights := list[Tensor | None]())
        return weights

    def pooled(self, x: Tensor) -> Tensor:
        x, pool = x.flatten(1, -2), self.config.pool
        return x.mean(1) if pool == "mean" else x.amax(1) if pool == "max" else x.mean(1) + x.amax(1)

    def _call(self, block: nn.Module, x: Tensor) -> Tensor:
        return block(x)

    def _mirrored(self, images: Tensor) -> Tensor:
        """A classifier's second view also lies a row lower, so that it meets the strides elsewhere on both axes."""
        return images.flip(-1) if self.config.pool == "none" or images.ndim == 3 else images.flip(-1).roll(1, -2)

    def _placed(self, x: Tensor) -> Tensor:
        """Adds a learned multiple of each coordinate, from −1 to 1, since an answer may depend on where a thing is."""
        rank = len(self.config.image_size)
        for axis in range(rank):
            places = torch.ones_like(x[(0, *(slice(None if own == axis else 1) for own in range(rank)))][..., :1])
            places = (2 * places.float().cumsum(axis) - 1) / x.shape[1 + axis] - 1
            x = x + (places * self.ramps[axis]).to(x.dtype)
        return x

    def _logits(self, head: nn.Module, x: Tensor) -> Tensor:
        return head(self.dropout(x if self.config.pool == "none" else self.pooled(x)))

    def _by_pixel(self, logits: Tensor, size: Sequence[int]) -> Tensor:
        """A place of the map answers for each of the pixels that it covers."""
        rank = len(size)
        x = logits.unflatten(-1, (*[self.config.stride] * rank, self.config.classes))
        x = x.permute(0, *(axis for own in range(1, 1 + rank) for axis in (own, own + rank)), -1)
        for axis in range(1, 1 + rank):
            x = x.flatten(axis, axis + 1)
        return x[(slice(None), *map(slice, size))].movedim(-1, 1)

    def _check(self, images: Tensor) -> None:
        config = self.config
        if not isinstance(images, Tensor) or not images.is_floating_point():
            given = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(f"images must be a floating-point tensor, got {given}")
        if images.ndim != 2 + len(config.image_size) or images.shape[1] != config.channels or 0 in images.shape[2:]:
            raise ValueError(
                f"images must be (batch, {config.channels}, *size) with {len(config.image_size)} axes in the size, "
                f"got {tuple(images.shape)}"
            )
