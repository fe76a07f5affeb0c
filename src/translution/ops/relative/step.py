"""The path for one query of α on a CPU, with no gradients: the whole operator in one call of `csrc/step.h`."""

import ctypes
from functools import lru_cache

import numpy as np
import torch

from translution.geometry import Geometry, Region
from translution.geometry.plan import Ints
from translution.ops import library, native
from translution.ops.kernel import are_real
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
    pairs, heads, (q, k, _, xq, _, xv, *tables) = problem.pairs, problem.heads, (tensors := problem.tensors)
    if torch.is_grad_enabled() or problem.dropout or problem.need_weights or pairs.bias is not None:
        return False
    if q is None or xq is None or xv is None or not are_real(*tensors) or pairs.region.shape[0] != 1:
        return False
    (batch, kv_heads, _, head_dim), keys, width = k.shape, pairs.region.shape[1], xv.shape[2]
    shapes = (batch, heads, 1, head_dim), *[(batch, kv_heads, keys, head_dim)] * 2, (batch, 1, width)
    if batch > LARGEST_BATCH or not native.takes(problem.backend, native.FLOAT32, *tensors):
        return False
    _, _, rows, whole = rows_of_keys(pairs.geometry.text, pairs.region)
    return (
        not width % heads + heads % kv_heads
        and [x.shape for x in tensors[:6] if x.stride(-1) == 1] == [*shapes, *[(batch, keys, width)] * 2]
        and all(table is None or (table.shape == (rows, width, width) and table.is_contiguous()) for table in tables)
        and (pairs.mask is None or pairs.mask.shape[1] == 1)
        and (pairs.host is None or whole)
        and pairs.documents is None
    )


def attend(problem: Problem) -> Attended:
    pairs, (q, k, v, xq, xk, xv, *tables) = problem.pairs, problem.tensors
    key_rows, address, rows, _ = rows_of_keys(pairs.geometry.text, pairs.region)
    (batch, heads, _, head_dim), width = q.shape, xv.shape[2]
    dense, per_pair = q.new_empty(batch, 1, heads * head_dim), q.new_empty(batch, 1, width)
    sizes = batch, heads, heads // k.shape[1], len(key_rows), head_dim, width // heads, rows, torch.get_num_threads()
    views = map(native.view, [q, xq, k, xk, v, xv, dense, per_pair])
    call = library.struct("StepCall")(*sizes, problem.scale, address, *map(native.address, tables), *views)
    if (allowed := pairs.mask if pairs.host is None else pairs.allowed(q.device)) is not None:
        allowed = allowed.to("cpu", torch.bool).expand(batch, 1, 1, len(key_rows)).contiguous()
        call.allowed = native.view(allowed)
    native.check(library.kernels().step(ctypes.byref(call)), q)
    return Attended(dense, per_pair)
