"""Tells `FlopCounterMode` the primitives' useful work: what is recomputed in the backward pass does not count."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from translution.geometry import PairPlan
from translution.ops.pairs.planning import plan_scores, plan_values


def _flops(plan: PairPlan, batch: int, tq: Tensor | None, tk: Tensor | None) -> int:
    """A near pair takes a product with each table, and a far row one for each token. Every pair takes a dot product."""
    near = plan.pair_count
    boxes = [(row.queries.stop - row.queries.start, row.keys.stop - row.keys.start) for row in plan.far]
    total = 0
    for side, table in enumerate((tq, tk)):
        if table is not None:
            total += (near + sum(box[side] for box in boxes)) * table.shape[1] * table.shape[2]
            width = table.shape[2]
    return 2 * batch * (total + width * (near + sum(queries * keys for queries, keys in boxes)))


def _scores(
    xq: Tensor, xk: Tensor, tq: Any, tk: Any, heads: int, geometry: str, region: Any, *_: Any, **__: Any
) -> int:
    return _flops(plan_scores((xq, xk, tq, tk), heads, geometry, region), len(xq), tq, tk)


def _values(weights: Tensor, x: Tensor, table: Tensor, geometry: str, region: Any, *_: Any, **__: Any) -> int:
    return _flops(plan_values((weights, x, table), geometry, region), len(x), None, table)


def _register(name: str, forward: Any) -> None:
    register_flop_formula(getattr(torch.ops.translution, name), get_raw=True)(forward)
    register_flop_formula(getattr(torch.ops.translution, f"{name}_backward"), get_raw=True)(
        lambda grad, *inputs, **_: 2 * forward(*inputs)
    )


_register("pair_scores", _scores)
_register("pair_values", _values)
