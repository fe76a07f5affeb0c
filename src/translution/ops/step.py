"""One decoding step of α in one native call, with no gradients. Wherever this cannot run, the primitives do."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from translution.geometry import Geometry, Region
from translution.geometry.plan import Ints
from translution.ops import native
from translution.ops.dense import View
from translution.ops.fused import can_run

_LARGEST_BATCH = 8  # past this, the primitives' matrix products win


class _Call(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("batch", "heads", "keys", "head_dim", "rank", "rows", "threads")),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("key_rows", "q_table", "k_table", "v_table")),
        *((name, View) for name in ("q", "k", "v", "u", "w", "z", "allowed", "out", "narrow_out")),
    ]


@lru_cache(maxsize=8)
def _key_rows(geometry: Geometry, region: Region) -> Ints:
    pairs = np.array(region.queries[:1]), np.concatenate([np.arange(*span) for span in region.keys]), region.grid
    return np.where(geometry.attends(*pairs), geometry.row(*pairs), -1).astype(np.int64)


def _view(x: Tensor) -> View:
    strides = x.stride()
    return View(x.data_ptr(), strides[:3] if len(strides) == 4 else (strides[0], 0, strides[1]))


def alpha_step(
    features: Sequence[Tensor],
    tables: Sequence[Tensor | None],
    geometry: Geometry,
    region: Region,
    mask: Tensor | None,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor] | None:
    """The dense and the narrow weighted values for one query, each (batch, 1, width), or None if this cannot run.

    `features` is q, k and v as (batch, heads, tokens, head_dim), then u, w and z as (batch, tokens, rank × heads).
    `mask` is (batch, 1, 1, keys).
    """
    present = [table for table in tables if table is not None]
    if torch.is_grad_enabled() or not can_run(backend, *features, *present):
        return None
    q, key_rows = features[0], _key_rows(geometry, region)
    (batch, heads, _, head_dim), keys, (rows, width, _) = q.shape, len(key_rows), present[0].shape
    shapes = [(batch, heads, n, head_dim) for n in (1, keys, keys)] + [(batch, n, width) for n in (1, keys, keys)]
    if (
        batch > _LARGEST_BATCH
        or width % heads
        or [x.shape for x in features] != shapes
        or any(x.stride(-1) != 1 for x in features)
        or any(table.shape != (rows, width, width) or not table.is_contiguous() for table in present)
    ):
        return None
    allowed = None if mask is None else mask.to("cpu", torch.bool).expand(batch, 1, 1, keys).contiguous()
    out, narrow = q.new_empty(batch, 1, heads * head_dim), q.new_empty(batch, 1, width)
    sizes = batch, heads, keys, head_dim, width // heads, rows, torch.get_num_threads()
    views = *map(_view, features), View() if allowed is None else _view(allowed), _view(out), _view(narrow)
    call = _Call(*sizes, scale, key_rows.ctypes.data, *native.addresses(tables), *views)
    native.check(native.kernels().step(ctypes.byref(call)), q)
    return out, narrow
