"""Where each head looks, for one input."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from translution.data.kind import Subject
from translution.models.base import Model
from translution.models.families.stems import patchify, roll_back
from translution.models.families.vit import ViT
from translution.report.figures import colour_map, drawing, mosaic

_TILE = 96  # pixels


@torch.no_grad()
def attention_on_pixels(model: ViT, image: Tensor) -> tuple[Tensor, Tensor]:
    """For one (channels, *size) input: the weights that two queries give each pixel's patch, and the second's pixels.

    The weights are (2, blocks, heads, height, width). The queries are the class token or the mean patch, and the patch
    with the most contrast, or the central one of a blank input.
    """
    config, phase = model.config, model.stem.phase(image[None])
    patch = int(patchify(roll_back(image[None], phase), config.patch_size)[0].var(1, correction=0).argmax())
    if image.amax(tuple(range(1, image.ndim))).equal(image.amin(tuple(range(1, image.ndim)))):
        patch = int(np.ravel_multi_index([side // 2 for side in config.grid], config.grid))
    maps = _maps(model, image[None])
    pooled = maps.mean(2, keepdim=True) if config.pool == "mean" else maps[:, :, :1]
    patches = math.prod(config.grid)
    weights = torch.cat([pooled, maps[:, :, [patch - patches]]], 2)[..., -patches:]
    owner = torch.arange(math.prod(config.grid)).view(config.grid)  # the patch that each pixel belongs to
    for axis, side in enumerate(config.patch_size):
        owner = owner.repeat_interleave(side, axis).roll(int(phase[0, axis]), axis)
    if owner.ndim == 3:  # a volume is seen along its depth
        columns = weights.unflatten(-1, (config.grid[0], -1)).sum(-2)
        return columns.movedim(2, 0)[..., owner[0] % columns.shape[-1]], (owner == patch).any(0)
    return weights.movedim(2, 0)[..., owner], owner == patch


def draw_image_attention(model: ViT, subject: Subject, title: str, path: Path) -> None:
    image = subject.inputs[0]
    weights, query = (part.numpy() for part in attention_on_pixels(model, image))
    shown = viewable(np.asarray(subject.picture))
    height, width = query.shape
    scale = _TILE / max(height, width)
    pixels = np.ix_(*[(np.arange(max(1, round(side * scale))) / scale).astype(int) for side in query.shape])
    weights = weights[(slice(None),) * 3 + pixels]
    heat = colour_map("inferno")(weights / weights.max((-2, -1), keepdims=True).clip(1e-12))
    heat[..., :3] = 0.7 * heat[..., :3] + 0.3 * shown[pixels]
    heat[1][:, :, _outline(query[pixels])] = (0, 1, 1, 1)
    _, blocks, heads = weights.shape[:3]
    first = "the class token" if model.config.pool == "class" else "the mean patch"
    inches = min(1.3, 9 / heads, 18 / blocks)
    tall = max(2.5, blocks * inches * min(1, height / width) + 1)
    with drawing(path, 2 * max(heads * inches, 2.5) + 3.5, tall) as figure:
        figure.suptitle(title)
        source, *panels = figure.subplots(1, 3, width_ratios=(1.8, *[max(heads * inches, 2.5)] * 2))
        source.imshow(shown, interpolation="nearest")
        source.set(title="input" if image.ndim == 3 else "input, seen along its depth", xticks=[], yticks=[])
        for axes, tiles, name in zip(panels, heat, (first, "the outlined patch"), strict=True):
            mosaic(axes, tiles, attending_blocks(model), _numbered("head", heads))
            axes.set_title(f"where {name} looks\n(each tile scaled to its peak)")


@torch.no_grad()
def draw_text_attention(model: Model, subject: Subject, title: str, path: Path) -> None:
    labels = subject.labels
    weights = _maps(model, subject.inputs)[..., : len(labels), : len(labels)].numpy()
    blocks, heads, tokens, _ = weights.shape
    options = {"cmap": "inferno", "vmin": 0, "vmax": 1}
    mean = weights.mean((0, 1))
    visible = np.where(np.tri(tokens, dtype=bool) | (model.config.family != "gpt"), 1, np.nan)
    inches = min(1.6, 10 / heads, 16 / blocks)
    with drawing(path, max(heads * inches, 3) + 9.5, max(8.5, blocks * inches + 1)) as figure:
        figure.suptitle(title)
        each, together = figure.subplots(1, 2, width_ratios=(max(heads * inches, 3), 8))
        # Each query has its own scale: early ones share their weight among few keys, and would outshine the rest.
        tiles = visible * weights / weights.max(-1, keepdims=True)
        mosaic(each, tiles, attending_blocks(model), _numbered("head", heads), **options)
        each.set_title("each head")
        image = together.imshow(visible * mean / mean.max(-1, keepdims=True), interpolation="nearest", **options)
        figure.colorbar(image, shrink=0.5, label="weight, as a share of the query's largest")
        shown = [repr(label)[1:-1].replace(" ", "·")[:16] for label in labels]
        together.set(title="mean of all heads", xlabel="key", ylabel="query")
        together.set_xticks(range(tokens), shown, fontsize=7, rotation=90 if max(map(len, shown)) > 2 else 0)
        together.set_yticks(range(tokens), shown, fontsize=7)


def attending_blocks(model: Model) -> list[str]:
    return [f"block {index}" for index, mixer in enumerate(model.mixers) if hasattr(mixer, "attention_weights")]


def _maps(model: Model, inputs: Tensor) -> Tensor:
    """(attending blocks, heads, tokens, tokens), for a batch of one."""
    return torch.cat([weights for weights in model.attention_maps(inputs) if weights is not None])


def viewable(values: np.ndarray) -> np.ndarray:
    """A picture as (height, width, 3) from 0 to 1. A volume gives its maximum along the depth."""
    values = values.max(0) if values.ndim == 4 else values
    values = values if values.shape[-1] == 3 else values.mean(-1, keepdims=True).repeat(3, -1)
    low, high = min(0, values.min()), max(1, values.max())
    return (values - low) / (high - low)


def _outline(region: np.ndarray) -> np.ndarray:
    padded = np.pad(region, 1)
    return region & ~(padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:])


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name} {index}" for index in range(count)]
