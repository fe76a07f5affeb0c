"""The two operations on pairs of points, on the native kernel or in stock PyTorch. Both have every derivative.

`rows` is (points, rows, heads, head_dim): each point projected once by each row of a table.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from translution.ops import library, native
from translution.ops.fused import can_run
from translution.ops.points.basis import Taps

_OPERANDS = ("weights", "harmonics", "basis", "rows", "moments")
_WEIGHTS, _MOMENTS = 0, 4
_DTYPES = (torch.float32, torch.float64)


def pair_dots(queries: Tensor, rows: Tensor, taps: Taps, backend: str) -> Tensor:
    """(pairs, heads): the dot of each pair's query, from (points, heads, head_dim), with its mixed rows."""
    if not can_run(backend, queries, rows, taps.basis, dtypes=_DTYPES):
        return (queries.index_select(0, taps.query) * _mixed(rows, taps)).sum(2)
    ones = rows.new_ones(len(taps.query), 1)
    return _Form.apply(taps[:4], len(queries), [_WEIGHTS], None, ones, taps.basis, rows, queries[None])[0]


def weighted_moments(weights: Tensor, harmonics: Tensor, rows: Tensor, taps: Taps, backend: str) -> Tensor:
    """(harmonics, points, heads, head_dim): each query's sum of its pairs' mixed rows, times each harmonic."""
    if not can_run(backend, weights, harmonics, rows, taps.basis, dtypes=_DTYPES):
        values, zeros = weights[:, :, None] * _mixed(rows, taps), rows.new_zeros(len(rows), *rows.shape[2:])
        return torch.stack([zeros.index_add(0, taps.query, values * y[:, None, None]) for y in harmonics.unbind(1)])
    return _Form.apply(taps[:4], len(rows), [_MOMENTS], weights, harmonics, taps.basis, rows, None)[0]


def _mixed(rows: Tensor, taps: Taps) -> Tensor:
    flat, first = rows.flatten(0, 1), taps.key * rows.shape[1] + taps.first
    terms = zip(taps.steps.unbind(), taps.basis.unbind(1), strict=True)
    return sum(flat.index_select(0, first + step) * share[:, None, None] for step, share in terms)  # type: ignore[return-value]


class _Form(torch.autograd.Function):
    """The gradients of the form in `csrc/points.h` by the `wanted` operands.

    The form is linear in each, so the backward pass is the same call with a gradient in the place of an operand.
    """

    @staticmethod
    def forward(ctx: Any, indices: Sequence[Tensor], queries: int, wanted: list[int], *operands: Any) -> Any:
        ctx.call = indices, queries, wanted
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return _run(indices, queries, wanted, [None if x is None else x.resolve_neg().contiguous() for x in operands])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        (indices, queries, given), operands = ctx.call, ctx.saved_tensors
        totals: list[Any] = [None] * len(_OPERANDS)
        for place, grad in zip(given, grads, strict=True):
            wanted = [other for other, needed in enumerate(ctx.needs_input_grad[3:]) if needed and other != place]
            if grad is None or not wanted:
                continue
            parts = _Form.apply(indices, queries, wanted, *operands[:place], grad, *operands[place + 1 :])
            for other, part in zip(wanted, parts, strict=True):
                totals[other] = part if totals[other] is None else totals[other] + part
        return None, None, None, *totals


def _run(indices: Sequence[Tensor], queries: int, wanted: list[int], operands: list[Any]) -> tuple[Tensor, ...]:
    _, harmonics, basis, rows, _ = operands
    (pairs, count), (keys, row_count, heads, head_dim) = harmonics.shape, rows.shape
    threads = min(torch.get_num_threads(), heads, 1 + pairs // 1024)
    shapes = (
        (pairs, heads),
        (threads, pairs, count),
        (threads, *basis.shape),
        rows.shape,
        (count, queries, heads, head_dim),
    )
    results = {place: (rows.new_empty if place < 3 else rows.new_zeros)(shapes[place]) for place in wanted}
    indices = [index.contiguous() for index in indices]
    call = library.struct("PointCall")(
        *(pairs, queries, keys, heads, head_dim, row_count, basis.shape[1], count, threads),
        *map(native.address, [*indices, *operands]),
        **{f"{_OPERANDS[place]}_grad": result.data_ptr() for place, result in results.items()},
    )
    native.check(library.kernels().points(ctypes.byref(call), rows.element_size()), rows)
    return tuple(result.sum(0) if place in (1, 2) else result for place, result in results.items())
