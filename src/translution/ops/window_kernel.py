"""Hands the tensors of `ops/window.py` to `csrc/window.h`. Decoding calls this for each token, so it is kept lean."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from translution.geometry import Neighbours, Stencil
from translution.geometry.stencil import MAX_AXES
from translution.ops import native

# `WindowCall`: sizes, the window's shape, the weight and its gradient, then nine operands of an address and two strides.
_CALL = struct.Struct("9q 12q 2P" + " P2q" * 9)
_MOST_PARTS = 4


def forward(
    x: Tensor,
    weight: Tensor | None,
    near: Neighbours,
    parts: int = 1,
    rope: tuple[int, int] = (0, 0),
    base: Tensor | None = None,
    gate: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The parts of the result. `rope` is the head's width and the first token's position."""
    shape = x.shape[0], near.outputs[1] - near.outputs[0], x.shape[2] // parts
    if base is not None and gate is not None and not base.shape == gate.shape == shape:
        raise ValueError(f"base and gate must have shape {shape}, got {tuple(base.shape)} and {tuple(gate.shape)}")
    results = [x.new_empty(shape) for _ in range(parts)]
    _run(x, weight, None, near, rope, (None, base, gate, None), results)
    return tuple(results)


def backward(
    grads: Sequence[Tensor],
    x: Tensor,
    weight: Tensor | None,
    near: Neighbours,
    rope: tuple[int, int] = (0, 0),
    gate: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, `weight` and `gate`."""
    x_grad, weight_grad, gate_grad = (None if t is None else t.new_empty(t.shape) for t in (x, weight, gate))
    _run(x, weight, weight_grad, near, rope, (x_grad, None, gate, gate_grad), grads)
    return x_grad, weight_grad, gate_grad


@lru_cache(maxsize=64)
def _axes(stencil: Stencil) -> tuple[tuple[int, ...], int]:
    """The stencil's part of a call, and how many rows its weight has."""
    missing = (0,) * (MAX_AXES - len(stencil.behind))
    flags = len(stencil.behind), stencil.class_token, stencil.causal
    return (*missing, *stencil.behind, *missing, *stencil.ahead, *flags), len(stencil.offsets)


def _run(
    x: Tensor,
    weight: Tensor | None,
    weight_grad: Tensor | None,
    near: Neighbours,
    rope: tuple[int, int],
    operands: Sequence[Tensor | None],
    results: Sequence[Tensor],
) -> None:
    """`operands` is the gradient of `x`, the base, the gate and the gate's gradient."""
    (batch, tokens, channels), (stencil, grid, (start, stop), _), parts = x.shape, near, len(results)
    axes, rows = _axes(stencil)
    fields = [batch, tokens, torch.get_num_threads(), start, stop - start, parts, channels // parts, *rope]
    fields += (1,) * (MAX_AXES - len(grid)) + grid + axes
    if weight is not None:
        weight = weight.contiguous()
        if weight.shape != (rows, channels):
            raise ValueError(f"the window's weight must have shape {(rows, channels)}, got {tuple(weight.shape)}")
    fields += 0 if weight is None else weight.data_ptr(), 0 if weight_grad is None else weight_grad.data_ptr()
    copies = []  # alive until the kernel returns
    for tensor in (x, *operands, *results, *[None] * (_MOST_PARTS - parts)):
        if tensor is None:
            fields += 0, 0, 0
            continue
        if (strides := tensor.stride())[2] != 1:
            copies.append(tensor := tensor.contiguous())
            strides = tensor.stride()
        fields += tensor.data_ptr(), strides[0], strides[1]
    native.check(native.kernels().window(_CALL.pack(*fields), x.element_size()), x)
