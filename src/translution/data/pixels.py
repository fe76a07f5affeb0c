"""Steps from a stored image or volume to a model's input. Examples are (*size, channels) until `normalised`."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.data.description import ImageDescription

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601


def conformed(name: str, example: np.ndarray, description: ImageDescription) -> np.ndarray:
    """The example with the description's channels, as uint8 or else as float32 on which 1 is white."""
    rank, have, want = len(description.image_size), example.shape[-1], description.channels
    if example.ndim != rank + 1:
        raise ValueError(f"{name} has examples of size {example.shape[:-1]}, expected {rank} axes")
    if example.dtype != np.uint8:
        example = example.astype(np.float32) / np.float32(description.white)
    if have == want:
        return example
    if (have, want) == (1, 3):
        return example.repeat(3, -1)
    if (have, want) == (3, 1):
        grey = (example * _LUMA).sum(-1, keepdims=True)
        return np.rint(grey).astype(np.uint8) if example.dtype == np.uint8 else grey
    raise ValueError(f"{name} has {have} channels, expected {want}")


def centre_box(shape: Sequence[int], size: Sequence[int], fraction: float) -> tuple[slice, ...]:
    """`fraction` of the largest centred box with the proportions of `size`."""
    scale = fraction * min(have / want for have, want in zip(shape, size, strict=True))
    sides = [max(1, round(want * scale)) for want in size]
    return tuple(slice((have - side) // 2, (have + side) // 2) for have, side in zip(shape, sides, strict=True))


def resized(example: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if example.shape[:-1] == size:
        return example
    batch = torch.from_numpy(np.ascontiguousarray(example))[None].movedim(-1, 1)
    if len(size) == 2:
        batch = F.interpolate(batch, size, mode="bilinear", antialias=True)
    else:
        shrinks = all(have >= 2 * want for have, want in zip(example.shape, size, strict=False))
        smooth = F.interpolate(batch.float(), size, mode="area" if shrinks else "trilinear")
        batch = smooth if batch.is_floating_point() else smooth.round().byte()
    return batch[0].movedim(0, -1).numpy()


def fitted(example: np.ndarray, description: ImageDescription) -> np.ndarray:
    size = description.object_size
    return resized(example[centre_box(example.shape[:-1], size, description.center_crop)], size)


def normalised(
    examples: Sequence[np.ndarray], description: ImageDescription, places: np.ndarray | None = None
) -> Tensor:
    """A batch, (examples, channels, *image_size). An example smaller than that is put on black.

    `places` is (examples, axes), from 0 up to 1 for the first to the last corner that fits. The default is the centre.
    """
    size = description.image_size
    batch = np.zeros((len(examples), description.channels, *size), np.float32)
    for row, example in enumerate(examples):
        box = []
        for axis, (outer, inner) in enumerate(zip(size, example.shape, strict=False)):
            corner = (outer - inner) // 2 if places is None else int(places[row, axis] * (outer - inner + 1))
            box.append(slice(corner, corner + inner))
        values = example.transpose(-1, *range(len(size)))
        batch[row][(slice(None), *box)] = values / np.float32(255) if example.dtype == np.uint8 else values
    per_channel = (-1, *[1] * len(size))
    batch -= np.array(description.mean, np.float32).reshape(per_channel)
    batch /= np.array(description.std, np.float32).reshape(per_channel)
    return torch.from_numpy(batch)


def decode_size(description: ImageDescription) -> int:
    """The side below which decoding smaller would lose detail, even in the smallest random crop."""
    return 4 * max(description.object_size)


def check_range(name: str, examples: Sequence[np.ndarray], description: ImageDescription) -> None:
    """Refuses arrays from 0 to 1 for a run that was trained on 0 to 255, and the reverse."""
    if examples[0].dtype == np.uint8:
        return
    peak = max(float(example.max()) for example in examples)
    if (description.white == 255 and 0 < peak <= 1) or (description.white == 1 and peak > 32):
        raise ValueError(
            f"{name} holds values up to {peak:g}, but the training data ran up to {description.white:g}; rescale it"
        )
