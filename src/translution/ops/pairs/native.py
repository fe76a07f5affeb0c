"""The `native` backend: hands a form's raw buffers to `csrc/primitives.h`."""

import ctypes
import os
import warnings
from functools import cache, partial
from typing import Any

import torch

from translution.ops import dispatch, library
from translution.ops.native import address, check
from translution.ops.pairs.definition import KEYS, QUERIES, TQ, WEIGHTS, XK, XQ, Form

MOST_KEPT = int(1e6 * float(os.environ.get("TRANSLUTION_KEEP_MB") or 256))  # bytes in a call. The rest is recomputed.
MOST_SAMPLE_BYTES = 32e6  # an input that needs more for one sample is long, so it is short of memory and keeps none
NARROWEST = 96  # a narrower table's product costs less than a trip through memory
EXACT, BY_DOTS, BY_TILES = range(3)  # the kernels' `Products`


def room_to_keep(form: Form) -> list[Any]:
    """For each side, where the scores' forward pass leaves its pairs' vectors, which saves 2 products of 11. Or []."""
    plan, xk, tables, (_, width_in, width_out) = form.plan, form.operands[XK], form.operands[TQ:], form.table.shape
    if width_in < NARROWEST or plan.far or xk.dtype == torch.float64:
        return []
    lane_bytes = 4 * width_out * sum(table is not None for table in tables)
    if plan.region.keys != (plan.region.queries,) or plan.pair_count * lane_bytes > MOST_SAMPLE_BYTES:
        return []  # the budget is not for each block
    lanes = min(plan.pair_count * len(xk), MOST_KEPT // lane_bytes)
    return [None if table is None else xk.new_empty(lanes, width_out, dtype=torch.float32) for table in tables]


@cache
def bfloat16_products(kernels: ctypes.CDLL) -> int:
    """How these kernels multiply bfloat16 here. Those for AMX have met no hardware, so they are checked before use."""
    if (products := kernels.bfloat16_products()) != BY_TILES:
        return products
    reason = dispatch.disagreement_on_pairs(partial(run, products=BY_TILES), torch.device("cpu"), torch.bfloat16)
    if reason is not None:
        warnings.warn(
            f"translution multiplies its tables in float32, not on AMX: {reason}", RuntimeWarning, stacklevel=2
        )
    return EXACT if reason else BY_TILES


def run(form: Form, kept: list[Any] | None = None, products: int | None = None) -> list[Any]:
    """The kernels sum in float32, or in float64 if the activations are."""
    plan, xk, wanted = form.plan, form.operands[XK], form.wanted
    if products is None:
        products = bfloat16_products(library.kernels()) if xk.dtype == torch.bfloat16 else EXACT
    kept = [None if room is None else room.contiguous() for room in kept or [None, None]]
    dtype = torch.promote_types(xk.dtype, torch.float32)
    inputs = [x if x is None or x.dtype == dtype else x.to(dtype) for x in form.operands]
    grads = [xk.new_empty(form.shape(place), dtype=dtype) if place in wanted else None for place in range(5)]
    call = library.struct("Call")(batch=len(xk), heads=form.heads, threads=torch.get_num_threads())
    call.rows, call.width_in, call.width_out = form.table.shape
    call.runs, call.run_count, call.products = plan.address, len(plan.runs), products
    call.kept_lanes = max([0 if room is None else len(room) for room in kept])
    call.pairs_in, call.pairs_out = address(inputs[WEIGHTS]), address(grads[WEIGHTS])
    call.queries, call.keys = [
        (plan.shape[side], *map(address, (*inputs[XQ + side :: 2], *grads[XQ + side :: 2], kept[side])))
        for side in (QUERIES, KEYS)
    ]
    check(getattr(library.kernels(), form.job)(ctypes.byref(call), dtype.itemsize), xk)
    return grads
