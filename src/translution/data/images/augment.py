"""Augmentations, each drawn from the generator that it is handed."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.data.images.pixels import centre_box, resized
from translution.data.options import Augment
from translution.extras import require
from translution.tasks.base import IGNORED


def check_augment(name: str, examples: Iterable[np.ndarray], augment: Augment) -> None:
    for example in examples if augment.rand_augment else ():
        if example.shape[2:] not in ((1,), (3,)):
            raise ValueError(f"rand_augment is for grey or colour images, which {name} does not hold")
        if example.min() < 0:
            raise ValueError(f"rand_augment is for values from black to white, but {name} has negative ones")
        rand_augment()  # a missing extra is reported before training starts


def augmented(
    example: np.ndarray, random: np.random.Generator, size: tuple[int, ...], center_crop: float | None, augment: Augment
) -> np.ndarray:
    if augment.crop:
        example, center_crop = example[random_box(example.shape[:-1], size, random)], None
    example = resized(example, size, center_crop)
    if augment.flip and random.random() < 0.5:
        example = example[..., ::-1, :]
    return _rand_augmented(example, random) if augment.rand_augment else example


def random_box(shape: Sequence[int], size: Sequence[int], random: np.random.Generator) -> tuple[slice, ...]:
    """A box of 8% to 100% of `shape`, with the proportions of `size` and its last axis stretched by 3/4 to 4/3."""
    for _ in range(10):
        stretched = [*size[:-1], size[-1] * (4 / 3) ** random.uniform(-1, 1)]
        scale = (random.uniform(0.08, 1) * math.prod(shape) / math.prod(stretched)) ** (1 / len(size))
        sides = [max(1, round(side * scale)) for side in stretched]
        if all(side <= have for side, have in zip(sides, shape, strict=True)):
            corner = [int(random.integers(have - side + 1)) for side, have in zip(sides, shape, strict=True)]
            return tuple(slice(start, start + side) for start, side in zip(corner, sides, strict=True))
    return centre_box(shape, size, 1.0)


@cache
def rand_augment() -> Any:
    return require("torchvision.transforms.v2", "images").RandAugment(num_ops=2, magnitude=9)


def _rand_augmented(example: np.ndarray, random: np.random.Generator) -> np.ndarray:
    pixels = example if example.dtype == np.uint8 else np.rint(example.clip(0, 1) * 255).astype(np.uint8)
    picture = require("PIL.Image", "images").fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    transform = rand_augment()
    state = torch.get_rng_state()  # torchvision draws from the global generator, which dropout needs untouched
    try:
        torch.default_generator.manual_seed(int(random.integers(2**63)))
        return np.atleast_3d(np.array(transform(picture)))
    finally:
        torch.set_rng_state(state)


def shifted(inputs: Tensor, places: np.ndarray, share: float) -> Tensor:
    """Moves each of (examples, channels, *size) by whole pixels, and repeats its edge. `places` run from 0 up to 1."""
    size = inputs.shape[2:]
    if not any(reaches := [round(share * side) for side in size]):
        return inputs
    padded = F.pad(inputs, [reach for reach in reaches[::-1] for _ in range(2)], "replicate")
    for axis, side in enumerate(size, 2):
        padded = padded.unfold(axis, side, 1)
    corners = torch.from_numpy((places * (2 * np.array(reaches) + 1)).astype(np.int64))
    index: Any = torch.arange(len(inputs)), slice(None), *corners.T
    return padded[index]


def survives_shifts(inputs: Tensor, classes: Tensor, share: float) -> bool:
    """False if the class seems to lie in where things are: an example's nearest neighbour tells it, until it moves."""
    moved = shifted(inputs, np.random.RandomState(0).random_sample((len(inputs), inputs.ndim - 2)), share)
    chance = classes.bincount().max() / len(classes)
    plain, after = (
        (classes[torch.cdist(own.flatten(1), inputs.flatten(1)).fill_diagonal_(math.inf).argmin(1)] == classes)
        .float()
        .mean()
        for own in (inputs, moved)
    )
    return bool(plain - chance < 0.2 or after - chance > (plain - chance) / 2)


def moved_with_masks(
    inputs: Tensor, masks: Tensor, randoms: Sequence[np.random.Generator], augment: Augment
) -> tuple[Tensor, Tensor]:
    """Crops, zooms, shifts and flips both alike. A pixel takes its nearest's label, and one from outside has none."""
    if not (any(vars(augment).values()) and len(inputs)):
        return inputs, masks
    size, maps = np.array(masks.shape[1:]), np.zeros((len(inputs), 2, 3), np.float32)
    for own, random in zip(maps, randoms, strict=True):
        box = random_box([*size], [*size], random) if augment.crop else [slice(0, side) for side in size]
        starts, stops = np.array([(edge.start, edge.stop) for edge in box]).T / size
        zoom = (1 + (augment.zoom or 0)) ** random.uniform(-1, 1)
        reach = np.rint(size * (abs(1 - zoom) / 2 + (augment.shift or 0))).astype(int)
        centre = starts + stops - 1 + 2 * random.integers(-reach, reach + 1) / size
        own[:, :2], own[:, 2] = np.diag(zoom * (stops - starts)[::-1]), centre[::-1]
        own[0, 0] *= -1 if augment.flip and random.random() < 0.5 else 1
    grid = F.affine_grid(torch.from_numpy(maps), [*inputs.shape], align_corners=False)
    labels = F.grid_sample((masks - IGNORED)[:, None].float(), grid, "nearest", align_corners=False)
    return F.grid_sample(inputs, grid, align_corners=False), labels[:, 0].long() + IGNORED


def mixed(inputs: Tensor, targets: Tensor, augment: Augment, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """MixUp or CutMix of each example but the first with the one before it, and of their rows of targets."""
    own, other = inputs[1:], inputs[:-1]
    cuts = augment.cutmix > 0 and (augment.mixup == 0 or random.random() < 0.5)
    alpha = augment.cutmix if cuts else augment.mixup
    kept = float(random.beta(alpha, alpha))
    if cuts:
        size, box = inputs.shape[2:], []
        for side in size:
            centre, half = int(random.integers(side)), round(side * (1 - kept) ** (1 / len(size)) / 2)
            box.append(slice(max(0, centre - half), min(side, centre + half)))
        kept = 1 - math.prod(edge.stop - edge.start for edge in box) / math.prod(size)
        blend = own.clone()
        region = (slice(None), slice(None), *box)
        blend[region] = other[region]
    else:
        blend = own * kept + other * (1 - kept)
    return blend, targets[1:] * kept + targets[:-1] * (1 - kept)
