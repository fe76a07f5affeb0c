"""Point clouds: each point's first channels are its position."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from translution.data.arrays.padded import Padded
from translution.data.files import Reading
from translution.data.options import POINT_LAYOUTS
from translution.data.points import Example, PointKind

NEIGHBOURS = 16  # of a typical point, within the default cutoff


@dataclass(frozen=True, kw_only=True)
class Clouds(Padded, PointKind):
    name, holds, noun = "clouds", "point clouds", "point clouds"
    flags, layouts, unit = ("cutoff", "symmetry", "axes"), POINT_LAYOUTS, "point"

    @classmethod
    def fit(cls, splits: Mapping[str, Any], reading: Reading, earlier: Self | None) -> Self:
        train = splits["train"]
        mean, std = cls.moments(train)
        if (axes := reading.get("axes", min(3, len(mean)))) > len(mean):
            raise ValueError(f"{train.name} has {len(mean)} channels, too few for --axes {axes}")
        reaches = (
            np.sort(np.linalg.norm(cloud[:, :axes] - point[:axes], axis=1))[: NEIGHBOURS + 1][-1]
            for cloud in cls.sampled(train, 64)
            for point in cloud[:: 1 + len(cloud) // 8]
        )
        return cls(
            **cls.common(train, reading),
            cutoff=reading.get("cutoff") or float(f"{np.median([*reaches]):.2g}") or 1.0,
            symmetry=reading.get("symmetry", "translation"),
            axes=axes,
            pool=cls.pool_in(reading) or "mean",
            layout=train.source.layout,
            mean=earlier.mean if earlier else tuple(mean[axes:]),
            std=earlier.std if earlier else tuple(std[axes:]),
        )

    @property
    def channels(self) -> int:
        return len(self.mean) + 1

    @property
    def contents(self) -> str:
        return f"points on {self.axes} axes, with {len(self.mean)} more channels"

    def prepare(self, name: str, raw: np.ndarray) -> Example:
        positions, rest = np.hsplit(self.unpadded(name, raw, self.axes + len(self.mean)), [self.axes])
        features = np.pad((rest - self.mean) / self.std, ((0, 0), (0, 1)), constant_values=1)
        return Example(features.astype(np.float32), positions, np.zeros((self.axes, self.axes)))
