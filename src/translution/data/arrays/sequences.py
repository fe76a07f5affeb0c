"""Sequences of vectors, for a ViT of one axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from translution.data.arrays.padded import Padded
from translution.data.files import Reading
from translution.data.kind import Batch, Graph, mask_of, moved
from translution.data.options import SEQUENCE_LAYOUTS, DataOptions
from translution.data.patches import choose_patch, patch_for, per_axis
from translution.models.storage import unwrap


@dataclass(frozen=True, kw_only=True)
class Sequences(Padded):
    name = holds = noun = "sequences"
    family, flags, layouts, unit = "vit", ("image_size", "channels"), SEQUENCE_LAYOUTS, "step"

    other_families = ("pyramid",)

    length: int  # that all are padded to

    @classmethod
    def fit(cls, splits: Mapping[str, Any], reading: Reading, earlier: Self | None) -> Self:
        train = splits["train"]
        mean, std = (earlier.mean, earlier.std) if earlier else cls.moments(train)
        if reading.get("channels", len(mean)) != len(mean):
            raise ValueError(f"{train.name} has {len(mean)} channels, expected {reading.get('channels')}")
        longest = max(len(split.source.read(0)) for split in splits.values())
        (length,) = per_axis(reading.options.image_size or (max(longest, earlier.length if earlier else 0),), 1)
        patch = reading.get("patch_size", choose_patch((length,))[0])[0]
        fields = {"layout": train.source.layout, "mean": mean, "std": std, "length": patch * math.ceil(length / patch)}
        return cls(**cls.common(train, reading), **fields)

    def model_options(self) -> dict[str, Any]:
        return {"image_size": (self.length,), "channels": len(self.mean), "classes": len(self.task.outputs)}

    def model_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"patch_size": patch_for((self.length,), given.get("patch_size")), "stem": given.get("stem", "linear")}

    def input_summary(self) -> str:
        return f"sequences of up to {self.length} steps, with {len(self.mean)} channel{'s' * (len(self.mean) > 1)}"

    def adjusted(self, options: DataOptions) -> Self:
        return replace(self, length=per_axis(options.image_size or (self.length,), 1)[0])

    def resizing(self) -> dict[str, Any]:
        return {"image_size": (self.length,), "mode": "extend"}

    def prepare(self, name: str, raw: np.ndarray) -> np.ndarray:
        if len(steps := self.unpadded(name, raw, len(self.mean))) > self.length:
            raise ValueError(
                f"{name} has {len(steps):,} steps, but the model takes {self.length:,} and nothing is cropped; "
                "train or evaluate with a larger --image-size"
            )
        return ((steps - self.mean) / self.std).T

    def collate(self, examples: Sequence[np.ndarray]) -> Tensor:
        """(examples, channels, steps)."""
        batch = np.full((len(examples), len(self.mean), self.length), np.nan, np.float32)
        for row, example in zip(batch, examples, strict=True):
            row[:, : example.shape[1]] = example
        return torch.from_numpy(batch)

    def outputs(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> Batch:
        config: Any = unwrap(module).config
        patch = getattr(config, "patch_size", None)  # a pyramid takes no mask, and reads padding as the mean
        mask = mask_of(~inputs[:, 0, :: patch[0]].isnan(), device) if patch else {}
        return module(inputs.where(~inputs.isnan(), 0).to(device), **mask), moved(targets, device)

    def graph(self) -> Graph:
        values = torch.randn(5, self.length, len(self.mean)) * torch.tensor(self.std) + torch.tensor(self.mean)
        values[1, 1 + self.length // 2 :] = torch.nan
        shaped = values[..., 0] if self.layout == "NT" else values.mT if self.layout == "NCT" else values
        meaning = f"{self.layout}, in the training data's units; NaN pads the end of a shorter sequence"
        return Graph("sequences", meaning, shaped.contiguous())

    def from_graph(self, inputs: Tensor) -> Tensor:
        steps = inputs[..., None] if self.layout == "NT" else inputs.mT if self.layout == "NCT" else inputs
        return ((steps - torch.tensor(self.mean)) / torch.tensor(self.std)).mT
