"""Muon (Jordan et al., 2024) for the matrices inside the blocks, and AdamW for every other parameter."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.rivals.convolutions import ConvS2S
from translution.models.base import Model
from translution.training.parallel import fill, unshard

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_RMS = 0.2  # of a typical AdamW update. Muon's is scaled to match, so one rate serves both (arXiv 2502.16982).
CHUNK = 2**22  # entries of a table that are updated at once, so that no temporary is the size of a table


def hidden_matrices(model: Model) -> Iterator[tuple[nn.Parameter, bool]]:
    """The blocks' weights that map channels to channels, and whether each is a table with a matrix in every row."""
    for module in model.blocks.modules():
        for name, weight in module.named_parameters(recurse=False):
            if name.endswith("_table") and weight.ndim == 3:
                yield weight, True
            elif name == "weight" and isinstance(module, nn.Linear | ConvS2S):
                yield weight, False


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of each of (count, rows, columns) near to 1, and keeps the singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """AdamW, except that `matrices` step along their orthogonalised Nesterov momentum. A step uses up their gradients.

    Unlike `torch.optim.Muon` it takes tables and sharded weights, and it stays in float32, which a CPU runs fastest.
    """

    def __init__(self, groups: Any, matrices: Iterable[tuple[nn.Parameter, bool]], **options: Any) -> None:
        super().__init__(groups, **options)
        self._is_table = dict(matrices)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._is_table and weight.grad is not None:
                    direction = self._direction(weight, weight.grad)
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                    weight.grad = None  # so AdamW passes over it
        super().step()

    def _direction(self, weight: nn.Parameter, grad: Tensor) -> Tensor:
        """Overwrites the gradient with the update."""
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(grad, 1 - MOMENTUM)
        update = unshard(grad.lerp_(state["momentum"], MOMENTUM)).contiguous()
        matrices = update if self._is_table[weight] else update.flatten(1)[None]
        scale = ADAMW_RMS * math.sqrt(max(matrices.shape[1:]))
        for chunk in matrices.split(max(1, CHUNK // matrices[0].numel())):
            torch.mul(orthogonalise(chunk), scale, out=chunk)
        return grad if update is grad else fill(grad, update)
