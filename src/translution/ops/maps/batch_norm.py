"""BatchNorm, GELU and a residual."""

from collections.abc import Sequence
from ctypes import byref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops import library, native
from translution.ops.kernel import Maybe, Memo, bind

EPS = 1e-5


def _definition(
    x: Tensor, residual: Maybe, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, momentum: float | None
) -> Tensor:
    y = F.gelu(
        F.batch_norm(x.movedim(-1, 1), mean, variance, weight, bias, momentum is not None, momentum or 0.0, EPS)
    ).movedim(1, -1)
    return y if residual is None else y + residual


def _run(x: Tensor, *operands: Maybe) -> None:
    sizes = x.numel() // x.shape[-1], x.shape[-1], native.threads_for(x.numel())
    call = library.struct("BatchNormCall")(*sizes, EPS, *map(native.address, (x, *operands)))
    native.check(library.kernels().batch_norm(byref(call), x.element_size()), x)


def _forward(
    memo: Memo | None,
    x: Tensor,
    residual: Maybe,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
) -> Tensor:
    out, moments, rows = x.new_empty(x.shape), weight.new_empty(2, len(weight)), x.numel() // len(weight)
    _run(x.contiguous(), None if residual is None else residual.contiguous(), weight, bias, moments, out)
    mean.lerp_(moments[0], momentum)
    variance.lerp_(moments[1] * (rows / (rows - 1)), momentum)
    if memo:
        memo.kept.append(moments)
    return out


def _backward(
    memo: Memo, grads: Sequence[Tensor], x: Tensor, residual: Maybe, weight: Tensor, bias: Tensor, *_: Any
) -> tuple[Maybe, ...]:
    x_grad, sums = x.new_empty(x.shape), torch.empty_like(moments := memo.kept[0])
    _run(x.contiguous(), None, weight, bias, moments, grads[0].contiguous(), x_grad, sums)
    return x_grad, None if residual is None else grads[0], sums[1], sums[0]


def _suits(x: Tensor, residual: Maybe, *others: Any) -> bool:
    *vectors, momentum = others
    fit = all(own.shape == x.shape[-1:] and own.is_contiguous() for own in vectors)
    fit = fit and x.numel() > x.shape[-1] and (residual is None or residual.shape == x.shape)
    kinds = (
        native.takes("auto", native.FLOAT32_OR_BFLOAT16, x, residual),
        native.takes("auto", native.FLOAT32, *vectors),
    )
    return momentum is not None and fit and all(kinds)


# (x, residual, weight, bias, running mean, running variance, momentum). Outside training the momentum is None.
normalise = bind(4, _forward, _backward, _definition, _suits)
