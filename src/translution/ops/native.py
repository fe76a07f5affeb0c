"""The `native` backend: hands raw buffers to the C++ kernels in `csrc/`."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from translution.geometry import PairPlan
from translution.ops import library

_INVALID, _OUT_OF_RESOURCES = 1, 2

Kept = Sequence[Tensor | None]


def view(x: Tensor) -> tuple[int, tuple[int, ...]]:
    """A `View` of (batch, heads, tokens, width), or of (batch, tokens, width). The last axis must be contiguous."""
    strides = x.stride()
    return x.data_ptr(), strides[:3] if len(strides) == 4 else (strides[0], 0, strides[1])


def last_contiguous(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def token_major(like: Tensor) -> Tensor:
    """A new (batch, heads, tokens, head_dim) tensor whose heads can be joined without a copy."""
    _, heads, tokens, head_dim = like.shape
    return like.new_empty_strided(like.shape, (tokens * heads * head_dim, head_dim, heads * head_dim, 1))


def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    return library.unsupported(device, dtype)


class _Operands(NamedTuple):
    """One side's tensors, in the order of `Side`."""

    x: Any = None
    table: Any = None
    sums: Any = None
    table_grad: Any = None
    kept: Any = None
    bfloat16: bool = False  # whether x was, before it was widened


def _wide(x: Tensor) -> Tensor:
    """The kernels compute in float32, or in float64 if the activations are."""
    return x if x.element_size() >= 4 else x.float()


def _as(x: Tensor, like: Tensor) -> Tensor:
    return x if x.dtype == like.dtype else x.to(like.dtype)  # quicker than a `to` that does nothing


def _inputs(x: Tensor, table: Tensor | None, kept: Tensor | None = None, backward: bool = False) -> _Operands:
    x, bfloat16 = _wide(x), x.dtype == torch.bfloat16
    table = None if table is None else _as(table, x)
    if not backward:
        return _Operands(x, table, None, None, kept, bfloat16)
    return _Operands(x, table, torch.empty_like(x), None if table is None else torch.empty_like(table), kept, bfloat16)


def _gradients(side: _Operands, x: Tensor, table: Tensor | None) -> tuple[Tensor, Any]:
    return _as(side.sums, x), None if table is None else _as(side.table_grad, table)


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def _run(
    name: str,
    plan: PairPlan,
    heads: int,
    queries: _Operands,
    keys: _Operands,
    read: Tensor | None,
    write: Tensor | None,
) -> None:
    x, table = keys.x, queries.table if keys.table is None else keys.table
    (rows, width_in, width_out), kept = table.shape, queries.kept if keys.kept is None else keys.kept
    call = library.struct("Call")(
        batch=x.shape[0],
        heads=heads,
        rows=rows,
        width_in=width_in,
        width_out=width_out,
        threads=torch.get_num_threads(),
        run_count=len(plan.runs),
        kept_lanes=0 if kept is None else kept.shape[0],
        bfloat16=keys.bfloat16,
        runs=plan.address,
        queries=(plan.shape[0], *map(address, queries[:5])),
        keys=(plan.shape[1], *map(address, keys[:5])),
        pairs_in=address(read),
        pairs_out=address(write),
    )
    check(getattr(library.kernels(), name)(ctypes.byref(call), x.element_size()), x)


def check(status: int, x: Tensor) -> None:
    """Raises what a kernel's status stands for."""
    if status == _INVALID:
        raise ValueError(f"the plan does not fit the table and the input of shape {tuple(x.shape)}")
    if status == _OUT_OF_RESOURCES:
        raise MemoryError(f"the CPU kernels found no memory or threads for an input of shape {tuple(x.shape)}")


def scores_forward(
    plan: PairPlan, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int, kept: Kept = (None, None)
) -> Tensor:
    """`kept` has room for each side's projections, as (lanes, width_out), which `scores_backward` then reads."""
    queries, keys = _inputs(xq, tq, kept[0]), _inputs(xk, tk, kept[1])
    scores = keys.x.new_empty(xq.shape[0], heads, *plan.shape)
    _run("scores_forward", plan, heads, queries, keys, None, scores)
    return _as(scores, xq)


def scores_backward(
    plan: PairPlan,
    grad: Tensor,
    xq: Tensor,
    xk: Tensor,
    tq: Tensor | None,
    tk: Tensor | None,
    kept: Kept = (None, None),
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    queries, keys = _inputs(xq, tq, kept[0], backward=True), _inputs(xk, tk, kept[1], backward=True)
    _run("scores_backward", plan, grad.shape[1], queries, keys, _wide(grad), None)
    (xq_grad, tq_grad), (xk_grad, tk_grad) = _gradients(queries, xq, tq), _gradients(keys, xk, tk)
    return xq_grad, xk_grad, tq_grad, tk_grad


def values_forward(plan: PairPlan, weights: Tensor, x: Tensor, table: Tensor) -> Tensor:
    keys = _inputs(x, table)
    out = keys.x.new_empty(x.shape[0], weights.shape[2], table.shape[2])
    _run("values_forward", plan, weights.shape[1], _Operands(sums=out), keys, _wide(weights), None)
    return _as(out, x)


def values_backward(
    plan: PairPlan, grad: Tensor, weights: Tensor, x: Tensor, table: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    keys = _inputs(x, table, backward=True)
    weights_grad = keys.x.new_empty(weights.shape)
    _run("values_backward", plan, weights.shape[1], _inputs(grad, None), keys, _wide(weights), weights_grad)
    return _as(weights_grad, weights), *_gradients(keys, x, table)
