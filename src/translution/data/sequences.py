"""Labelled sequences of vectors as examples for a ViT of one axis. NaN pads them at the end."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from translution.data.description import SequenceDescription
from translution.data.options import DataOptions
from translution.data.sources import Source
from translution.data.split import SourceSplit, spread
from translution.tasks.base import LabelledTask

_SAMPLED = 2048


class SequenceSplit(SourceSplit):
    description: SequenceDescription

    def size(self) -> str:
        return f"{len(self):,} sequences"

    def inputs(self, rows: np.ndarray) -> Tensor:
        """(examples, channels, steps)."""
        named = [(f"example {index} of {self.name}", self.source.read(index)) for index in self.members[rows].tolist()]
        return standardised(named, self.description)

    def check(self) -> None:
        """Raises now if the examples have other channels than the description's, or more steps."""
        for row in spread(len(self), _SAMPLED):
            self.inputs(np.array([row]))


def describe_sequences(
    sources: Mapping[str, Source], train: Source, task: LabelledTask, options: DataOptions
) -> SequenceDescription:
    """The length is that of the longest array, and the channels' moments come from a sample of the training split."""
    mean, std = moments(train)
    if options.channels not in (None, len(mean)):
        raise ValueError(
            f"{train.labels.name} has {len(mean)} channels as {options.layout}, expected {options.channels}"
        )
    return SequenceDescription(
        task=task,
        image_size=options.image_size or (max(len(source.read(0)) for source in sources.values()),),
        channels=len(mean),
        mean=tuple(mean.tolist()),
        std=tuple(std.tolist()),
        layout=options.layout,
    )


def moments(source: Source, unit: str = "step") -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation over a sample. A constant channel's deviation is 1."""
    count, mean, squares = 0, np.zeros(1), np.zeros(1)
    for index in spread(len(source.labels), _SAMPLED):  # Chan's update, which a large mean cannot upset
        steps = unpadded(f"example {index} of {source.labels.name}", source.read(index), unit)
        shift, count = steps.mean(0) - mean, count + len(steps)
        squares = squares + len(steps) * (steps.var(0) + shift**2 * (count - len(steps)) / count)
        mean = mean + shift * len(steps) / count
    std = np.sqrt(squares / count)
    return mean, np.where(std > 1e-12 * np.abs(mean), std, 1)


def standardised(examples: Sequence[tuple[str, np.ndarray]], description: SequenceDescription) -> Tensor:
    """A batch, (examples, channels, steps), from names and arrays of (steps, channels)."""
    (length,), channels = description.image_size, description.channels
    batch = np.full((len(examples), channels, length), np.nan, np.float32)
    for row, (name, example) in zip(batch, examples, strict=True):
        if example.shape[1] != channels:
            raise ValueError(f"{name} has {example.shape[1]} channels as {description.layout}, expected {channels}")
        if len(steps := unpadded(name, example)) > length:
            raise ValueError(
                f"{name} has {len(steps):,} steps, but the model takes {length:,} and nothing is cropped; "
                "train or evaluate with a larger --image-size"
            )
        row[:, : len(steps)] = ((steps - description.mean) / description.std).T
    return torch.from_numpy(batch)


def unpadded(name: str, example: np.ndarray, unit: str = "step") -> np.ndarray:
    """The steps before the padding, in float64."""
    values = example.astype(np.float64)
    present = np.flatnonzero(~np.isnan(values).all(1))
    if not len(present):
        raise ValueError(f"{name} holds only NaN")
    steps = values[: present[-1] + 1]
    if not (finite := np.isfinite(steps)).all():
        step, channel = np.argwhere(~finite)[0]
        raise ValueError(
            f"{name} holds {steps[step, channel]} at {unit} {step}, channel {channel}, but NaN may only pad the end of "
            "every channel; fill the gap, or check --layout"
        )
    return steps
