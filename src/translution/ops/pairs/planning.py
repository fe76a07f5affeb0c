"""Checks a form's operands and finds their plan, once for each combination of shapes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from translution.geometry import Geometry, Region
from translution.geometry.plan import PairPlan, Workload, plan_pairs
from translution.ops.pairs.definition import WEIGHTS, weights_dtype

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_CPU_CALL_COST, _GPU_CALL_COST = 3e6, 1e9
_NAMES = ("the weights", "the queries", "the keys", "the queries' table", "the keys' table")


def locate(geometry: Geometry, region: Region) -> tuple[str, list[int]]:
    """A geometry and a region, as custom ops take them."""
    return geometry.text, [*region.grid, *region.queries, *[end for span in region.keys for end in span]]


def located(text: str, numbers: Sequence[int]) -> tuple[Geometry, Region]:
    """What `locate` was given."""
    geometry = Geometry.parse(text)
    grid, ends = tuple(numbers[: len(geometry.axes)]), numbers[len(geometry.axes) :]
    spans = tuple(zip(ends[::2], ends[1::2], strict=True))
    if len(spans) < 2 or min(grid) < 0 or not all(0 <= low <= high <= geometry.tokens(grid) for low, high in spans):
        raise ValueError(f"a region must be a grid, then spans of queries and keys within it, got {numbers}")
    geometry.check_fits(grid)
    return geometry, Region(grid, spans[0], spans[1:])


def plan_for(operands: Sequence[Tensor | None], heads: int, text: str, numbers: Sequence[int]) -> PairPlan:
    described = tuple([None if x is None else (x.shape, x.dtype, x.device) for x in operands])
    return plan_pairs(*_checked(described, heads, text, tuple(numbers)))


@lru_cache(maxsize=512)
def _checked(operands: Any, heads: int, text: str, numbers: tuple[int, ...]) -> tuple[Geometry, Region, Workload]:
    geometry, region = located(text, numbers)
    if len(region.grid) == 1 and geometry.axes[0].sharing != "wrap":  # so that other lengths' blocks share their plans
        region = region._replace(grid=(max(numbers[1:]),))
    _, _, (keys_shape, keys_dtype, keys_device), tq, tk = operands
    if len(table := (tq or tk or [()])[0]) != 3 or not all(table) or not keys_shape:
        raise ValueError(f"pairs need keys, and a table of (rows, in, out), got {tuple(keys_shape)} and {tuple(table)}")
    batch, (_, width_in, width_out) = keys_shape[0], table
    if heads < 1 or width_out % heads:
        raise ValueError(f"heads must divide the table's {width_out} outputs, got {heads}")
    inputs = [(batch, n, width_in if own else width_out) for n, own in zip(region.shape, (tq, tk), strict=True)]
    shapes = (batch, heads, *region.shape), *inputs, *[(geometry.rows, width_in, width_out)] * 2
    for name, operand, expected in zip(_NAMES, operands, shapes, strict=True):
        shape, dtype, device = operand or (expected, keys_dtype, keys_device)
        if shape != expected:
            raise ValueError(f"{name} must have shape {expected}, got {tuple(shape)}")
        wider = name == _NAMES[WEIGHTS] and dtype == weights_dtype(keys_dtype, keys_device)
        if dtype not in _FLOATS or not (name.endswith("table") or dtype == keys_dtype or wider):
            raise TypeError(f"{name} must be {keys_dtype if keys_dtype in _FLOATS else 'floating point'}, got {dtype}")
        if device != keys_device:
            raise ValueError(f"{name} must be on {keys_device}, got {device}")
    cost = _CPU_CALL_COST if keys_device.type == "cpu" else _GPU_CALL_COST
    rounded = 1 << max(batch.bit_length() - 1, 0)  # so that similar batches share a plan
    return geometry, region, Workload(rounded, width_in, width_out, heads, cost)
