"""Checks the ops' inputs and finds their plan, once for each combination of shapes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from translution.geometry import Geometry, PairPlan, Region, Workload, plan_pairs

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_CPU_CALL_COST, _GPU_CALL_COST = 3e6, 1e9


class Form(NamedTuple):
    """All of a tensor but its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @property
    def batch(self) -> int:
        return self.shape[0] if self.shape else 0


def _describe(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if x is None else Form(x.shape, x.dtype, x.device) for x in tensors]


def locate(geometry: Geometry, region: Region) -> tuple[str, list[int]]:
    """A geometry and a region, as the ops take them."""
    return geometry.text, [*region.grid, *region.queries, *[end for span in region.keys for end in span]]


def expect(
    name: str, x: Form | Tensor, shape: tuple[int | None, ...], like: Form | Tensor, any_float: bool = False
) -> None:
    """Checks a tensor's device, dtype and shape, in which None stands for any positive size."""
    fits = [size > 0 if wanted is None else size == wanted for size, wanted in zip(x.shape, shape, strict=False)]
    if len(x.shape) != len(shape) or not all(fits):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({wanted}), got {tuple(x.shape)}")
    if x.dtype not in _FLOATS or not (any_float or x.dtype == like.dtype):
        raise TypeError(f"{name} must be {like.dtype if like.dtype in _FLOATS else 'floating point'}, got {x.dtype}")
    if x.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, got {x.device}")


def located(text: str, numbers: Sequence[int]) -> tuple[Geometry, Region]:
    """What `locate` was given."""
    geometry = Geometry.parse(text)
    grid, ends = tuple(numbers[: len(geometry.axes)]), numbers[len(geometry.axes) :]
    spans = tuple(zip(ends[::2], ends[1::2], strict=True))
    if len(spans) < 2 or min(grid) < 0 or not all(0 <= low <= high <= geometry.tokens(grid) for low, high in spans):
        raise ValueError(f"a region must be a grid, then spans of queries and keys within it, got {numbers}")
    geometry.check_fits(grid)
    return geometry, Region(grid, spans[0], spans[1:])


def _parse(text: str, numbers: tuple[int, ...]) -> tuple[Geometry, Region, int]:
    geometry, region = located(text, numbers)
    if len(region.grid) == 1 and geometry.axes[0].sharing != "wrap":  # so that other lengths' blocks share their plans
        region = region._replace(grid=(max(numbers[1:]),))
    return geometry, region, geometry.rows


def _workload(x: Form, table: Form, heads: int) -> Workload:
    _, width_in, width_out = table.shape
    if heads < 1 or width_out % heads:
        raise ValueError(f"heads must divide the table's {width_out} outputs, got {heads}")
    call_cost = _CPU_CALL_COST if x.device.type == "cpu" else _GPU_CALL_COST
    batch = 1 << max(x.batch.bit_length() - 1, 0)  # rounded, so that similar batches share a plan
    return Workload(batch, width_in, width_out, heads, call_cost)


def plan_scores(inputs: Sequence[Tensor | None], heads: int, text: str, numbers: Sequence[int]) -> PairPlan:
    """`inputs` are the queries, the keys and their two tables."""
    return plan_pairs(*_check_scores(*_describe(inputs), heads, text, tuple(numbers)))


def plan_values(inputs: Sequence[Tensor], text: str, numbers: Sequence[int]) -> PairPlan:
    """`inputs` are the weights, the values and their table."""
    return plan_pairs(*_check_values(*_describe(inputs), text, tuple(numbers)))


@lru_cache(maxsize=256)
def _check_scores(
    xq: Form, xk: Form, tq: Form | None, tk: Form | None, heads: int, text: str, numbers: tuple[int, ...]
) -> tuple[Geometry, Region, Workload]:
    geometry, region, rows = _parse(text, numbers)
    table = tk if tq is None else tq
    if table is None:
        raise ValueError("pair scores need a table for the queries, the keys or both, got none")
    expect("a table", table, (rows, None, None), xq, any_float=True)
    for name, x, side_table, tokens in zip(("queries", "keys"), (xq, xk), (tq, tk), region.shape, strict=True):
        if side_table is not None:
            expect(f"the table of the {name}", side_table, tuple(table.shape), xq, any_float=True)
        expect(f"the {name}", x, (xq.batch, tokens, table.shape[2 if side_table is None else 1]), xq)
    return geometry, region, _workload(xq, table, heads)


@lru_cache(maxsize=256)
def _check_values(
    weights: Form, x: Form, table: Form, text: str, numbers: tuple[int, ...]
) -> tuple[Geometry, Region, Workload]:
    geometry, region, rows = _parse(text, numbers)
    expect("the table", table, (rows, None, None), x, any_float=True)
    expect("the values", x, (x.batch, region.shape[1], table.shape[1]), x)
    expect("the weights", weights, (x.batch, None, *region.shape), x)
    return geometry, region, _workload(x, table, weights.shape[1])
