"""Stems: images or volumes in, one token per patch out."""

import math
from operator import floordiv

import torch
from torch import Tensor, nn

from translution.models.config import ViTConfig

_CONVOLUTIONS = ((5, 16), (3, 32))  # taps and channels


class Stem(nn.Module):
    """Cuts (batch, channels, *size) into patches and projects each to a token.

    "patch" is the paper's: LayerNorm, Linear, LayerNorm. "linear" has no norms, so it keeps each patch's brightness.
    "polyphase" is "patch" on a grid whose phase follows the image's content. "polyphase-conv" puts a corner
    of the grid at the centre of mass, and first passes the image through two strided convolutions that wrap round.
    """

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.patch_size = self.feature_patch = config.patch_size
        self.polyphase = config.stem.startswith("polyphase")
        self.convolutions, channels = nn.Sequential(), config.channels
        self.margins = (0,) * len(self.patch_size)  # wrapping the image once costs less than padding each layer
        for taps, out in _CONVOLUTIONS if config.stem == "polyphase-conv" else ():
            stride = tuple(2 - side % 2 for side in self.feature_patch)
            kind = getattr(nn, f"Conv{len(stride)}d")
            self.convolutions.extend([kind(channels, out, taps, stride), nn.ReLU(inplace=True)])
            steps = map(floordiv, self.patch_size, self.feature_patch)
            self.margins = tuple(margin + taps // 2 * step for margin, step in zip(self.margins, steps, strict=True))
            self.feature_patch, channels = tuple(map(floordiv, self.feature_patch, stride)), out
        width = channels * math.prod(self.feature_patch)
        norm = nn.Identity if config.stem == "linear" else nn.LayerNorm
        self.patch_norm = norm(width)
        self.proj = nn.Linear(width, config.dim)
        self.norm = norm(config.dim)

    def forward(self, images: Tensor, *, keep: Tensor | None = None) -> Tensor:
        """(batch, patches, dim). Patches that are False in `keep` are zeroed first, whatever they hold."""
        if self.polyphase:
            images = roll_back(images, self.phase(images), self.margins)
        if self.convolutions:  # channels last, the layout of the fastest kernels and of the patches
            images = images.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        patches = patchify(self.convolutions(images), self.feature_patch)
        if keep is not None:
            patches = patches.masked_fill(~keep[..., None], 0)
        return self.norm(self.proj(self.patch_norm(patches)))

    def phase(self, images: Tensor) -> Tensor:
        """(batch, axes): the pixel at which each image's first patch starts."""
        if self.polyphase:
            return (central_phase if self.convolutions else best_phase)(images, self.patch_size)
        return images.new_zeros(images.shape[0], len(self.patch_size), dtype=torch.long)


def _split(x: Tensor, patch_size: tuple[int, ...]) -> Tensor:
    """(..., *size) as (..., grid₀, patch₀, grid₁, patch₁, ...)."""
    rank = len(patch_size)
    axes = [n for size, patch in zip(x.shape[-rank:], patch_size, strict=True) for n in (size // patch, patch)]
    return x.reshape(*x.shape[:-rank], *axes)


def patchify(images: Tensor, patch_size: tuple[int, ...]) -> Tensor:
    """(batch, channels, *size) as (batch, patches, values), each patch flattened with its channel last."""
    rank = len(patch_size)
    x = _split(images, patch_size).permute(0, *range(2, 2 * rank + 2, 2), *range(3, 2 * rank + 2, 2), 1)
    return x.flatten(rank + 1).flatten(1, rank)


def best_phase(images: Tensor, patch_size: tuple[int, ...]) -> Tensor:
    """(batch, axes): the phase of the patch grid that puts the most energy under a window on each patch.

    Shifting an image round its edges shifts every phase's score with it, so the choice follows the image (Chaman and
    Dokmanić, arXiv 2011.14214). Under a flat window all phases would tie, and under a symmetric one the two mirror
    phases of a symmetric object would. Scores are float64, so that the order of summation cannot decide between them.
    """
    rank = len(patch_size)
    scores = _split(_energy(images), patch_size).sum(tuple(range(1, 2 * rank, 2)))
    for axis, patch in enumerate(patch_size):
        pixel = torch.arange(patch, device=scores.device, dtype=scores.dtype)
        place = ((pixel[:, None] - pixel) % patch + 0.5) / patch  # (pixel, phase): where it falls in its patch
        window = torch.sin(math.pi * place ** (1.2 + 0.1 * axis)).square()  # skewed differently on each axis
        scores = (scores.movedim(axis + 1, -1) @ window).movedim(-1, axis + 1)
    best = scores.flatten(1).argmax(1)
    return torch.stack([best // math.prod(patch_size[i + 1 :]) % patch for i, patch in enumerate(patch_size)], 1)


def central_phase(images: Tensor, patch_size: tuple[int, ...]) -> Tensor:
    """(batch, axes): the phase that starts a patch at the energy's circular mean.

    Unlike `best_phase`, it hardly moves when the object changes a little, so like objects are cut alike.
    """
    energy, phases = _energy(images), []
    for axis, patch in enumerate(patch_size, 1):
        size = energy.shape[axis]
        angles = torch.arange(size, device=energy.device, dtype=energy.dtype) * (math.tau / size)
        profile = energy.movedim(axis, 1).reshape(energy.shape[0], size, -1).sum(2)
        centre = torch.atan2(profile @ angles.sin(), profile @ angles.cos()) * (size / math.tau)
        phases.append((centre + math.sqrt(0.5)).floor().long() % patch)  # no simple fraction of a pixel is a tie
    return torch.stack(phases, 1)


def _energy(images: Tensor) -> Tensor:
    """(batch, *size): the squared height over the darkest value."""
    x = images.detach().to(torch.float32 if images.device.type == "mps" else torch.float64)
    return (x - x.amin(tuple(range(2, x.ndim)), keepdim=True)).square().sum(1)


def roll_back(images: Tensor, phase: Tensor, margins: tuple[int, ...] | None = None) -> Tensor:
    """Rolls each image so that the pixel at its `phase` comes first, and wraps it round by `margins` at both ends."""
    for axis, margin in enumerate(margins or (0,) * phase.shape[1], 2):
        size = images.shape[axis]
        index = (torch.arange(-margin, size + margin, device=images.device) + phase[:, axis - 2, None]) % size
        shape = [images.shape[0], *(-1 if other == axis else 1 for other in range(1, images.ndim))]
        images = images.gather(axis, index.view(shape).expand(*images.shape[:axis], -1, *images.shape[axis + 1 :]))
    return images
