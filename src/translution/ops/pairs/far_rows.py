"""The far field: for a row that many pairs share, project each token once and take an ordinary, masked product.

It serves every backend. Each function adds its part, in place, to what the backend computed for the runs.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from translution.geometry import PairPlan
from translution.geometry.rules import coordinates


def _rows(plan: PairPlan, device: torch.device) -> Iterator[tuple[int, slice, slice, Tensor]]:
    """Each far row with its box of queries and keys, and which pairs in the box use it."""
    if not plan.far:
        return
    first, grid = int(plan.geometry.class_token), plan.region.grid
    here, there = (coordinates((tokens - first).int(), grid) for tokens in plan.region.tokens(device))
    for row, queries, keys, bounds in plan.far:
        inside = None
        for query, key, (low, high) in zip(here, there, bounds, strict=True):
            within = (query[queries] - low >= key[:, keys]) & (query[queries] - high <= key[:, keys])
            inside = within if inside is None else inside & within
        assert inside is not None
        yield row, queries, keys, inside


def _split(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(-3, -2)


def _join(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _project(x: Tensor, table: Tensor | None, row: int, heads: int) -> Tensor:
    return _split(x if table is None else x @ table[row].to(x.dtype), heads)


def _project_backward(
    grad: Tensor, x: Tensor, table: Tensor | None, row: int, x_grad: Tensor, table_grad: Tensor | None
) -> None:
    grad = _join(grad)
    if table is None or table_grad is None:
        x_grad += grad
    else:
        x_grad += grad @ table[row].to(x.dtype).mT
        table_grad[row] += x.flatten(0, 1).mT @ grad.flatten(0, 1)


def _few(queries: slice, heads: int, table: Tensor) -> bool:
    """With few queries, as in decoding, it is cheaper to move the keys' matrix to the queries' side."""
    return (queries.stop - queries.start) * heads < table.shape[2]


def scores_forward(
    plan: PairPlan, scores: Tensor, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None
) -> None:
    heads = scores.shape[1]
    for row, queries, keys, inside in _rows(plan, xq.device):
        q = _project(xq[:, queries], tq, row, heads)
        if tk is not None and _few(queries, heads, tk):
            moved = torch.einsum("bhqd,hid->bhqi", q, _split(tk[row].to(q.dtype), heads))
            box = (moved.flatten(1, 2) @ xk[:, keys].mT).unflatten(1, (heads, -1))
        else:
            box = q @ _project(xk[:, keys], tk, row, heads).mT
        target = scores[:, :, queries, keys]
        torch.where(inside, box, target, out=target)


def scores_backward(
    plan: PairPlan,
    grads: Sequence[Tensor | None],
    grad: Tensor,
    xq: Tensor,
    xk: Tensor,
    tq: Tensor | None,
    tk: Tensor | None,
) -> None:
    (xq_grad, xk_grad, tq_grad, tk_grad), heads = grads, grad.shape[1]
    assert xq_grad is not None and xk_grad is not None
    for row, queries, keys, inside in _rows(plan, xq.device):
        box = grad[:, :, queries, keys].where(inside, 0)
        q, k = _project(xq[:, queries], tq, row, heads), _project(xk[:, keys], tk, row, heads)
        _project_backward(box @ k, xq[:, queries], tq, row, xq_grad[:, queries], tq_grad)
        _project_backward(box.mT @ q, xk[:, keys], tk, row, xk_grad[:, keys], tk_grad)


def values_forward(plan: PairPlan, out: Tensor, weights: Tensor, x: Tensor, table: Tensor) -> None:
    heads = weights.shape[1]
    for row, queries, keys, inside in _rows(plan, x.device):
        box = weights[:, :, queries, keys].where(inside, 0)
        if _few(queries, heads, table):
            mixed = (box.flatten(1, 2) @ x[:, keys]).unflatten(1, (heads, -1))
            out[:, queries] += _join(torch.einsum("bhqi,hid->bhqd", mixed, _split(table[row].to(x.dtype), heads)))
        else:
            out[:, queries] += _join(box @ _project(x[:, keys], table, row, heads))


def values_backward(
    plan: PairPlan, grads: Sequence[Tensor], grad: Tensor, weights: Tensor, x: Tensor, table: Tensor
) -> None:
    (weights_grad, x_grad, table_grad), heads = grads, weights.shape[1]
    for row, queries, keys, inside in _rows(plan, x.device):
        g, target = _split(grad[:, queries], heads), weights_grad[:, :, queries, keys]
        torch.where(inside, g @ _project(x[:, keys], table, row, heads).mT, target, out=target)
        box = weights[:, :, queries, keys].where(inside, 0)
        _project_backward(box.mT @ g, x[:, keys], table, row, x_grad[:, keys], table_grad)
