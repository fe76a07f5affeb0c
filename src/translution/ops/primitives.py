"""Pair scores and pair values, as registered custom ops.

An op takes its geometry as text and its region as integers, and looks its plan up inside. So `torch.compile` and
`torch.export` see one opaque call whose sizes may be symbolic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from translution.geometry import Geometry, Region
from translution.ops import compute, reference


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
    _refuse_tangents(xq, xk, tq, tk)
    xq, xk = _autocast(xq), _autocast(xk)
    return torch.ops.translution.pair_scores(xq, xk, tq, tk, heads, geometry.text, _flat(region), backend)


def pair_values(
    weights: Tensor, x: Tensor, table: Tensor, geometry: Geometry, region: Region, backend: str = "auto"
) -> Tensor:
    """`Σ_j weights[i, j] · (x[j] · table[row])` per head, over the pairs that attend.

    `weights` is (batch, heads, queries, keys) and `x` is (batch, keys, in). The result is (batch, queries, out).
    """
    if backend == "reference":
        return reference.pair_values(weights, x, table, geometry, region)
    _refuse_tangents(weights, x, table)
    weights, x = _autocast(weights), _autocast(x)
    return torch.ops.translution.pair_values(weights, x, table, geometry.text, _flat(region), backend)


def _autocast(x: Tensor) -> Tensor:
    """Casts an activation as a matrix product would. Tables stay as they are: a cast copy of them would be huge."""
    kind = x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return x
    return x.to(torch.get_autocast_dtype(kind))


def _refuse_tangents(*inputs: Tensor | None) -> None:
    """PyTorch would drop them at a custom op without a word."""
    for x in inputs:
        if x is not None and unpack_dual(x).tangent is not None:
            raise RuntimeError("only backend='reference' has forward-mode derivatives")


def _flat(region: Region) -> list[int]:
    return [*region.grid, *region.queries, *[end for span in region.keys for end in span]]


def _like(*inputs: Tensor | None) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs if x is not None]


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("only backend='reference' has second derivatives")


_library = torch.library.Library("translution", "DEF")


def _register(
    name: str, inputs: str, count: int, forward: Callable[..., Any], backward: Callable[..., Any], fake: Any
) -> None:
    """Defines an op whose first `count` inputs are tensors or None, and the op for their gradients."""
    inputs += ", str geometry, SymInt[] window, str backend"
    _library.define(f"{name}({inputs}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
    _library.define(f"{name}_backward(Tensor grad, {inputs}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, forward, "CompositeExplicitAutograd")
    _library.impl(f"{name}_backward", backward, "CompositeExplicitAutograd")
    op, backward_op = getattr(torch.ops.translution, name), getattr(torch.ops.translution, f"{name}_backward")

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.options = inputs[count:]

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        grads = iter(backward_op(grad, *tensors, *ctx.options))
        return *(None if x is None else next(grads) for x in tensors), *(None for _ in ctx.options)

    torch.library.register_fake(op.default, fake, lib=_library)
    torch.library.register_fake(backward_op.default, lambda grad, *args: _like(*args[:count]), lib=_library)
    torch.library.register_autograd(op.default, differentiate, setup_context=save, lib=_library)
    torch.library.register_autograd(backward_op.default, _refuse_second_derivative, lib=_library)


_register(
    "pair_scores",
    "Tensor xq, Tensor xk, Tensor? tq, Tensor? tk, int heads",
    4,
    compute.scores_forward,
    compute.scores_backward,
    lambda xq, xk, tq, tk, heads, *_: xq.new_empty(xq.shape[0], heads, xq.shape[1], xk.shape[1]),
)
_register(
    "pair_values",
    "Tensor weights, Tensor x, Tensor table",
    3,
    compute.values_forward,
    compute.values_backward,
    lambda weights, x, table, *_: x.new_empty(x.shape[0], weights.shape[2], table.shape[2]),
)
