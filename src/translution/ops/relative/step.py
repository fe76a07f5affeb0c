"""The path for one query of α on a CPU, with no gradients: the whole operator in one native call."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from translution.geometry import Geometry, Region
from translution.geometry.plan import Ints
from translution.ops import library, native
from translution.ops.fused import can_run
from translution.ops.relative.definition import Attended, Problem

LARGEST_BATCH = 8  # past this, the primitives' matrix products win


@lru_cache(maxsize=8)
def rows_of_keys(text: str, region: Region) -> tuple[Ints, int, int, bool]:
    """Each key's row or -1, their address, the rows in a table, and whether all attend. Every layer asks the same."""
    geometry = Geometry.parse(text)
    pairs = np.array(region.queries[:1]), np.concatenate([np.arange(*span) for span in region.keys]), region.grid
    rows = np.where(geometry.attends(*pairs), geometry.row(*pairs), -1).astype(np.int64)
    return rows, rows.ctypes.data, geometry.rows, bool((rows >= 0).all())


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
    _, _, rows, whole = rows_of_keys(pairs.geometry.text, pairs.region)
    return (
        batch <= LARGEST_BATCH
        and not width % heads + heads % kv_heads
        and [x.shape for x in parts]
        == [(batch, heads, 1, head_dim), (batch, 1, width), *[key_shape, (batch, keys, width)] * 2]
        and all(x.stride(-1) == 1 for x in parts)
        and all(table.shape == (rows, width, width) and table.is_contiguous() for table in present)
        and (pairs.mask is None or pairs.mask.shape[1] == 1)
        and (pairs.host is None or whole)
    )


def attend(problem: Problem) -> Attended:
    parts: list[Any] = [*problem.queries, *problem.keys, *problem.values]
    tables, pairs, q = problem.tables, problem.pairs, parts[0]
    assert tables is not None and tables.v is not None
    key_rows, address, rows, _ = rows_of_keys(pairs.geometry.text, pairs.region)
    batch, heads, _, head_dim = q.shape
    width, group = tables.v.shape[2], heads // parts[2].shape[1]
    dense, per_pair = q.new_empty(batch, 1, heads * head_dim), q.new_empty(batch, 1, width)
    sizes = batch, heads, group, len(key_rows), head_dim, width // heads, rows, torch.get_num_threads()
    views = map(native.view, [*parts, dense, per_pair])
    call = library.struct("StepCall")(*sizes, problem.scale, address, *map(native.address, tables[1:]), *views)
    if (allowed := pairs.mask if pairs.host is None else pairs.allowed(q.device)) is not None:
        allowed = allowed.to("cpu", torch.bool).expand(batch, 1, 1, len(key_rows)).contiguous()
        call.allowed = native.view(allowed)
    native.check(library.kernels().step(ctypes.byref(call)), q)
    return Attended(dense, per_pair)
