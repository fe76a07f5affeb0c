"""The largest of every two places on each axis. An odd end stands alone."""

from collections.abc import Sequence
from ctypes import byref

import torch.nn.functional as F
from torch import Tensor

from translution.ops import library, native
from translution.ops.kernel import Maybe, Memo, bind


def _definition(x: Tensor, rank: int) -> Tensor:
    return (F.max_pool1d, F.max_pool2d, F.max_pool3d)[rank - 1](x.movedim(-1, 1), 2, ceil_mode=True).movedim(1, -1)


def _run(x: Tensor, out: Tensor, x_grad: Maybe = None) -> None:
    operands = map(native.address, (x, out, x_grad))
    call = library.struct("MaxPoolCall")(*x.shape, native.threads_for(x.numel()), *operands)
    native.check(library.kernels().max_pool(byref(call), x.element_size()), x)


def _forward(memo: Memo | None, x: Tensor, rank: int) -> Tensor:
    batch, height, width, channels = x.shape
    _run(x.contiguous(), out := x.new_empty(batch, (height + 1) // 2, (width + 1) // 2, channels))
    return out


def _backward(memo: Memo, grads: Sequence[Tensor], x: Tensor, rank: int) -> tuple[Tensor]:
    _run(x.contiguous(), grads[0].contiguous(), x_grad := x.new_empty(x.shape))
    return (x_grad,)


def _suits(x: Tensor, rank: int) -> bool:
    return x.ndim == 2 + rank == 4 and native.takes("auto", native.FLOAT32_OR_BFLOAT16, x)


max_pool = bind(1, _forward, _backward, _definition, _suits)  # (x, rank)
