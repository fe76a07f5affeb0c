"""A property of atoms, less its per-element references, and for an energy its stress and forces.

A row of outputs or targets has the values, then any six numbers of stress, then any three numbers an atom. In the
targets NaN pads those, and infinity stands for what a frame does not say.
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
    stress_std: float = 0.0  # the stress that counts as 1, in the files' unit; or 0 for none
    weights: tuple[float, float, float] = (1.0, 1.0, 1.0)  # of the values, the forces and the stress
    # Below this, in place of `_SOFT`, an atom's error of energy counts by its square. Every atom's energy moves with
    # every weight, so the gradient of an absolute error stays a hundred times that of the forces, and drowns it.
    soft: float = 0.0

    @property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        forces, stress = ("force_mae", "force_rmse") * self.with_forces, ("stress_mae",) * bool(self.stress_std)
        return (*forces, "mae", "rmse", "r2", *stress, "loss")

    def in_reach(self, targets: np.ndarray) -> bool:
        return True  # the references decide it, and they can be fitted again

    def summary(self, targets: np.ndarray) -> str:
        errors = np.abs(targets[np.isfinite(targets[:, 0])]).mean(0) * self.target_std
        fitted = [
            f"{name!r} (a fit on the elements errs by {e:.4g})" for name, e in zip(self.outputs, errors, strict=True)
        ]
        learned = ", and forces" * self.with_forces + ", and stress" * bool(self.stress_std)
        return f"regression of {some(fitted, 10)}{learned}"

    def parts(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The values, the forces as (examples, atoms, 3), and the stress."""
        values, stress, forces = rows.tensor_split([width := len(self.outputs), width + 6 * bool(self.stress_std)], 1)
        return values, forces.reshape(len(rows), forces.shape[1] // 3, 3), stress

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Absolute errors, by which the field ranks models. With forces, every term is per atom."""
        (values, forces, stress), given = self.parts(_errors(outputs.float(), targets)), self.parts(targets)[1][:, :, 0]
        atoms = (~given.isnan()).sum(1).clamp(min=1)
        soft = self.soft * atoms[:, None]
        each = self.weights[0] * (values.hypot(soft.clamp(min=_SOFT)) - soft).mean(1)
        loss = ((each + self.weights[1] * (_length(forces) * given.isfinite()).sum(1)) / atoms).sum()
        return loss + self.weights[2] * _length(stress).sum() if self.stress_std else loss

    def observe(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The values; then for the forces and the stress, the count, errors, squares and targets' size."""
        sums = []
        for errors, wanted in zip(self.parts(_errors(outputs, targets))[1:], self.parts(targets)[1:], strict=True):
            terms = wanted.isfinite(), errors.abs(), errors.square(), wanted.nan_to_num(0, 0).abs()
            sums += [term.flatten(1).sum(1) for term in terms]
        return torch.cat([self.parts(outputs)[0], torch.stack(sums, 1)], 1)

    def metrics(self, observed: Tensor, targets: Tensor) -> Metrics:
        metrics: Metrics = {"mae": None, "rmse": None, "r2": None}
        if (known := targets[:, 0].isfinite()).any():
            metrics = super().metrics(observed[known, :-8], targets[known]) | {"baseline_is": "a fit on the elements"}
        sums = observed[:, -8:].double().sum(0).view(2, 4).tolist()
        scales = {"force": self.target_std[0] * self.with_forces, "stress": abs(self.stress_std)}
        for (name, scale), (count, absolute, squared, size) in zip(scales.items(), sums, strict=True):
            figures = {f"{name}_mae": absolute, f"{name}_rmse": (squared * count) ** 0.5, f"baseline_{name}_mae": size}
            metrics |= {key: scale * value / count if count else None for key, value in figures.items() if scale}
        return metrics

    def uninformed(self, targets: Tensor) -> Tensor:
        return torch.zeros_like(targets)  # the fit on the training data's elements


def _errors(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets.nan_to_num(0, 0)).where(targets.isfinite(), 0)


def _length(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(-1) + _SOFT**2).sqrt()
