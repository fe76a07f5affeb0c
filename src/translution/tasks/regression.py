"""One number or several for each example. The model learns them standardised."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.checks import some
from translution.tasks.base import LabelledTask, Metrics
from translution.tasks.labels import Labels
from translution.tasks.metrics import for_each


@dataclass(frozen=True)
class Regression(LabelledTask):
    name = "regression"
    metric_names = ("rmse", "mae", "r2", "loss")

    target_names: tuple[str, ...]
    target_mean: tuple[float, ...]
    target_std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not len(self.target_names) == len(self.target_mean) == len(self.target_std) or min(self.target_std) <= 0:
            raise ValueError(f"expected a mean and a positive std for each of {len(self.target_names)} targets")

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.target_names

    @classmethod
    def of(cls, labels: Labels, notes: list[str]) -> Self:
        values = labels.numbers()
        varies = np.ptp(values, axis=0) > 0
        if not varies.any():
            raise ValueError(f"every label in {labels.name} is {values[0, 0]:g}, so there is nothing to learn")
        names = labels.column_names if labels.columns or labels.width > 1 else ("target",)
        return cls(names, tuple(values.mean(0).tolist()), tuple(np.where(varies, values.std(0), 1).tolist()))

    def targets(self, labels: Labels) -> np.ndarray:
        if labels.width != len(self.target_names):
            raise ValueError(f"{labels.name} has {labels.width} labels per example, expected {len(self.target_names)}")
        values = labels.numbers()
        if sorted(labels.columns) == sorted(self.target_names):
            values = values[:, [labels.columns.index(name) for name in self.target_names]]
        return ((values - self.target_mean) / self.target_std).astype(np.float32)

    def summary(self, targets: np.ndarray) -> str:
        ends = self.predictions(torch.from_numpy(np.stack([targets.min(0), targets.max(0)]))).T.tolist()
        ranges = [
            f"{name!r} from {_shown(low, std)} to {_shown(high, std)}"
            for name, (low, high), std in zip(self.target_names, ends, self.target_std, strict=True)
        ]
        return f"regression of {some(ranges, 10)}"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs.float(), targets, reduction="sum") / len(self.target_names)

    def observe(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs

    def metrics(self, observed: Tensor, targets: Tensor) -> Metrics:
        std = torch.tensor(self.target_std, dtype=torch.float64)
        errors, spread = (observed.double() - targets) * std, (targets - targets.double().mean(0)) * std
        mae, mse, variance = errors.abs().mean(0), errors.square().mean(0), spread.square().mean(0)
        r2 = (1 - mse / variance).where(targets.amax(0) > targets.amin(0), math.nan)

        def figures(part: slice) -> Metrics:
            explained = float(r2[part].nanmean())
            return {
                "mae": float(mae[part].mean()),
                "rmse": float(mse[part].mean().sqrt()),
                "r2": None if math.isnan(explained) else explained,
                "baseline": float(variance[part].mean().sqrt()),
                "baseline_mae": float(spread[:, part].abs().mean()),
            }

        metrics = figures(slice(None))
        for index, name in enumerate(self.target_names if len(self.target_names) > 1 else ()):
            metrics |= for_each(name, figures(slice(index, index + 1)))
        return metrics

    def predictions(self, outputs: Tensor) -> Tensor:
        mean, std = torch.tensor([self.target_mean, self.target_std], dtype=torch.float64)
        return outputs.double() * std + mean


def _shown(value: float, std: float) -> str:
    """To the digits that float32 keeps of a standardised target."""
    return f"{round(value, 4 - math.floor(math.log10(std))) + 0:.12g}"
