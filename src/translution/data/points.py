"""What atoms and point clouds share: batches for a model of points."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from translution.checks import one_of
from translution.data.files import Reading
from translution.data.kind import Batch
from translution.data.labelled import Labelled


class Example(NamedTuple):
    features: np.ndarray  # (points,) places among the elements, or (points, channels)
    positions: np.ndarray
    cell: np.ndarray
    volume: float = 0.0  # 0 if it has no stress
    state: np.ndarray = np.zeros(0, np.float32)


class Points(NamedTuple):
    """A batch, padded to its largest example."""

    features: Tensor
    positions: Tensor  # in float64, which keeps large coordinates apart
    present: Tensor
    cell: Tensor
    volume: Tensor
    state: Tensor

    def tensor_split(self, pieces: int) -> list["Points"]:
        return [*map(Points._make, zip(*(tensor.tensor_split(pieces) for tensor in self), strict=True))]

    def to(self, device: torch.device) -> "Points":
        """MPS has no float64, so there each example is moved to the origin, which no model of points can tell."""
        if device.type != "mps":
            return Points._make(tensor.to(device, copy=True) for tensor in self)
        narrow = self._replace(
            positions=(self.positions - self.positions[:, :1]).float(),
            cell=self.cell.float(),
            volume=self.volume.float(),
        )
        return Points._make(tensor.to(device) for tensor in narrow)


@dataclass(frozen=True, kw_only=True)
class PointKind(Labelled):
    family = "points"

    cutoff: float
    symmetry: str
    axes: int = 3
    pool: str

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @property
    @abstractmethod
    def contents(self) -> str: ...

    def usual_points(self, train: Any) -> float:
        return float(np.mean([len(self.example(train.source, index).positions) for index in train.sample(32)]))

    def suited(self, train: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """A rule gives its batch in points."""
        batch = {
            name: max(1, round(size / self.usual_points(train)))
            for name, size in defaults.items()
            if name == "batch_size"
        }
        return super().suited(train, defaults) | batch

    @staticmethod
    def pool_in(reading: Reading) -> str | None:
        pool = reading.get("pool", "auto")
        return None if pool == "auto" else one_of("--pool for points", pool, ("sum", "mean"))

    def model_options(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in ("cutoff", "symmetry", "axes", "pool", "channels")}
        return shared | {"classes": len(self.task.outputs)}

    def input_summary(self) -> str:
        return f"{self.contents}; cutoff {self.cutoff:g}, symmetry {self.symmetry}, pool {self.pool}"

    def collate(self, examples: Sequence[Example]) -> Points:
        features, positions, *others = zip(*examples, strict=True)
        present = padded([np.ones(len(points), bool) for points in positions])
        return Points(
            padded(features), padded(positions), present, *(torch.from_numpy(np.array(own)) for own in others)
        )

    def outputs(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> Batch:
        return applied(module, inputs.to(device)), targets.to(device)


def applied(module: nn.Module, points: Points, **keywords: Any) -> Tensor:
    present = points.present
    return module(
        points.features[present],
        points.positions[present],
        present.nonzero()[:, 0],
        cell=points.cell,
        state=points.state,
        **keywords,
    )


def padded(arrays: Sequence[np.ndarray], fill: float = 0) -> Tensor:
    batch = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), fill, arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(batch)
