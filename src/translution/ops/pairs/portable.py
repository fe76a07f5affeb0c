"""The `torch` backend, for any device: many rows in each batched product, under a memory budget.

Rows with about as many pairs are padded to one length and stacked. Tokens are outermost and the batch is inside, so
one index moves a whole batch. Padding points at an extra zero token and an extra pair, both dropped at the end.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from translution.geometry import PairPlan
from translution.ops.pairs.upload import cached, pair_tokens, row_counts, upload

# Elements in one gathered operand. A CPU is fastest while they stay in cache, other devices with few, large calls.
CPU_BUDGET, DEVICE_BUDGET = 2**21, 2**24


class _Chunk(NamedTuple):
    rows: Tensor  # (rows,)
    queries: Tensor  # these three: (rows × length,)
    keys: Tensor
    pairs: Tensor


def unsupported(device: torch.device, dtype: torch.dtype) -> None:
    return None


def _chunks(plan: PairPlan, x: Tensor, table: Tensor) -> Iterator[_Chunk]:
    if not len(plan.runs):
        return
    (query_count, key_count), (queries, keys) = plan.shape, pair_tokens(plan, x.device)
    queries, keys = pad(queries.long(), (0, 1), value=query_count), pad(keys.long(), (0, 1), value=key_count)
    pairs = keys.add(queries, alpha=key_count).clamp_(max=query_count * key_count)
    for longest, (rows, starts, stops) in _cuts(plan, x, table):
        index = starts[:, None] + torch.arange(longest, device=x.device)
        index = index.masked_fill_(index >= stops[:, None], plan.pair_count).flatten()
        yield _Chunk(rows, *(column.index_select(0, index) for column in (queries, keys, pairs)))


def _cuts(plan: PairPlan, x: Tensor, table: Tensor) -> list[tuple[int, Tensor]]:
    """For each chunk, the length that it pads to, and its pieces of rows: (3, pieces) of row, first pair and end."""
    budget = CPU_BUDGET if x.device.type == "cpu" else DEVICE_BUDGET
    most_pairs = max(budget // (len(x) * max(table.shape[1:])), 1)
    most_rows = max(2 * budget // (table.shape[1] * table.shape[2]), 1)

    def cut() -> list[tuple[int, Tensor]]:
        counts = row_counts(plan)
        row = np.repeat(np.arange(len(counts)), -(-counts // most_pairs))
        before = (np.arange(len(row)) - np.searchsorted(row, row)) * most_pairs
        lengths, starts = np.minimum(counts[row] - before, most_pairs), (counts.cumsum() - counts)[row] + before
        pieces, order = np.stack([row + plan.runs[0, 0], starts, starts + lengths]), np.argsort(-lengths, kind="stable")
        longest, parts = [], []
        while len(order):
            longest.append(int(lengths[order[0]]))
            taken = order[: min(most_pairs // longest[-1], most_rows)]
            taken = taken[2 * lengths[taken] >= longest[-1]]
            parts.append(pieces[:, taken])
            order = order[len(taken) :]
        return list(zip(longest, upload(parts, np.int64, x.device), strict=True))

    return cached(plan, ("portable", most_pairs, most_rows), x.device, cut)


def _by_token(x: Tensor) -> Tensor:
    """(batch, tokens, width) as (tokens + 1, batch, width)."""
    return pad(x.transpose(0, 1), (0, 0, 0, 0, 0, 1)).contiguous()


def _by_pair(scores: Tensor) -> Tensor:
    """(batch, heads, queries, keys) as (pairs + 1, batch, heads)."""
    return pad(scores.flatten(2).permute(2, 0, 1), (0, 0, 0, 0, 0, 1)).contiguous()


def _from_tokens(x: Tensor, like: Tensor) -> Tensor:
    return x[:-1].transpose(0, 1).to(like.dtype).clone(memory_format=torch.contiguous_format)


def _from_pairs(scores: Tensor, plan: PairPlan) -> Tensor:
    return scores[:-1].permute(1, 2, 0).unflatten(2, plan.region.shape).clone(memory_format=torch.contiguous_format)


def _sums(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape or like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


class _Side:
    """An input with its optional table. It projects one chunk at a time and, if asked, sums both gradients."""

    def __init__(self, x: Tensor, table: Tensor | None, backward: bool = False) -> None:
        self.x, self.table = _by_token(x), table
        if backward:
            self.x_grad = _sums(self.x)
            self.table_grad = None if table is None else _sums(table)

    def project(self, rows: Tensor, tokens: Tensor, heads: int) -> Tensor:
        """The chunk's per-pair vectors, as (pairs, batch, heads, head_dim)."""
        self.rows, self.tokens = rows, tokens
        self.inputs = self.x.index_select(0, tokens).view(len(rows), -1, self.x.shape[2])
        self.matrices = None if self.table is None else self.table.index_select(0, rows).to(self.x.dtype)
        vectors = self.inputs if self.matrices is None else torch.bmm(self.inputs, self.matrices)
        return vectors.view(len(tokens), self.x.shape[1], heads, -1)

    def add_gradients(self, grad: Tensor) -> None:
        grad = grad.view(*self.inputs.shape[:2], -1)
        if self.matrices is not None and self.table_grad is not None:
            self.table_grad.index_add_(0, self.rows, torch.bmm(self.inputs.mT, grad).to(self.table_grad.dtype))
            grad = torch.bmm(grad, self.matrices.mT)
        self.x_grad.index_add_(0, self.tokens, grad.view(-1, *self.x.shape[1:]).to(self.x_grad.dtype))

    def gradients(self) -> tuple[Tensor, Tensor | None]:
        table_grad = None if self.table is None or self.table_grad is None else self.table_grad.to(self.table.dtype)
        return _from_tokens(self.x_grad, self.x), table_grad


