"""LayerNorm that gives its result in the precision of the product that follows."""

from collections.abc import Sequence
from ctypes import byref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops import library, native
from translution.ops.kernel import Maybe, Memo, bind


def _definition(x: Tensor, weight: Maybe, bias: Maybe, eps: float, dtype: torch.dtype) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps).to(dtype)


def _run(
    x: Tensor, weight: Maybe, bias: Maybe, eps: float, out: Tensor, x_grad: Maybe = None, sums: Maybe = None
) -> None:
    x, width = x.contiguous(), x.shape[-1]
    operands = map(native.address, (x, weight, bias, out, x_grad, sums))
    call = library.struct("NormCall")(x.numel() // width, width, native.threads_for(x.numel()), eps, *operands)
    native.check(library.kernels().norm(byref(call), out.element_size()), x)


def _forward(memo: Memo | None, x: Tensor, weight: Maybe, bias: Maybe, eps: float, dtype: torch.dtype) -> Tensor:
    _run(x, weight, bias, eps, out := x.new_empty(x.shape, dtype=dtype))
    return out


def _backward(
    memo: Memo, grads: Sequence[Tensor], x: Tensor, weight: Maybe, bias: Maybe, eps: float, dtype: torch.dtype
) -> tuple[Maybe, ...]:
    needed, x_grad = memo.needed[1:3], x.new_empty(x.shape)
    sums = x.new_zeros(native.threads_for(x.numel()), 2, x.shape[-1]) if any(needed) else None
    _run(x, weight, bias, eps, grads[0].contiguous(), x_grad, sums)
    totals: Any = needed if sums is None else sums.sum(0)
    return x_grad, *(totals[index] if wanted else None for index, wanted in enumerate(needed))


def _suits(x: Tensor, weight: Maybe, bias: Maybe, eps: float, dtype: torch.dtype) -> bool:
    fit = all(own is None or (own.shape == x.shape[-1:] and own.is_contiguous()) for own in (weight, bias))
    return fit and dtype in native.FLOAT32_OR_BFLOAT16 and native.takes("auto", native.FLOAT32, x, weight, bias)


# (x, weight, bias, eps, dtype), over the last axis
layer_norm = bind(3, _forward, _backward, _definition, _suits)
