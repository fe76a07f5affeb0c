"""Boxes and sizes of one image or volume, (*size, channels)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601


def with_channels(name: str, example: np.ndarray, channels: int) -> np.ndarray:
    if (have := example.shape[-1]) == channels:
        return example
    if (have, channels) == (1, 3):
        return example.repeat(3, -1)
    if (have, channels) == (3, 1):
        grey = (example * _LUMA).sum(-1, keepdims=True)
        return np.rint(grey).astype(np.uint8) if example.dtype == np.uint8 else grey
    raise ValueError(f"{name} has {have} channels, expected {channels}")


def centre_box(shape: Sequence[int], size: Sequence[int], fraction: float) -> tuple[slice, ...]:
    """`fraction` of the largest centred box with the proportions of `size`."""
    scale = fraction * min(have / want for have, want in zip(shape, size, strict=True))
    sides = [max(1, round(want * scale)) for want in size]
    return tuple(slice((have - side) // 2, (have + side) // 2) for have, side in zip(shape, sides, strict=True))


def resized(example: np.ndarray, size: tuple[int, ...], center_crop: float | None = None) -> np.ndarray:
    if center_crop is not None:
        example = example[centre_box(example.shape[:-1], size, center_crop)]
    if example.shape[:-1] == size:
        return example
    batch = torch.from_numpy(np.array(example, order="C"))[None].movedim(-1, 1)
    if len(size) == 2:
        batch = F.interpolate(batch, size, mode="bilinear", antialias=True)
    else:
        shrinks = all(have >= 2 * want for have, want in zip(example.shape, size, strict=False))
        smooth = batch if batch.is_floating_point() else batch.float()
        smooth = F.interpolate(smooth, size, mode="area" if shrinks else "trilinear")
        batch = smooth if batch.is_floating_point() else smooth.round().byte()
    return batch[0].movedim(0, -1).numpy()