def _either(tq: Tensor | None, tk: Tensor | None) -> Tensor:
    return next(table for table in (tq, tk) if table is not None)


def scores_forward(plan: PairPlan, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int) -> Tensor:
    queries, keys = _Side(xq, tq), _Side(xk, tk)
    scores = xq.new_zeros(xq.shape[1] * xk.shape[1] + 1, len(xq), heads)
    for chunk in _chunks(plan, xq, _either(tq, tk)):
        q, k = queries.project(chunk.rows, chunk.queries, heads), keys.project(chunk.rows, chunk.keys, heads)
        scores.index_copy_(0, chunk.pairs, q.mul_(k).sum(-1))
    return _from_pairs(scores, plan)


def scores_backward(
    plan: PairPlan, grad: Tensor, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    queries, keys = _Side(xq, tq, backward=True), _Side(xk, tk, backward=True)
    heads, grad = grad.shape[1], _by_pair(grad)
    for chunk in _chunks(plan, xq, _either(tq, tk)):
        q, k = queries.project(chunk.rows, chunk.queries, heads), keys.project(chunk.rows, chunk.keys, heads)
        g = grad.index_select(0, chunk.pairs)[..., None]
        queries.add_gradients(k.mul_(g))
        keys.add_gradients(q.mul_(g))
    (xq_grad, tq_grad), (xk_grad, tk_grad) = queries.gradients(), keys.gradients()
    return xq_grad, xk_grad, tq_grad, tk_grad


def values_forward(plan: PairPlan, weights: Tensor, x: Tensor, table: Tensor) -> Tensor:
    values, heads = _Side(x, table), weights.shape[1]
    out, weights = _sums(x, weights.shape[2] + 1, len(x), table.shape[2]), _by_pair(weights)
    for chunk in _chunks(plan, x, table):
        v = values.project(chunk.rows, chunk.keys, heads).mul_(weights.index_select(0, chunk.pairs)[..., None])
        out.index_add_(0, chunk.queries, v.flatten(2).to(out.dtype))
    return _from_tokens(out, x)


def values_backward(
    plan: PairPlan, grad: Tensor, weights: Tensor, x: Tensor, table: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    values, heads = _Side(x, table, backward=True), weights.shape[1]
    grad, weights = _by_token(grad).unflatten(2, (heads, -1)), _by_pair(weights)
    weights_grad = torch.zeros_like(weights)
    for chunk in _chunks(plan, x, table):
        g = grad.index_select(0, chunk.queries)
        weights_grad.index_copy_(0, chunk.pairs, values.project(chunk.rows, chunk.keys, heads).mul_(g).sum(-1))
        values.add_gradients(g.mul_(weights.index_select(0, chunk.pairs)[..., None]))
    x_grad, table_grad = values.gradients()
    assert table_grad is not None
    return _from_pairs(weights_grad, plan), x_grad, table_grad
