"""The one optimiser: AdamW, which hands some parameters to Muon or to a row-wise RMSprop."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from translution.models.base import Model
from translution.training.optimizers import muon, rowwise
from translution.training.optimizers.groups import parameter_groups
from translution.training.options import Recipe


class Optimizer(torch.optim.AdamW):
    """`matrices` step by Muon, and the tables of a group that is marked "rowwise" by RMSprop. A step uses up their
    gradients. A group's "rate" is the multiple of the learning rate that it gets.
    """

    def __init__(self, groups: Any, matrices: Iterable[tuple[nn.Parameter, bool]], **options: Any) -> None:
        super().__init__(groups, **options)
        self._is_table = dict(matrices)
        self.set_rate(options["lr"])

    def set_rate(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr * group.get("rate", 1)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group.get("rowwise"):
                for weight in weights:
                    self._step_rows(weight, group)
            elif weights := [weight for weight in weights if weight in self._is_table]:
                for weight in weights:
                    if not self.state[weight]:
                        self.state[weight]["momentum"] = torch.zeros_like(weight)
                momenta, tables = [self.state[w]["momentum"] for w in weights], [self._is_table[w] for w in weights]
                muon.step(weights, momenta, tables, group)
            for weight in weights:
                weight.grad = None  # so AdamW passes over it
        super().step()

    def _step_rows(self, weight: nn.Parameter, group: dict[str, Any]) -> None:
        if not (state := self.state[weight]):
            state |= {"step": 0, "row_squares": new_moment(weight, "row_squares").zero_()}
        state["step"] = count = int(state["step"]) + 1
        rowwise.step(
            weight, state["row_squares"], count=count, lr=group["lr"], beta=group["betas"][1], eps=group["eps"]
        )


# The tensors that each rule keeps for a parameter.
MOMENTS = ("exp_avg", "exp_avg_sq"), ("momentum",), ("row_squares",)


def new_moment(weight: nn.Parameter, name: str) -> torch.Tensor:
    """Room for one of `MOMENTS`, sharded as the weight is."""
    return torch.empty_like(weight.detach()[:, :1] if name == "row_squares" else weight)


def make_optimizer(model: Model, recipe: Recipe, device: torch.device) -> Optimizer:
    """Fused, AdamW makes one pass over memory and no temporary the size of a table."""
    fused = device.type in ("cpu", "cuda", "mps", "xpu") or None
    matrices = muon.hidden_matrices(model) if recipe.optimizer == "muon" else ()
    optimizer = Optimizer(parameter_groups(model, recipe), matrices, lr=recipe.lr, fused=fused)
    # DDP and FSDP2 exchange dense gradients, and a GPU would stall to count a sparse one's rows.
    alone = not (torch.distributed.is_available() and torch.distributed.is_initialized()) and device.type == "cpu"
    tables = {weight for group in optimizer.param_groups if group.get("rowwise") for weight in group["params"]}
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight in tables:
            module.sparse = alone
    return optimizer
