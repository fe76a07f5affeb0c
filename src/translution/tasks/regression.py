"""One number or several for each example. The model learns them standardised."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.checks import some
from translution.tasks.base import LabelledTask, Metrics, Task
from translution.tasks.labels import Labels
from translution.tasks.metrics import for_each

MAX_TARGET = 1e300
_FAR = 100  # deviations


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
        if (values == values[0]).all():
            raise ValueError(f"every label in {labels.name} is {values[0, 0]:g}, so there is nothing to learn")
        names = labels.column_names if labels.columns or labels.width > 1 else ("target",)
        return cls(names, (0.0,) * len(names), (1.0,) * len(names)).rescaled(labels)

    def rescaled(self, labels: Labels) -> Self:
        mean, std = moments(self.values(labels))
        return replace(
            self, target_mean=tuple(mean.tolist()), target_std=tuple(np.where(std, std, self.target_std).tolist())
        )

    def rows_from(self, earlier: Task) -> dict[int, int] | None:
        same = all(getattr(earlier, name, None) == getattr(self, name) for name in ("outputs", "target_std"))
        return None if same else {}

    def covers(self, labels: Labels) -> bool:
        named = sorted(labels.columns or self.target_names) == sorted(self.target_names)
        return named and super().covers(labels) and self.in_reach(self.targets(labels))

    def in_reach(self, targets: np.ndarray) -> bool:
        """Whether a model could learn these standardised targets. Far off, they are of another quantity or unit."""
        return bool(np.median(np.abs(targets), 0).max() < _FAR)

    def targets(self, labels: Labels) -> np.ndarray:
        with np.errstate(over="ignore"):
            return ((self.values(labels) - self.target_mean) / self.target_std).astype(np.float32)

    def values(self, labels: Labels) -> np.ndarray:
        """In the labels' own units, and the order of the targets."""
        if labels.width != len(self.target_names):
            raise ValueError(f"{labels.name} has {labels.width} labels per example, expected {len(self.target_names)}")
        values = labels.numbers()
        if sorted(labels.columns) == sorted(self.target_names):
            values = values[:, [labels.columns.index(name) for name in self.target_names]]
        if np.abs(values).max() > MAX_TARGET:
            raise ValueError(f"{labels.name} has the label {np.abs(values).max():g}, past the limit of {MAX_TARGET:g}")
        return values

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
        unit = 2.0 ** math.frexp(max(self.target_std))[1]  # so that no square overflows
        std = torch.tensor(self.target_std, dtype=torch.float64) / unit
        errors, spread = (observed.double() - targets) * std, (targets - targets.double().mean(0)) * std
        mae, mse, variance = errors.abs().mean(0), errors.square().mean(0), spread.square().mean(0)
        trivial = (targets - self.uninformed(targets.double())) * std
        r2 = (1 - mse / variance).where(targets.amax(0) > targets.amin(0), math.nan)

        def figures(part: slice) -> Metrics:
            explained = float(r2[part].nanmean())
            return {
                "mae": unit * float(mae[part].mean()),
                "rmse": unit * float(mse[part].mean().sqrt()),
                "r2": None if math.isnan(explained) else explained,
                "baseline": unit * float(trivial[:, part].square().mean().sqrt()),
                "baseline_mae": unit * float(trivial[:, part].abs().mean()),
            }

        metrics = figures(slice(None))
        for index, name in enumerate(self.target_names if len(self.target_names) > 1 else ()):
            metrics |= for_each(name, figures(slice(index, index + 1)))
        return metrics

    def uninformed(self, targets: Tensor) -> Tensor:
        """What the baseline answers."""
        return targets.mean(0)

    def predictions(self, outputs: Tensor) -> Tensor:
        mean, std = torch.tensor([self.target_mean, self.target_std], dtype=torch.float64)
        return outputs.double() * std + mean

    def temperature(self, outputs: Tensor, targets: Tensor) -> float:
        return 1.0

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        """In float32, which every runtime has, unless that would lose what the model tells apart."""
        scales = zip(self.target_mean, self.target_std, strict=True)
        if all(abs(mean) < 1e3 * std and 1e-30 < std < 1e30 for mean, std in scales):
            return {"values": outputs * torch.tensor(self.target_std) + torch.tensor(self.target_mean)}
        return {"values": self.predictions(outputs)}

    def answer(self, predictions: Tensor, top: int) -> dict[str, Any]:
        values = dict(zip(self.target_names, predictions.tolist(), strict=True))
        return ({"value": predictions.item()} if len(values) == 1 else {}) | {"values": values}

    def cells(self, answer: dict[str, Any], top: int) -> list[tuple[str, str]]:
        pairs = zip(answer["values"].items(), self.target_std, strict=True)
        return [(name, _shown(value, std)) for (name, value), std in pairs]


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation, which is 0 for a constant one. No size of number overflows or vanishes."""
    unit = np.ldexp(1.0, np.frexp(np.abs(values).max(0))[1])
    return (values / unit).mean(0) * unit, (values / unit).std(0) * unit * (values != values[0]).any(0)


def _shown(value: float, std: float) -> str:
    """To the digits that float32 keeps of a standardised target."""
    return f"{round(value, 4 - math.floor(math.log10(std))) + 0:.15g}"
