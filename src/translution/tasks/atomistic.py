"""A property of atoms, less its per-element references, and for an energy its forces.

With forces, a row of outputs or targets goes on with three numbers an atom. In the targets, NaN pads them.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from translution.checks import some
from translution.tasks.base import Metrics
from translution.tasks.regression import Regression

_SOFT = 1e-3  # of the targets' scale: an error below this counts by its square


@dataclass(frozen=True)
class Atomistic(Regression):
    with_forces: bool

    @property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("force_mae", "force_rmse") * self.with_forces + ("mae", "rmse", "r2", "loss")

    def in_reach(self, targets: np.ndarray) -> bool:
        return True  # the references decide it, and they can be fitted again

    def summary(self, targets: np.ndarray) -> str:
        errors = np.abs(targets).mean(0) * self.target_std
        fitted = [
            f"{name!r} (a fit on the elements errs by {e:.4g})" for name, e in zip(self.outputs, errors, strict=True)
        ]
        return f"regression of {some(fitted, 10)}{', and forces' * self.with_forces}"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Absolute errors, by which the field ranks models. With forces, both terms are per atom."""
        values, forces, known = self._errors(outputs.float(), targets)
        loss = _length(values[:, :, None]).mean(1)
        return ((loss + (_length(forces) * known).sum(1)) / known.sum(1).clamp(min=1)).sum()

    def observe(self, outputs: Tensor, targets: Tensor) -> Tensor:
        (_, forces, known), width = self._errors(outputs, targets), len(self.outputs)
        sums = (
            3 * known.sum(1),
            forces.abs().sum((1, 2)),
            forces.square().sum((1, 2)),
            targets[:, width:].abs().nansum(1),
        )
        return torch.cat([outputs[:, :width], torch.stack(sums, 1)], 1)

    def metrics(self, observed: Tensor, targets: Tensor) -> Metrics:
        metrics = super().metrics(observed[:, :-4], targets) | {"baseline_is": "a fit on the elements"}
        if not self.with_forces:
            return metrics
        (count, absolute, squared, size), scale = observed[:, -4:].double().sum(0).tolist(), self.target_std[0]
        return metrics | {
            "force_mae": scale * absolute / count if count else None,
            "force_rmse": scale * (squared / count) ** 0.5 if count else None,
            "baseline_force_mae": scale * size / count if count else None,
        }

    def _errors(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the values, those of the forces as (examples, atoms, 3), and which atoms have forces."""
        errors, width = (outputs - targets.nan_to_num()).where(~targets.isnan(), 0), len(self.outputs)
        known = ~targets[:, width::3].isnan()
        return errors[:, :width], errors[:, width:].reshape(*known.shape, 3), known


def _length(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(-1) + _SOFT**2).sqrt()
