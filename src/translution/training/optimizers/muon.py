"""Muon (Jordan et al., 2024): a step along the orthogonalised Nesterov momentum.

Unlike `torch.optim.Muon` it takes tables and sharded weights, stays in float32, and batches matrices of one shape.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.conv import Filters
from translution.layers.rivals.convolutions import ConvS2S
from translution.models.base import Model
from translution.models.families.stages import Stem
from translution.ops.fused.products import multiply
from translution.training.parallel import fill, unshard

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_RMS = 0.2  # of a typical AdamW update. Muon's is scaled to match, so one rate serves both (arXiv 2502.16982).
CHUNK = 2**22  # entries that are updated at once, so that no temporary is the size of a table or of the model


def hidden_matrices(model: Model) -> Iterator[tuple[nn.Parameter, bool]]:
    """The blocks' weights that map channels to channels, and whether each is a table with a matrix in every row."""
    for module in nn.ModuleList(model.hidden()).modules():
        for name, weight in module.named_parameters(recurse=False):
            if name.endswith("_table") and weight.ndim == 3:
                yield weight, True
            elif name == "weight" and isinstance(module, nn.Linear | ConvS2S | Filters | Stem):
                yield weight, False


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of each of (count, rows, columns) near to 1, and keeps the singular vectors.

    An iteration multiplies by a polynomial of the small Gram matrix. So in full float32 all of them are done on that,
    and applied once, for a third of the work. Products with fewer digits, such as TF32, apply each in turn.
    """
    exact = matrices.is_cpu and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    x, tall = matrices, matrices.shape[1] > matrices.shape[2]
    for iterations in [ITERATIONS] if exact else [1] * ITERATIONS:
        gram = multiply(x.mT, x, symmetric=True) if tall else multiply(x, x.mT, symmetric=True)
        if x is matrices:
            squares = gram.diagonal(0, 1, 2).sum(1).clamp(min=1e-24)[:, None, None]
            factor = _polynomial(gram.div_(squares), iterations).mul_(squares.rsqrt())
        else:
            factor = _polynomial(gram, iterations)
        x = multiply(x, factor) if tall else multiply(factor, x)
    return x


def _polynomial(gram: Tensor, iterations: int) -> Tensor:
    """What that many iterations of Newton and Schulz multiply a matrix by. All of these are symmetric, and commute."""
    a, b, c = NEWTON_SCHULZ
    factor = multiply(gram, gram, gram, scale=c, base_scale=b, symmetric=True)
    factor.diagonal(0, 1, 2).add_(a)
    if iterations == 1:
        return factor
    gram = multiply(multiply(factor, gram, symmetric=True), factor, symmetric=True)
    return multiply(_polynomial(gram, iterations - 1), factor, symmetric=True)


def step(
    weights: Sequence[Tensor], momenta: Sequence[Tensor], tables: Sequence[bool], group: Mapping[str, Any]
) -> None:
    """Updates the weights and their momenta, and overwrites their gradients."""
    lr, decay, momentum = group["lr"], group["weight_decay"], group.get("momentum", MOMENTUM)
    grads: list[Any] = [weight.grad for weight in weights]
    torch._foreach_lerp_([*momenta], grads, 1 - momentum)
    torch._foreach_lerp_(grads, [*momenta], momentum)
    if decay:
        torch._foreach_mul_([*weights], 1 - lr * decay)
    by_shape = defaultdict(list)
    for weight, table in zip(weights, tables, strict=True):
        by_shape[tuple(weight.shape[1:]) if table else (len(weight), weight.numel() // len(weight))].append(weight)
    for shape, alike in by_shape.items():
        count = max(1, CHUNK // max(weight.numel() for weight in alike))
        for start in range(0, len(alike), count):
            _descend(alike[start : start + count], shape, lr * ADAMW_RMS * math.sqrt(max(shape)))


def _descend(weights: Sequence[Tensor], shape: tuple[int, ...], size: float) -> None:
    parts = [unshard(weight.grad).reshape(-1, *shape) for weight in weights]
    matrices = torch.cat(parts) if len(parts) > 1 else parts[0]
    if matrices.numel() <= CHUNK:
        matrices = orthogonalise(matrices)
    else:
        for chunk in matrices.split(max(1, CHUNK // math.prod(shape))):
            chunk.copy_(orthogonalise(chunk))
    for weight, direction in zip(weights, matrices.split([len(part) for part in parts]), strict=True):
        direction = direction.view(weight.shape)
        weight.sub_(fill(weight.grad, direction) if hasattr(weight, "full_tensor") else direction, alpha=size)
