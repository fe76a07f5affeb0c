"""Wide tables' scores on a CPU, keeping each pair's q and k for the backward pass: 9 products in place of 11."""

import os
from typing import Any

import torch
from torch import Tensor

from translution.geometry import PairPlan, Pairs
from translution.ops import native
from translution.ops.autograd import refuse_second_derivative
from translution.ops.fused import can_run
from translution.ops.pairs.planning import locate, plan_scores
from translution.ops.pairs.primitives import autocast
from translution.ops.relative.definition import Tables

MOST_BYTES = int(1e6 * float(os.environ.get("TRANSLUTION_KEEP_MB") or 256))  # for each call. The rest is recomputed.
MOST_SAMPLE_BYTES = 32e6  # an input that needs more for one sample is long, so it is short of memory and keeps none
NARROWEST = 96  # a narrower table's product costs less than a trip through memory
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def scores(xq: Tensor, xk: Tensor, tables: Tables, pairs: Pairs, backend: str) -> Tensor | None:
    """`pair_scores`, or None if this call should keep nothing."""
    present = [table for table in (tables.q, tables.k) if table is not None]
    if not (present and can_run(backend, xq, xk, dtypes=_DTYPES) and can_run(backend, *present, dtypes=_DTYPES)):
        return None
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in (xq, xk, *present))
    if not learns or present[0].shape[1] < NARROWEST or not pairs.is_square:  # the budget is not for each block
        return None
    inputs = [None if x is None else x.resolve_neg().contiguous() for x in (autocast(xq), autocast(xk), *tables[1:3])]
    plan = plan_scores(inputs, tables.heads, *locate(pairs.geometry, pairs.region))
    lane_bytes = 4 * present[0].shape[2] * len(present)
    if plan.far or plan.pair_count * lane_bytes > MOST_SAMPLE_BYTES:
        return None
    lanes = min(plan.pair_count * len(xq), MOST_BYTES // lane_bytes)
    return _Scores.apply(plan, tables.heads, lanes, *inputs)  # type: ignore[no-any-return]


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: PairPlan, heads: int, lanes: int, *inputs: Any) -> Tensor:
        xq, xk, tq, tk = inputs
        kept = [None if x is None else x.new_empty(lanes, x.shape[2], dtype=torch.float32) for x in (tq, tk)]
        ctx.plan = plan
        ctx.save_for_backward(*inputs, *kept)
        return native.scores_forward(plan, xq, xk, tq, tk, heads, kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        xq, xk, tq, tk, *kept = (None if x is None else x.contiguous() for x in ctx.saved_tensors)
        assert xq is not None and xk is not None
        with torch.no_grad():
            grads = native.scores_backward(ctx.plan, grad.resolve_neg().contiguous(), xq, xk, tq, tk, kept)
        return None, None, None, *refuse_second_derivative(grads, grad, xq, xk, tq, tk)
