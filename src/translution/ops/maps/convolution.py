"""A convolution that keeps the map's size."""

from collections.abc import Sequence
from ctypes import byref

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops import library, native
from translution.ops.kernel import Maybe, Memo, bind

CONVOLVE = F.conv1d, F.conv2d, F.conv3d


def _definition(x: Tensor, weight: Tensor, rank: int) -> Tensor:
    return CONVOLVE[rank - 1](x.movedim(-1, 1), weight.movedim(-1, 1), padding=1).movedim(1, -1)


def _run(x: Tensor, out: Tensor, *, taps: Maybe = None, grad: Maybe = None, flipped: bool = False) -> Tensor:
    outputs = (out if grad is None else grad).shape[-1]
    operands = map(native.address, (x, taps, grad, out))
    call = library.struct("ConvolutionCall")(*x.shape, outputs, native.threads_for(x.numel()), flipped, *operands)
    native.check(library.kernels().convolution(byref(call)), x)
    return out


def _forward(memo: Memo | None, x: Tensor, weight: Tensor, rank: int) -> Tensor:
    taps = weight.transpose(0, 3).contiguous()
    return _run(x.contiguous(), x.new_empty(*x.shape[:-1], len(weight)), taps=taps)


def _backward(memo: Memo, grads: Sequence[Tensor], x: Tensor, weight: Tensor, rank: int) -> tuple[Maybe, Maybe]:
    grad = grads[0].contiguous()
    return (
        _run(grad, x.new_empty(x.shape), taps=weight.contiguous(), flipped=True) if memo.needed[0] else None,
        _run(x.contiguous(), weight.new_empty(weight.shape), grad=grad) if memo.needed[1] else None,
    )


def _suits(x: Tensor, weight: Tensor, rank: int) -> bool:
    """Winograd's transform needs float32's digits."""
    fits = x.ndim == 2 + rank == 4 and weight.shape[1:] == (3, 3, x.shape[-1])
    return fits and native.takes("auto", native.FLOAT32, x, weight) and not torch.is_autocast_enabled("cpu")


# (x, weight, rank), with a weight of (outputs, 3 for each axis, inputs)
convolve = bind(2, _forward, _backward, _definition, _suits)
