"""A Linear, and an MLP as one step of autograd, on the products of `products.py`."""

from collections.abc import Callable, Sequence
from ctypes import byref
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops import library, native
from translution.ops.fused.products import multiply
from translution.ops.kernel import Maybe, Memo, bind

# In the order of `activation.h`.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "squared_relu": lambda x: x.relu().square(),
}


def linear(x: Tensor, weight: Tensor, bias: Maybe = None) -> Tensor:
    """`F.linear`."""
    return _linear(*cast(x, weight, bias))


def mlp(x: Tensor, up: Tensor, up_bias: Maybe, down: Tensor, down_bias: Maybe, activation: str) -> Tensor:
    """Two Linears with one of `ACTIVATIONS` between them."""
    return _mlp(*cast(x, up, up_bias, down, down_bias), activation)


def cast(first: Tensor, *others: Maybe) -> list[Any]:
    """As autocast would for a product."""
    dtype = product_dtype(first)
    return [x if x is None or x.dtype == dtype else x.to(dtype) for x in (first, *others)]


def product_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype


def rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _project(memo: Memo | None, x: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
    out = x.new_empty(*x.shape[:-1], len(weight))
    multiply(rows(x), weight.T, bias, out=rows(out))
    return out


def _gradients(needed: Sequence[bool], grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Maybe, Maybe, Maybe]:
    grad = native.last_contiguous(rows(grad))
    return (
        _project(None, grad, weight.T, None).view(x.shape) if needed[0] else None,
        multiply(grad.T, rows(x)) if needed[1] else None,
        grad.sum(0) if needed[2] else None,
    )


def _mlp_definition(x: Tensor, up: Tensor, up_bias: Maybe, down: Tensor, down_bias: Maybe, activation: str) -> Tensor:
    return F.linear(ACTIVATIONS[activation](F.linear(x, up, up_bias)), down, down_bias)


def _mlp_forward(
    memo: Memo | None, x: Tensor, up: Tensor, up_bias: Maybe, down: Tensor, down_bias: Maybe, activation: str
) -> Tensor:
    slopes = _project(None, x, up, up_bias)
    hidden, count = torch.empty_like(slopes), slopes.numel()
    call = library.struct("ActivationCall")(
        count, [*ACTIVATIONS].index(activation), native.threads_for(count), slopes.data_ptr(), hidden.data_ptr()
    )
    native.check(library.kernels().activation(byref(call), x.element_size()), x)
    if memo:
        memo.kept.extend((hidden, slopes))
    return _project(None, hidden, down, down_bias)


def _mlp_backward(
    memo: Memo, grads: Sequence[Tensor], x: Tensor, up: Tensor, up_bias: Maybe, down: Tensor, *_: Any
) -> tuple[Maybe, ...]:
    hidden, slopes = memo.kept
    above: Any = _gradients((True, *memo.needed[3:5]), grads[0], hidden, down)
    return *_gradients(memo.needed, above[0].mul_(slopes), x, up), *above[1:]


def _suits(*arguments: Any) -> bool:
    return native.takes("auto", native.FLOAT32_OR_BFLOAT16, *arguments[:5])


_linear = bind(
    3, _project, lambda memo, grads, x, weight, _: _gradients(memo.needed, grads[0], x, weight), F.linear, _suits
)
_mlp = bind(5, _mlp_forward, _mlp_backward, _mlp_definition, _suits)
