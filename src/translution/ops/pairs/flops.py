"""Tells `FlopCounterMode` the primitives' useful work: what is recomputed in the backward pass does not count."""

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from translution.ops.pairs.definition import TQ, XK
from translution.ops.pairs.planning import plan_for


def _flops(operands: tuple[Any, ...], heads: int, geometry: str, region: list[int], *_: Any) -> int:
    """A near pair takes a product with each table, and a far row one for each token. Every pair takes a dot product."""
    plan, total = plan_for(operands, heads, geometry, region), 0
    boxes = [(row.queries.stop - row.queries.start, row.keys.stop - row.keys.start) for row in plan.far]
    for side, table in enumerate(operands[TQ:]):
        if table is not None:
            total += (plan.pair_count + sum(box[side] for box in boxes)) * table.shape[1] * (width := table.shape[2])
    return 2 * len(operands[XK]) * (total + width * (plan.pair_count + sum(queries * keys for queries, keys in boxes)))


def _register(name: str, forward: Any) -> None:
    register_flop_formula(getattr(torch.ops.translution, name), get_raw=True)(lambda *inputs, **_: forward(*inputs))
    backward = getattr(torch.ops.translution, f"{name}_backward")
    register_flop_formula(backward, get_raw=True)(lambda grad, *inputs, **_: 2 * forward(*inputs))


_register("pair_scores", lambda xq, xk, tq, tk, *options: _flops((None, xq, xk, tq, tk), *options))
_register("pair_values", lambda w, x, table, *where: _flops((w, None, x, None, table), w.shape[1], *where))
