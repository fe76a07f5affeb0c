"""Hands a window sum to `csrc/window.h`."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from translution.geometry.stencil import MAX_AXES, Stencil
from translution.ops import library, native
from translution.ops.kernel import Maybe
from translution.ops.window.definition import Window, result_dtype


def forward(x: Tensor, weight: Maybe, base: Maybe, gate: Maybe, window: Window) -> tuple[Tensor, ...]:
    batch, count, widths = x.shape[0], window.outputs[1] - window.outputs[0], window.widths
    dtype = result_dtype(x, base, gate)
    parts = tuple([x.new_empty((batch, count, width), dtype=dtype) for width in widths])
    _run(x, _widened(weight), None, window, parts, {} if gate is None else {"base": base, "gate": gate})
    return parts


def backward(grads: Sequence[Tensor], x: Tensor, weight: Maybe, gate: Maybe, window: Window) -> tuple[Maybe, ...]:
    """The gradients of `x`, `weight` and `gate`."""
    weight = _widened(weight)
    x_grad, weight_grad, gate_grad = (None if y is None else y.new_empty(y.shape) for y in (x, weight, gate))
    gating = {} if gate is None else {"gate": gate, "gate_grad": gate_grad}
    _run(x, weight, weight_grad, window, grads, {"x_grad": x_grad, **gating})
    return x_grad, weight_grad, gate_grad


def _widened(weight: Maybe) -> Maybe:
    return weight.float() if weight is not None and weight.dtype == torch.bfloat16 else weight


@lru_cache(maxsize=256)
def _template(stencil: Stencil, grid: tuple[int, ...], outputs: Any, widths: tuple[int, ...], head_dim: int) -> Any:
    """What calls of one shape have in common. In decoding, filling it in would cost more than the arithmetic."""
    call = library.struct("WindowCall")(parts=len(widths), ends=tuple(accumulate(widths)), rank=len(grid))
    missing = (0,) * (MAX_AXES - len(grid))
    call.behind, call.ahead, call.grid = missing + stencil.behind, missing + stencil.ahead, (1,) * len(missing) + grid
    call.class_token, call.causal, call.head_dim = stencil.prefix, stencil.causal, head_dim
    call.first, call.count = outputs[0], outputs[1] - outputs[0]
    return call


def _run(x: Tensor, weight: Maybe, weight_grad: Maybe, window: Window, parts: Any, others: dict[str, Any]) -> None:
    template, held = _template(*window[:5]), []
    call, weight = type(template).from_buffer_copy(template), None if weight is None else weight.contiguous()
    (call.batch, call.tokens, _), call.position, call.threads = x.shape, window.position, torch.get_num_threads()
    call.weight, call.weight_grad = native.address(weight), native.address(weight_grad)

    def rows(tensor: Tensor) -> Any:
        if tensor.stride(2) != 1:
            held.append(tensor := tensor.clone(memory_format=torch.contiguous_format))
        return native.view(tensor)

    call.x, call.out = rows(x), tuple(map(rows, parts))
    for name, tensor in others.items():
        if tensor is not None:
            setattr(call, name, rows(tensor))
    if window.documents is not None:
        held.append(documents := window.documents.contiguous())
        call.documents = documents.data_ptr()
    native.check(library.kernels().window(ctypes.byref(call), max(x.element_size(), 4)), x)
