"""The bodies of the custom ops: check every input, plan, run the backend on the runs, and add the far field."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from translution.ops import dispatch
from translution.ops.pairs import far_rows
from translution.ops.pairs.planning import expect, plan_scores, plan_values


def scores_forward(
    xq: Tensor,
    xk: Tensor,
    tq: Tensor | None,
    tk: Tensor | None,
    heads: int,
    geometry: str,
    region: list[int],
    name: str,
) -> Tensor:
    plan = plan_scores((xq, xk, tq, tk), heads, geometry, region)
    if not xq.numel() or not xk.numel():
        return xq.new_zeros(len(xq), heads, *plan.shape)
    inputs = _contiguous(xq, xk, tq, tk)
    with _no_autocast(xq):
        scores = _backend(name, xq).scores_forward(plan, *inputs, heads)  # type: ignore[call-arg]
        far_rows.scores_forward(plan, scores, *inputs)
    return scores


def scores_backward(
    grad: Tensor, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int, *where: Any
) -> list[Tensor]:
    geometry, region, name = where
    plan = plan_scores((xq, xk, tq, tk), heads, geometry, region)
    expect("the gradient", grad, (len(xq), heads, *plan.shape), xq)
    inputs = _contiguous(grad, xq, xk, tq, tk)
    if not grad.numel():
        return [torch.zeros_like(x) for x in inputs[1:] if x is not None]
    with _no_autocast(xq):
        grads = _backend(name, xq).scores_backward(plan, *inputs)
        far_rows.scores_backward(plan, grads, *inputs)
    return [x for x in grads if x is not None]


def values_forward(weights: Tensor, x: Tensor, table: Tensor, geometry: str, region: list[int], name: str) -> Tensor:
    plan = plan_values((weights, x, table), geometry, region)
    if not weights.numel():
        return x.new_zeros(len(x), weights.shape[2], table.shape[2])
    inputs = _contiguous(weights, x, table)
    with _no_autocast(x):
        out = _backend(name, x).values_forward(plan, *inputs)
        far_rows.values_forward(plan, out, *inputs)
    return out


def values_backward(
    grad: Tensor, weights: Tensor, x: Tensor, table: Tensor, geometry: str, region: list[int], name: str
) -> list[Tensor]:
    plan = plan_values((weights, x, table), geometry, region)
    expect("the gradient", grad, (len(x), weights.shape[2], table.shape[2]), x)
    inputs = _contiguous(grad, weights, x, table)
    if not weights.numel():
        return [torch.zeros_like(tensor) for tensor in inputs[1:]]
    with _no_autocast(x):
        grads = _backend(name, x).values_backward(plan, *inputs)
        far_rows.values_backward(plan, grads, *inputs)
    return list(grads)


def _backend(name: str, x: Tensor) -> dispatch.Backend:
    return dispatch.choose(name, x.device, x.dtype)


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.resolve_neg().contiguous() for x in tensors]


def _no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
