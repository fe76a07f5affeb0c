"""The paper's augmentations, each drawn from the generator that it is handed."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from translution.data.images.pixels import centre_box, resized
from translution.data.options import Augment
from translution.extras import require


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
