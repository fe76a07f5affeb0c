"""The `torch` backend, for any device: many rows in each batched product, under a memory budget.

Rows with about as many pairs are padded to one length and stacked. Tokens are outermost and the batch is inside, so
one index moves a whole batch. Padding points at an extra zero token and an extra pair, both dropped at the end.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from translution.geometry import PairPlan
from translution.ops.pairs.definition import KEYS, QUERIES, TQ, WEIGHTS, XK, XQ, Form
from translution.ops.pairs.upload import cached, pair_tokens, row_counts, upload

# Elements in one gathered operand. A CPU is fastest while they stay in cache, other devices with few, large calls.
CPU_BUDGET, DEVICE_BUDGET = 2**21, 2**24


def _chunks(plan: PairPlan, x: Tensor, table: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Some rows, and for each of their pairs, as (rows × length,), its query, its key and its own number."""
    (query_count, key_count), (queries, keys) = plan.shape, pair_tokens(plan, x.device)
    queries, keys = pad(queries.long(), (0, 1), value=query_count), pad(keys.long(), (0, 1), value=key_count)
    pairs = keys.add(queries, alpha=key_count).clamp_(max=query_count * key_count)
    for longest, (rows, starts, stops) in _cuts(plan, x, table):
        index = starts[:, None] + torch.arange(longest, device=x.device)
        index = index.masked_fill_(index >= stops[:, None], plan.pair_count).flatten()
        yield rows, *(column.index_select(0, index) for column in (queries, keys, pairs))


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


def _outermost(x: Tensor) -> Tensor:
    """Weights as (pairs + 1, batch, heads), and an input as (tokens + 1, batch, width)."""
    return pad(x.flatten(2).permute(2, 0, 1) if x.ndim == 4 else x.transpose(0, 1), (0, 0, 0, 0, 0, 1)).contiguous()


def run(form: Form) -> list[Any]:
    xk, tables, (queries, keys) = form.operands[XK], form.operands[TQ:], form.plan.shape
    operands: list[Any] = [None if x is None else _outermost(x) for x in form.operands[:TQ]]
    batch, exact = len(xk), torch.promote_types(xk.dtype, torch.float32)
    sums: list[Any] = [None] * 5
    for place in form.wanted:
        if place == WEIGHTS:
            sums[place] = xk.new_zeros(queries * keys + 1, batch, form.heads)
        else:
            first, second, width = form.shape(place)
            sums[place] = xk.new_zeros(*((second + 1, batch) if place < TQ else (first, second)), width, dtype=exact)

    for rows, *tokens, pairs in _chunks(form.plan, xk, form.table):
        inputs, matrices, vectors = {}, {}, {}  # by side. Vectors are (pairs, batch, heads, head_dim).
        for side, x in enumerate(operands[XQ:]):
            if x is not None:
                projected = inputs[side] = x.index_select(0, tokens[side]).view(len(rows), -1, x.shape[2])
                if tables[side] is not None:
                    matrices[side] = tables[side].index_select(0, rows).to(x.dtype)
                    projected = torch.bmm(projected, matrices[side])
                vectors[side] = projected.view(len(pairs), batch, form.heads, -1)
        if sums[WEIGHTS] is not None:
            sums[WEIGHTS].index_copy_(0, pairs, vectors[KEYS].mul_(vectors[QUERIES]).sum(-1))
        weights = None if operands[WEIGHTS] is None else operands[WEIGHTS].index_select(0, pairs)[..., None]
        for side in [side for side in (QUERIES, KEYS) if sums[XQ + side] is not None]:
            grad = vectors[1 - side].mul_(weights).view(len(rows), -1, form.table.shape[2])
            if side in matrices:
                sums[TQ + side].index_add_(0, rows, torch.bmm(inputs[side].mT, grad).to(exact))
                grad = torch.bmm(grad, matrices[side].mT)
            sums[XQ + side].index_add_(0, tokens[side], grad.view(len(pairs), batch, -1).to(exact))

    for place in [place for place in form.wanted if place < TQ]:
        found = sums[place][:-1].movedim(0, 2 if place == WEIGHTS else 1)
        sums[place] = xk.new_empty(form.shape(place)).copy_(found.view(form.shape(place)))
    return sums
