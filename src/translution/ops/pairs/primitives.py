"""Pair scores and pair values, as registered custom ops.

An op takes its geometry as text and its region as integers, and looks its plan up inside. So `torch.compile` and
`torch.export` see one opaque call whose sizes may be symbolic.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from translution.geometry import Geometry, Region
from translution.hooks import when_imported
from translution.ops.autograd import refuse_forward_mode, register_derivatives
from translution.ops.pairs import compute, reference
from translution.ops.pairs.planning import locate

# Plans keep tensors on the device between calls, which a CUDA graph of the compiler's would free or overwrite.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)


def pair_scores(
    xq: Tensor,
    xk: Tensor,
    tq: Tensor | None,
    tk: Tensor | None,
    heads: int,
    geometry: Geometry,
    region: Region,
    backend: str = "auto",
) -> Tensor:
    """`(xq[i] · tq[row]) · (xk[j] · tk[row])` per head, and 0 for pairs that do not attend.

    `xq` is (batch, queries, in), `xk` is (batch, keys, in) and a table is (rows, in, out). A side without a table is
    `out` wide and is used as it is. The result is (batch, heads, queries, keys).
    """
    if backend == "reference":
        return reference.pair_scores(xq, xk, tq, tk, heads, geometry, region)
    _refuse_unsupported(xq, xk, tq, tk)
    xq, xk = autocast(xq), autocast(xk)
    return _scores(xq, xk, tq, tk, heads, *locate(geometry, region), backend)


def pair_values(
    weights: Tensor, x: Tensor, table: Tensor, geometry: Geometry, region: Region, backend: str = "auto"
) -> Tensor:
    """`Σ_j weights[i, j] · (x[j] · table[row])` per head, over the pairs that attend.

    `weights` is (batch, heads, queries, keys) and `x` is (batch, keys, in). The result is (batch, queries, out).
    """
    if backend == "reference":
        return reference.pair_values(weights, x, table, geometry, region)
    _refuse_unsupported(weights, x, table)
    weights, x = autocast(weights), autocast(x)
    return _values(weights, x, table, *locate(geometry, region), backend)


def autocast(x: Tensor) -> Tensor:
    """Casts an activation as a matrix product would. Tables stay as they are: a cast copy of them would be huge."""
    kind = x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return x
    return x.to(torch.get_autocast_dtype(kind))


def _refuse_unsupported(*inputs: Tensor | None) -> None:
    """At a custom op, PyTorch would drop tangents without a word, and its tracer would fail on an assertion."""
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot trace a layer with tables; use torch.export.export or torch.compile")
    for x in inputs:
        if x is not None and unpack_dual(x).tangent is not None:
            refuse_forward_mode()


def _like(*inputs: Tensor | None) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs if x is not None]


_library = torch.library.Library("translution", "DEF")


def register(
    name: str, inputs: str, count: int, forward: Callable[..., Any], backward: Callable[..., Any], fake: Any
) -> Callable[..., Tensor]:
    """Defines an op whose first `count` inputs are tensors or None, and the op for their gradients."""
    # Exported programs store these names.
    inputs += ", str geometry, SymInt[] window, str backend"
    _library.define(f"{name}({inputs}) -> Tensor", tags=TAGS)
    _library.define(f"{name}_backward(Tensor grad, {inputs}) -> Tensor[]", tags=TAGS)
    _library.impl(name, forward, "CompositeExplicitAutograd")
    _library.impl(f"{name}_backward", backward, "CompositeExplicitAutograd")
    op, backward_op = getattr(torch.ops.translution, name), getattr(torch.ops.translution, f"{name}_backward")
    torch.library.register_fake(op.default, fake, lib=_library)
    torch.library.register_fake(backward_op.default, lambda grad, *args: _like(*args[:count]), lib=_library)
    return register_derivatives(op.default, backward_op.default, count, _library)


_scores = register(
    "pair_scores",
    "Tensor xq, Tensor xk, Tensor? tq, Tensor? tk, int heads",
    4,
    compute.scores_forward,
    compute.scores_backward,
    lambda xq, xk, tq, tk, heads, *_: xq.new_empty(xq.shape[0], heads, xq.shape[1], xk.shape[1]),
)
_values = register(
    "pair_values",
    "Tensor weights, Tensor x, Tensor table",
    3,
    compute.values_forward,
    compute.values_backward,
    lambda weights, x, table, *_: x.new_empty(x.shape[0], weights.shape[2], table.shape[2]),
)
when_imported("torch.utils.flop_counter", lambda: import_module("translution.ops.pairs.flops"))
