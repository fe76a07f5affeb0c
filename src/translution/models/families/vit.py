"""The vision transformer, for images and volumes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution.layers.core.base import Mixer
from translution.layers.core.tables import TranslutionBase
from translution.layers.spec import format_value
from translution.models.base import ANY_LENGTH_OPTIONS, Model, check_mask, mean_of
from translution.models.config import ViTConfig
from translution.models.families.stems import Stem


class ViT(Model):
    """Stem, class token, blocks, LayerNorm, and a Linear on the class token or on the mean of the patches."""

    config: ViTConfig

    def __init__(self, config: ViTConfig, *, backend: str = "auto") -> None:
        super().__init__(config, causal=False, class_token=config.pool == "class", backend=backend)
        self.stem = Stem(config)
        self.class_token = nn.Parameter(torch.empty(config.dim)) if config.pool == "class" else None
        self.head = nn.Linear(config.dim, config.classes)

    def forward(self, images: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """(batch, channels, *size) in, (batch, classes) logits out.

        `mask` is (batch, patches) or (batch, patches, patches), True for what takes part. It has no class slot.
        """
        x, options = self._embed(images, mask)
        if self.class_token is None:
            return self.head(mean_of(self._run_blocks(x, None, **options), mask))
        return self.head(self._run_blocks(x, (0, 1), **options)[:, 0])

    def _embed(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, dict[str, Any]]:
        grid = self._check(inputs)
        keep = None
        if mask is not None:
            if self.stem.polyphase:
                raise ValueError("a polyphase stem moves the patches, so it takes no mask of them; stem='patch' does")
            check_mask(mask, inputs.shape[0], math.prod(grid), "patches")
            keep = mask if mask.ndim == 2 else None
        x = self.stem(inputs, keep=keep)
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(x.shape[0], 1, -1), x], 1)
            mask = None if mask is None else F.pad(mask, (1, 0) * (mask.ndim - 1), value=True)
        if self.positions is not None:
            x = x + self.positions
        return self.dropout(x), {"mask": mask, "grid": grid}

    def _check(self, images: Tensor) -> tuple[int, ...]:
        """The images' grid of patches, if the model can take them."""
        config = self.config
        if not isinstance(images, Tensor) or not images.is_floating_point():
            given = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(f"images must be a floating-point tensor, got {given}")
        if images.dtype != self.head.weight.dtype and not torch.is_autocast_enabled(images.device.type):
            raise TypeError(f"images are {images.dtype} but the model is {self.head.weight.dtype}")
        if images.ndim != 2 + len(config.image_size) or images.shape[1] != config.channels:
            expected = ", ".join(map(str, (config.channels, *config.image_size)))
            raise ValueError(
                f"images must be (batch, channels, *size) = (batch, {expected}), got {tuple(images.shape)}"
            )
        size = tuple(map(int, images.shape[2:]))
        grid = config.grid_of(size)
        if size == config.image_size:
            return grid
        if self.positions is not None:
            reason, remedy = "its learned positions fit no other", "a mixer that needs none"
        elif any(_outgrows(mixer, grid) for mixer in self.mixers):
            reason, remedy = "its tables reach no further", ANY_LENGTH_OPTIONS
        else:
            return grid
        raise ValueError(
            f"got images of size {format_value(size)}, but the model was built for {format_value(config.image_size)} "
            f"and {reason}; use resize(model, image_size={list(size)}), or build it with {remedy}"
        )


def _outgrows(mixer: Mixer, grid: tuple[int, ...]) -> bool:
    """Whether `grid` has offsets beyond an unshared table. A wrapped one, or another mixer, has its own reason."""
    axes = zip(mixer.geometry.axes, grid, strict=True)
    return isinstance(mixer, TranslutionBase) and any(
        n > axis.size and not axis.any_length and axis.sharing != "wrap" for axis, n in axes
    )
