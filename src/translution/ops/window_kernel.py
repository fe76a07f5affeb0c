"""Hands the tensors of `ops/window.py` to `csrc/window.h`."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from translution.geometry import Stencil
from translution.geometry.rules import Span
from translution.geometry.stencil import MAX_AXES
from translution.ops import native
from translution.ops.fused import last_contiguous

_SIZES = ("batch", "tokens", "threads", "first", "count", "parts", "width", "head_dim", "position")
_OPERANDS = ("x", "x_grad", "base", "gate", "gate_grad", "out0", "out1", "out2", "out3")


class _Rows(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("batch_stride", ctypes.c_int64), ("token_stride", ctypes.c_int64)]


class _Shape(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("rank", "class_token", "causal")),
        *((name, ctypes.c_int64 * MAX_AXES) for name in ("grid", "behind", "ahead")),
    ]


class _Call(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in _SIZES),
        ("shape", _Shape),
        *((name, ctypes.c_void_p) for name in ("weight", "weight_grad")),
        *((name, _Rows) for name in _OPERANDS),
    ]


def forward(
    x: Tensor,
    weight: Tensor | None,
    stencil: Stencil,
    grid: tuple[int, ...],
    outputs: Span,
    parts: int = 1,
    head_dim: int = 0,
    position: int = 0,
    **gating: Tensor,
) -> tuple[Tensor, ...]:
    """The parts of the result. `gating` is `base` and `gate`, or nothing."""
    shape = x.shape[0], outputs[1] - outputs[0], x.shape[2] // parts
    results = tuple([x.new_empty(shape) for _ in range(parts)])
    _run(x, weight, None, stencil, grid, outputs, head_dim, position, results, gating)
    return results


def backward(
    grads: Sequence[Tensor],
    x: Tensor,
    weight: Tensor | None,
    stencil: Stencil,
    grid: tuple[int, ...],
    outputs: Span,
    head_dim: int = 0,
    position: int = 0,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `weight` and `gate`."""
    named = {"x_grad": x.new_empty(x.shape)}
    if gate is not None:
        named |= {"gate": gate, "gate_grad": gate.new_empty(gate.shape)}
    weight_grad = None if weight is None else weight.new_empty(weight.shape)
    _run(x, weight, weight_grad, stencil, grid, outputs, head_dim, position, grads, named)
    return named["x_grad"], weight_grad, named.get("gate_grad")


@lru_cache(maxsize=64)
def _shape(stencil: Stencil, grid: tuple[int, ...]) -> tuple[_Shape, int]:
    """The struct, and how many rows a weight must have."""
    ones, zeros = (1,) * (MAX_AXES - len(grid)), (0,) * (MAX_AXES - len(grid))
    axes = ones + grid, zeros + stencil.behind, zeros + stencil.ahead
    return _Shape(len(grid), stencil.class_token, stencil.causal, *axes), len(stencil.offsets)


def _run(
    x: Tensor,
    weight: Tensor | None,
    weight_grad: Tensor | None,
    stencil: Stencil,
    grid: tuple[int, ...],
    outputs: Span,
    head_dim: int,
    position: int,
    results: Sequence[Tensor],
    named: dict[str, Tensor],
) -> None:
    (batch, tokens, channels), (shape, rows), parts = x.shape, _shape(stencil, grid), len(results)
    count, width = outputs[1] - outputs[0], channels // parts
    if weight is not None:
        weight = weight.contiguous()
        if weight.shape != (rows, channels):
            raise ValueError(f"the window's weight must have shape {(rows, channels)}, got {tuple(weight.shape)}")
    if "base" in named and not named["base"].shape == named["gate"].shape == (batch, count, width):
        raise ValueError(f"base and gate must have shape {(batch, count, width)}, got {tuple(named['gate'].shape)}")
    sizes = batch, tokens, torch.get_num_threads(), outputs[0], count, parts, width, head_dim, position
    call, held = _Call(*sizes, shape, *native.addresses((weight, weight_grad))), []
    for name, tensor in (("x", x), *named.items(), *zip(_OPERANDS[-4:], results, strict=False)):
        held.append(tensor := last_contiguous(tensor))
        setattr(call, name, (tensor.data_ptr(), *tensor.stride()[:2]))
    native.check(native.kernels().window(ctypes.byref(call), x.element_size()), x)
