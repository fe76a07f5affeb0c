"""The bodies of the custom ops: check every input, plan, run the back end on the runs, and add the far field."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from translution.geometry import Geometry, Plan, Window, Workload, plan_pairs
from translution.ops import dispatch, far

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_CPU_CALL_COST, _GPU_CALL_COST = 3e6, 1e9


def scores_forward(
    xq: Tensor,
    xk: Tensor,
    tq: Tensor | None,
    tk: Tensor | None,
    heads: int,
    geometry: str,
    window: list[int],
    name: str,
) -> Tensor:
    plan = _plan_scores(xq, xk, tq, tk, heads, geometry, window)
    if not xq.numel() or not xk.numel():
        return xq.new_zeros(len(xq), heads, *plan.window.shape)
    inputs = _contiguous(xq, xk, tq, tk)
    with _no_autocast(xq):
        scores = _backend(name, xq).scores_forward(plan, *inputs, heads)  # type: ignore[call-arg]
        far.scores_forward(plan, scores, *inputs)
    return scores


def scores_backward(
    grad: Tensor, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int, *where: Any
) -> list[Tensor]:
    geometry, window, name = where
    plan = _plan_scores(xq, xk, tq, tk, heads, geometry, window)
    _expect("the gradient", grad, (len(xq), heads, *plan.window.shape), xq)
    inputs = _contiguous(grad, xq, xk, tq, tk)
    if not grad.numel():
        return [torch.zeros_like(x) for x in inputs[1:] if x is not None]
    with _no_autocast(xq):
        grads = _backend(name, xq).scores_backward(plan, *inputs)
        far.scores_backward(plan, grads, *inputs)
    return [x for x in grads if x is not None]


def values_forward(weights: Tensor, x: Tensor, table: Tensor, geometry: str, window: list[int], name: str) -> Tensor:
    plan = _plan_values(weights, x, table, geometry, window)
    if not weights.numel():
        return x.new_zeros(len(x), weights.shape[2], table.shape[2])
    inputs = _contiguous(weights, x, table)
    with _no_autocast(x):
        out = _backend(name, x).values_forward(plan, *inputs)
        far.values_forward(plan, out, *inputs)
    return out


def values_backward(
    grad: Tensor, weights: Tensor, x: Tensor, table: Tensor, geometry: str, window: list[int], name: str
) -> list[Tensor]:
    plan = _plan_values(weights, x, table, geometry, window)
    _expect("the gradient", grad, (len(x), weights.shape[2], table.shape[2]), x)
    inputs = _contiguous(grad, weights, x, table)
    if not weights.numel():
        return [torch.zeros_like(tensor) for tensor in inputs[1:]]
    with _no_autocast(x):
        grads = _backend(name, x).values_backward(plan, *inputs)
        far.values_backward(plan, grads, *inputs)
    return list(grads)


def _backend(name: str, x: Tensor) -> dispatch.Backend:
    return dispatch.backend(dispatch.resolve(name, x.device, x.dtype))


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.resolve_neg().contiguous() for x in tensors]


def _no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _expect(name: str, x: Tensor, shape: tuple[int | None, ...], like: Tensor, any_float: bool = False) -> None:
    """Checks a tensor's device, dtype and shape, in which None stands for any positive size."""
    fits = [size > 0 if wanted is None else size == wanted for size, wanted in zip(x.shape, shape, strict=False)]
    if x.ndim != len(shape) or not all(fits):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({wanted}), got {tuple(x.shape)}")
    if x.dtype not in _FLOATS or not (any_float or x.dtype == like.dtype):
        raise TypeError(f"{name} must be {like.dtype if like.dtype in _FLOATS else 'floating point'}, got {x.dtype}")
    if x.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, got {x.device}")


@lru_cache(maxsize=1024)
def _parse(text: str, numbers: tuple[int, ...]) -> tuple[Geometry, Window, int]:
    geometry = Geometry.parse(text)
    grid, ends = numbers[: len(geometry.axes)], numbers[len(geometry.axes) :]
    spans = tuple(zip(ends[::2], ends[1::2], strict=True))
    if len(spans) < 2 or min(grid) < 0 or not all(0 <= low <= high <= geometry.tokens(grid) for low, high in spans):
        raise ValueError(f"a window must be a grid, then spans of queries and keys within it, got {numbers}")
    geometry.check_fits(grid)
    return geometry, Window(grid, spans[0], spans[1:]), geometry.rows


def _plan(geometry: Geometry, window: Window, x: Tensor, table: Tensor, heads: int) -> Plan:
    _, width_in, width_out = table.shape
    if heads < 1 or width_out % heads:
        raise ValueError(f"heads must divide the table's {width_out} outputs, got {heads}")
    call_cost = _CPU_CALL_COST if x.device.type == "cpu" else _GPU_CALL_COST
    batch = 1 << max(len(x).bit_length() - 1, 0)  # rounded, so that similar batches share a plan
    return plan_pairs(geometry, window, Workload(batch, width_in, width_out, heads, call_cost))


def _plan_scores(
    xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int, text: str, numbers: list[int]
) -> Plan:
    geometry, window, rows = _parse(text, tuple(numbers))
    table = tk if tq is None else tq
    if table is None:
        raise ValueError("pair scores need a table for the queries, the keys or both, got none")
    _expect("a table", table, (rows, None, None), xq, any_float=True)
    for name, x, own, tokens in zip(("queries", "keys"), (xq, xk), (tq, tk), window.shape, strict=True):
        if own is not None:
            _expect(f"the table of the {name}", own, tuple(table.shape), xq, any_float=True)
        _expect(f"the {name}", x, (len(xq), tokens, table.shape[2 if own is None else 1]), xq)
    return _plan(geometry, window, xq, table, heads)


def _plan_values(weights: Tensor, x: Tensor, table: Tensor, text: str, numbers: list[int]) -> Plan:
    geometry, window, rows = _parse(text, tuple(numbers))
    _expect("the table", table, (rows, None, None), x, any_float=True)
    _expect("the values", x, (len(x), window.shape[1], table.shape[1]), x)
    _expect("the weights", weights, (len(x), None, *window.shape), x)
    return _plan(geometry, window, x, table, weights.shape[1])
