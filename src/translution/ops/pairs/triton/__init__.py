"""The `triton` backend. This module imports without Triton, and `unsupported` then says so.

Both primitives and their gradients are four kernels: the first two in `by_row`, and the others in `by_token`.

    kernel            a program keeps                           and streams        computes
    pair_dots         up to 64 columns of one row's matrices    that row's pairs   scores; the weights' gradient
    table_gradient    the same columns, and their gradient      that row's pairs   a table's gradient
    weighted_sums     the sums of a few tokens over the batch   their partners     values
    input_gradient    the same                                  the same           an input's gradient

Per-pair vectors never reach global memory. Each sum has one owner, so backward recomputes projections: a step with
three tables is 14 matrix products for 9 useful ones, in at most 21 launches for any number of offsets. An owner with
much work is cut into segments, whose float32 partial sums are added in a fixed order. Scores have the batch innermost.
A width of 192 is three blocks of 64, with no padding, and α's three heads of 8 share one block of 32.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from translution.geometry import PairPlan
from translution.ops.pairs.triton.schedule import KEYS, QUERIES

if TYPE_CHECKING:
    from translution.ops.pairs.triton.launch import Call

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in DTYPES:
        return f"it needs float32, bfloat16 or float16, got {dtype}"
    try:
        interpreted = import_module("translution.ops.pairs.triton.launch").INTERPRETED
    except ImportError as error:
        return f"it needs Triton 3.6 or later, which CUDA builds of torch bring ({error})"
    if interpreted:
        return "Triton's interpreter multiplies bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"it needs CUDA tensors, or TRITON_INTERPRET=1 set before Python starts, got {device}"
    if torch.version.hip is not None:  # ROCm's cards also call themselves "cuda", and have a capability
        return "it needs an NVIDIA card, got a ROCm build of torch"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"it needs compute capability 8.0 or later, got {capability[0]}.{capability[1]}"
    return None


def _call(plan: PairPlan, like: Tensor, heads: int, *tables: Tensor | None) -> "Call":
    from translution.ops.pairs.triton.launch import Call

    return Call(plan, like, next(table for table in tables if table is not None), heads)


def scores_forward(plan: PairPlan, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int) -> Tensor:
    if not len(plan.runs):
        return xq.new_zeros(len(xq), heads, *plan.region.shape)
    call = _call(plan, xq, heads, tq, tk)
    return call.pair_dots(call.side(QUERIES, xq, tq), call.side(KEYS, xk, tk))


def scores_backward(
    plan: PairPlan, grad: Tensor, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    if not len(plan.runs):
        tq_grad, tk_grad = (None if table is None else torch.zeros_like(table) for table in (tq, tk))
        return torch.zeros_like(xq), torch.zeros_like(xk), tq_grad, tk_grad
    call = _call(plan, xq, grad.shape[1], tq, tk)
    grad, queries, keys = call.by_pair(grad), call.side(QUERIES, xq, tq), call.side(KEYS, xk, tk)
    return (
        call.input_gradient(grad, queries, keys),
        call.input_gradient(grad, keys, queries),
        None if tq is None else call.table_gradient(grad, queries, keys, tq),
        None if tk is None else call.table_gradient(grad, keys, queries, tk),
    )


def values_forward(plan: PairPlan, weights: Tensor, x: Tensor, table: Tensor) -> Tensor:
    if not len(plan.runs):
        return x.new_zeros(len(x), weights.shape[2], table.shape[2])
    call = _call(plan, x, weights.shape[1], table)
    return call.weighted_sums(call.by_pair(weights), call.side(KEYS, x, table))


def values_backward(
    plan: PairPlan, grad: Tensor, weights: Tensor, x: Tensor, table: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The output's gradient stands where the scores have queries without a table."""
    if not len(plan.runs):
        return torch.zeros_like(weights), torch.zeros_like(x), torch.zeros_like(table)
    call = _call(plan, x, weights.shape[1], table)
    weights, queries, keys = call.by_pair(weights), call.side(QUERIES, grad, None), call.side(KEYS, x, table)
    return (
        call.pair_dots(queries, keys),
        call.input_gradient(weights, keys, queries),
        call.table_gradient(weights, keys, queries, table),
    )
