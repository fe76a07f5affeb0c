"""The two operations on pairs of points, on the native kernel or in stock PyTorch. Both have every derivative.

`rows` is (points, rows, heads, head_dim): each point projected once by each row of a table.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from translution.ops import library, native
from translution.ops.kernel import Memo, are_real, bind
from translution.ops.points.basis import Taps

_OPERANDS = ("weights", "harmonics", "basis", "rows", "moments")
_WEIGHTS, _MOMENTS = 0, 4


def pair_dots(queries: Tensor, rows: Tensor, taps: Taps, backend: str) -> Tensor:
    """(pairs, heads): the dot of each pair's query, from (points, heads, head_dim), with its mixed rows."""
    if not _can_run(backend, queries, rows, taps.basis):
        return (queries.index_select(0, taps.query) * _mixed(rows, taps)).sum(2)
    ones = rows.new_ones(len(taps.query), 1)
    return _gradients(None, ones, taps.basis, rows, queries[:, None], taps[:4], len(queries), [_WEIGHTS])[0]


def weighted_moments(weights: Tensor, harmonics: Tensor, rows: Tensor, taps: Taps, backend: str) -> Tensor:
    """(points, harmonics, heads, head_dim): each query's sum of its pairs' mixed rows, times each harmonic."""
    if not _can_run(backend, weights, harmonics, rows, taps.basis):
        values, zeros = weights[:, :, None] * _mixed(rows, taps), rows.new_zeros(len(rows), *rows.shape[2:])
        return torch.stack([zeros.index_add(0, taps.query, values * y[:, None, None]) for y in harmonics.unbind(1)], 1)
    return _gradients(weights, harmonics, taps.basis, rows, None, taps[:4], len(rows), [_MOMENTS])[0]


def _mixed(rows: Tensor, taps: Taps) -> Tensor:
    flat, first = rows.flatten(0, 1), taps.key * rows.shape[1] + taps.first
    terms = zip(taps.steps.unbind(), taps.basis.unbind(1), strict=True)
    return sum(flat.index_select(0, first + step) * share[:, None, None] for step, share in terms)  # type: ignore[return-value]


def _can_run(backend: str, *tensors: Tensor) -> bool:
    return are_real(*tensors) and native.takes(backend, native.FLOAT32_OR_64, *tensors)


def _backward(memo: Memo, grads: Sequence[Tensor | None], *arguments: Any) -> list[Tensor | None]:
    """The form is linear in each operand, so this is the same call with a gradient in the place of one."""
    *operands, indices, queries, given = arguments
    totals: list[Any] = [None] * len(_OPERANDS)
    for place, grad in zip(given, grads, strict=True):
        wanted = [other for other, needed in enumerate(memo.needed) if needed and other != place]
        if grad is not None and wanted:
            parts = _gradients(*operands[:place], grad, *operands[place + 1 :], indices, queries, wanted)
            for other, part in zip(wanted, parts, strict=True):
                totals[other] = part if totals[other] is None else totals[other] + part
    return totals


def _forward(memo: Memo | None, *arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of the form in `csrc/points.h` by the `wanted` operands."""
    indices, queries, wanted = arguments[5:]
    operands: list[Any] = [None if x is None else x.resolve_neg().contiguous() for x in arguments[:5]]
    _, harmonics, basis, rows, _ = operands
    (pairs, count), (keys, row_count, heads, head_dim) = harmonics.shape, rows.shape
    threads = min(torch.get_num_threads(), heads, 1 + pairs // 1024)
    shares = (threads, pairs, count), (threads, *basis.shape)  # each thread's, for its heads
    shapes = (pairs, heads), *shares, rows.shape, (queries, count, heads, head_dim)
    results = {place: (rows.new_empty if place < 3 else rows.new_zeros)(shapes[place]) for place in wanted}
    indices = [index.contiguous() for index in indices]
    call = library.struct("PointCall")(
        *(pairs, queries, keys, heads, head_dim, row_count, basis.shape[1], count, threads),
        *map(native.address, [*indices, *operands]),
        **{f"{_OPERANDS[place]}_grad": result.data_ptr() for place, result in results.items()},
    )
    native.check(library.kernels().points(ctypes.byref(call), rows.element_size()), rows)
    return tuple(result.sum(0) if place in (1, 2) else result for place, result in results.items())


_gradients = bind(5, _forward, _backward, None)
