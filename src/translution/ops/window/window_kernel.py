"""Hands the tensors of `ops/window.py` to `csrc/window.h`."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from translution.geometry import Neighbours, Stencil
from translution.geometry.stencil import MAX_AXES
from translution.ops import library, native


def forward(
    x: Tensor,
    weight: Tensor | None,
    near: Neighbours,
    widths: tuple[int, ...],
    rope: tuple[int, int] = (0, 0),
    **gating: Tensor,
) -> tuple[Tensor, ...]:
    """The result's parts. `rope` is a head's width and the first token's position; `gating` is `base` and `gate`."""
    batch, count = x.shape[0], near.outputs[1] - near.outputs[0]
    check_gating((batch, count, *widths), *gating.values())
    results = tuple([x.new_empty((batch, count, width)) for width in widths])
    _run(x, *prepare(x, weight, None, near, widths, rope, gating, results))
    return results


def backward(
    grads: Sequence[Tensor],
    x: Tensor,
    weight: Tensor | None,
    near: Neighbours,
    rope: tuple[int, int] = (0, 0),
    gate: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, `weight` and `gate`."""
    operands = {"x_grad": x.new_empty(x.shape)}
    if gate is not None:
        operands |= {"gate": gate, "gate_grad": gate.new_empty(gate.shape)}
    weight_grad = None if weight is None else weight.new_empty(weight.shape)
    widths = tuple([grad.shape[2] for grad in grads])
    _run(x, *prepare(x, weight, weight_grad, near, widths, rope, operands, grads))
    return operands["x_grad"], weight_grad, operands.get("gate_grad")


def check_gating(shape: tuple[int, ...], *parts: Tensor | None) -> None:
    for part in parts:
        if part is not None and part.shape != shape:
            raise ValueError(f"base and gate must have shape {shape}, got {part.shape}")


def check_weight(shape: tuple[int, int], x: Tensor, weight: Tensor | None) -> None:
    if x.shape[2] != shape[1] or (weight is not None and weight.shape != shape):
        given = x.shape if weight is None else weight.shape
        raise ValueError(f"the window's weight and channels must have shape {shape}, got {tuple(given)}")


@lru_cache(maxsize=64)
def _template(stencil: Stencil, widths: tuple[int, ...]) -> tuple[Any, tuple[int, int]]:
    """What all of a layer's calls have in common, and the shape of its weight."""
    missing = (0,) * (MAX_AXES - len(stencil.behind))
    call = library.struct("WindowCall")(parts=len(widths), ends=tuple(accumulate(widths)), rank=len(stencil.behind))
    call.behind, call.ahead = missing + stencil.behind, missing + stencil.ahead
    call.class_token, call.causal, call.grid = stencil.class_token, stencil.causal, (1,) * MAX_AXES
    return call, (len(stencil.offsets), sum(widths))


def _run(x: Tensor, call: Any, held: list[Tensor]) -> None:
    native.check(library.kernels().window(ctypes.byref(call), x.element_size()), x)


def prepare(
    x: Tensor,
    weight: Tensor | None,
    weight_grad: Tensor | None,
    near: Neighbours,
    widths: tuple[int, ...],
    rope: tuple[int, int],
    operands: dict[str, Tensor],
    results: Sequence[Tensor],
) -> tuple[Any, list[Tensor]]:
    """A `WindowCall`, and the copies that it points into."""
    template, shape = _template(near.stencil, widths)
    call, held = type(template).from_buffer_copy(template), []
    call.batch, call.tokens, _ = x.shape
    call.first, call.count = near.outputs[0], near.outputs[1] - near.outputs[0]
    (call.head_dim, call.position), call.threads = rope, torch.get_num_threads()
    call.grid[MAX_AXES - len(near.grid) :] = near.grid
    check_weight(shape, x, weight)
    if weight is not None:
        held.append(weight := weight.contiguous())
        call.weight, call.weight_grad = weight.data_ptr(), native.address(weight_grad)
    for index, tensor in enumerate((*results, x, *operands.values())):
        if (strides := tensor.stride())[2] != 1:
            held.append(tensor := tensor.contiguous())
            strides = tensor.stride()
        rows = call.out[index] if index < len(results) else getattr(call, ("x", *operands)[index - len(results)])
        rows.data, rows.batch_stride, rows.token_stride = tensor.data_ptr(), strides[0], strides[1]
    return call, held
