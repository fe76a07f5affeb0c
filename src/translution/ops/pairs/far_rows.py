"""For a row that many pairs share, projects each token once and takes an ordinary, masked product, on any backend."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from translution.geometry.rules import coordinates
from translution.ops.pairs.definition import KEYS, QUERIES, TQ, WEIGHTS, XK, XQ, Form


def add(form: Form, grads: list[Any]) -> None:
    """Adds the far rows' part, in place, to what a backend computed for the runs."""
    plan, first = form.plan, int(form.plan.geometry.class_token)
    tokens = plan.region.tokens(form.operands[XK].device)
    here, there = (coordinates((numbers - first).int(), plan.region.grid) for numbers in tokens)
    for row, queries, keys, bounds in plan.far:
        within = [
            (query[queries] - low >= key[:, keys]) & (query[queries] - high <= key[:, keys])
            for query, key, (low, high) in zip(here, there, bounds, strict=True)
        ]
        parts = (..., queries, keys), (slice(None), queries), (slice(None), keys), row, row
        operands, sums = (
            [None if x is None else x[part] for x, part in zip(each, parts, strict=True)]
            for each in (form.operands, grads)
        )
        few = (queries.stop - queries.start) * form.heads < form.table.shape[2]
        _add_row(operands, sums, reduce(torch.logical_and, within), form.heads, few)


def _add_row(operands: list[Any], grads: list[Any], inside: Tensor, heads: int, few: bool) -> None:
    """On one row's box of pairs. With `few` queries, as in decoding, the keys' matrix moves to the queries' side."""
    xk = operands[XK]
    matrices: list[Any] = [None if matrix is None else matrix.to(xk.dtype) for matrix in operands[TQ:]]

    def split(x: Tensor) -> Tensor:
        return x.unflatten(-1, (heads, -1)).transpose(-3, -2)

    def vectors(side: int) -> Tensor:
        return split(operands[XQ + side] if matrices[side] is None else operands[XQ + side] @ matrices[side])

    moved = split(matrices[KEYS]) if few and matrices[KEYS] is not None else None  # (heads, in, head_dim)
    if grads[WEIGHTS] is not None:
        if moved is None:
            dots = vectors(QUERIES) @ vectors(KEYS).mT
        else:
            dots = torch.einsum("bhqd,hid->bhqi", vectors(QUERIES), moved).flatten(1, 2) @ xk.mT
        torch.where(inside, dots.view(grads[WEIGHTS].shape), grads[WEIGHTS], out=grads[WEIGHTS])
    box: Any = None if operands[WEIGHTS] is None else operands[WEIGHTS].to(xk.dtype).where(inside, 0)
    for side in [side for side in (QUERIES, KEYS) if grads[XQ + side] is not None]:
        if side == QUERIES and moved is not None:
            grad = torch.einsum("bhqi,hid->bhqd", (box.flatten(1, 2) @ xk).unflatten(1, (heads, -1)), moved)
        else:
            grad = (box if side == QUERIES else box.mT) @ vectors(1 - side)
        grad = grad.transpose(1, 2).flatten(2)
        if (matrix := matrices[side]) is not None:
            grads[TQ + side] += operands[XQ + side].flatten(0, 1).mT @ grad.flatten(0, 1)
        grads[XQ + side] += grad if matrix is None else grad @ matrix.mT
