"""The path for one query of α on a CPU, with no gradients: the whole operator in one native call."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from translution.geometry import Geometry, Region
from translution.geometry.plan import Ints
from translution.ops import native
from translution.ops.definition import Attended, Problem
from translution.ops.fused import can_run

_LARGEST_BATCH = 8  # past this, the primitives' matrix products win
_OPERANDS = ("q", "narrow_q", "k", "narrow_k", "v", "narrow_v")


@lru_cache(maxsize=8)
def _key_rows(geometry: Geometry, region: Region) -> Ints:
    pairs = np.array(region.queries[:1]), np.concatenate([np.arange(*span) for span in region.keys]), region.grid
    return np.where(geometry.attends(*pairs), geometry.row(*pairs), -1).astype(np.int64)


def supports(problem: Problem) -> bool:
    parts: list[Any] = [*problem.queries, *problem.keys, *problem.values]
    tables, pairs = problem.tables, problem.pairs
    if torch.is_grad_enabled() or problem.dropout or problem.need_weights or pairs.bias is not None:
        return False
    if tables is None or tables.v is None or any([x is None for x in parts]):  # noqa: C419
        return False
    present = [table for table in tables[1:] if table is not None]
    if not can_run(problem.backend, *parts, *present) or pairs.region.shape[0] != 1:
        return False
    (batch, heads, _, head_dim), kv_heads, keys = parts[0].shape, parts[2].shape[1], pairs.region.shape[1]
    width, key_shape = tables.v.shape[1], (batch, kv_heads, keys, head_dim)
    return (
        batch <= _LARGEST_BATCH
        and not width % heads + heads % kv_heads
        and [x.shape for x in parts]
        == [(batch, heads, 1, head_dim), (batch, 1, width), *[key_shape, (batch, keys, width)] * 2]
        and all(x.stride(-1) == 1 for x in parts)
        and all(table.shape == (pairs.geometry.rows, width, width) and table.is_contiguous() for table in present)
        and (pairs.mask is None or pairs.mask.shape[1] == 1)
        and (pairs.host is None or _key_rows(pairs.geometry, pairs.region).min() >= 0)
    )


def attend(problem: Problem) -> Attended:
    parts: list[Any] = [*problem.queries, *problem.keys, *problem.values]
    tables, pairs, q = problem.tables, problem.pairs, parts[0]
    assert tables is not None and tables.v is not None
    key_rows, (batch, heads, _, head_dim) = _key_rows(pairs.geometry, pairs.region), q.shape
    dense, per_pair = q.new_empty(batch, 1, heads * head_dim), q.new_empty(batch, 1, tables.v.shape[2])
    call = native.struct("StepCall")(**dict(zip(_OPERANDS, map(native.view, parts), strict=True)))
    call.batch, call.heads, call.group, call.head_dim = batch, heads, heads // parts[2].shape[1], head_dim
    call.keys, call.key_rows, call.rows = len(key_rows), key_rows.ctypes.data, len(tables.v)
    call.rank, call.threads, call.scale = tables.v.shape[2] // heads, torch.get_num_threads(), problem.scale
    call.q_table, call.k_table, call.v_table = map(native.address, tables[1:])
    call.out, call.narrow_out = native.view(dense), native.view(per_pair)
    if (allowed := pairs.mask if pairs.host is None else pairs.allowed(q.device)) is not None:
        allowed = allowed.to("cpu", torch.bool).expand(batch, 1, 1, len(key_rows)).contiguous()
        call.allowed = native.view(allowed)
    native.check(native.kernels().step(ctypes.byref(call)), q)
    return Attended(dense, per_pair)
