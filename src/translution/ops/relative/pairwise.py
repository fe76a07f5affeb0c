"""The general path: a score for every pair from one primitive, stock PyTorch's softmax, and values from the other.

A primitive takes its geometry as text and its region as integers, and looks its plan up inside. So `torch.compile` and
`torch.export` see one opaque call whose sizes may be symbolic.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.hooks import when_imported
from translution.ops import dispatch
from translution.ops.kernel import KernelError, Memo, Op, bind, warn_of_failed_build
from translution.ops.pairs import far_rows, native, portable, triton
from translution.ops.pairs.definition import WEIGHTS, XK, XQ, Form, weights_dtype
from translution.ops.pairs.planning import locate, plan_for
from translution.ops.relative.definition import Attended, Problem, join_heads

WHERE = "str geometry, SymInt[] window, str backend"  # an op's last arguments


def attend(problem: Problem) -> Attended:
    return weigh_values(problem, softmax(problem, scores(problem)))


def scores(problem: Problem) -> Tensor:
    """The scaled scores, without the bias, as a new (batch, heads, queries, keys) tensor."""
    total: Any = None
    if problem.xk is not None:
        xq, xk = autocast(problem.xq * problem.scale), autocast(problem.xk)
        total = pair_scores(xq, xk, problem.tq, problem.tk, problem.heads, *where(problem))
    if problem.q is not None:
        dense = _grouped_product(problem.q * problem.scale, problem.k.mT)
        total = dense if total is None else total.add_(dense) if total.dtype == dense.dtype else total + dense
    return total


def softmax(problem: Problem, scores: Tensor) -> Tensor:
    """Over the allowed keys, with zeros for a query that has none. It overwrites `scores`."""
    pairs = problem.pairs
    scores = scores if pairs.bias is None else scores + pairs.bias
    if (allowed := pairs.allowed(scores.device)) is None:
        return scores.softmax(-1)
    some = None if pairs.mask is None else allowed.any(-1, keepdim=True)
    blocked = ~allowed if some is None else ~allowed & some
    # Unlike masked_fill, adding costs nothing in the backward pass.
    weights = scores.add_(torch.where(blocked, -torch.inf, 0.0).to(scores.dtype)).softmax(-1)
    return weights if some is None else weights * some


def weigh_values(problem: Problem, weights: Tensor) -> Attended:
    """Dropout, then the weighted sums of both parts of the values."""
    v, xv = problem.v, problem.xv
    weights, per_pair = F.dropout(weights, problem.dropout) if problem.dropout else weights, None
    if xv is not None:
        xv = autocast(xv)
        per_pair = pair_values(weights.to(weights_dtype(xv.dtype, xv.device)), xv, problem.tv, *where(problem))
    if v is None:
        return Attended(None, per_pair, weights.to(xv.dtype) if problem.need_weights else None)
    return Attended(join_heads(_grouped_product(weights := weights.to(v.dtype), v)), per_pair, weights)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` per head, where each of `b`'s heads serves a group of `a`'s. It does not repeat `b`."""
    batch, heads, rows, width = a.shape
    if b.shape[1] == heads:
        return a @ b
    return (a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, width) @ b).view(batch, heads, rows, b.shape[3])


def where(problem: Problem) -> tuple[str, list[int], str]:
    return *locate(problem.pairs.geometry, problem.pairs.region), problem.backend


def autocast(x: Tensor) -> Tensor:
    """Casts an activation as a matrix product would. Tables stay as they are: a cast copy of them would be huge."""
    kind = x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return x
    return x.to(torch.get_autocast_dtype(kind))


def compute(job: str, operands: Sequence[Any], heads: int, where: Sequence[Any], memo: Memo | None = None) -> list[Any]:
    """A job of `pairs/definition.py`: checks the operands, plans, runs the backend, and adds the far rows."""
    (geometry, region, name), xk = where, operands[XK]
    plan = plan_for(operands, heads, geometry, region)
    form = Form(job, plan, heads, [None if x is None else x.resolve_neg().contiguous() for x in operands])
    backend, kind = dispatch.resolve(name, xk.device, xk.dtype), xk.device.type
    with torch.autocast(kind, enabled=False) if kind != "meta" and torch.is_autocast_enabled(kind) else nullcontext():
        if not len(plan.runs) or not len(xk):
            grads: list[Any] = [xk.new_zeros(form.shape(place)) if place in form.wanted else None for place in range(5)]
        elif backend == "native":
            if memo and job == "scores_forward" and any(memo.needed):
                memo.kept.extend(native.room_to_keep(form))
            grads = native.run(form, memo.kept if memo else None)
        else:
            weights, *others = form.operands
            narrow = form._replace(operands=[None if weights is None else weights.to(xk.dtype), *others])
            grads = _run_triton(narrow, name) if backend == "triton" else portable.run(narrow)
        for place in form.wanted:
            if grads[place].dtype != (dtype := form.dtype(place)):
                grads[place] = grads[place].to(dtype)
        if plan.far and len(xk):
            far_rows.add(form, grads)
    return grads


def _run_triton(form: Form, name: str) -> list[Any]:
    """Each width has its own builds, so one may fail after the check at first use has passed."""
    try:
        return triton.run(form)
    except KernelError as error:
        if name != "auto":
            raise RuntimeError(f"backend='triton' cannot run: {error}") from error
        warn_of_failed_build(error)
    return portable.run(form)


def _scores(memo: Memo | None, xq: Tensor, xk: Tensor, tq: Any, tk: Any, heads: int, *where: Any) -> Tensor:
    return compute("scores_forward", (None, xq, xk, tq, tk), heads, where, memo)[WEIGHTS]


def _scores_backward(memo: Memo | None, grads: Sequence[Tensor], *arguments: Any) -> list[Any]:
    return compute("scores_backward", (*grads, *arguments[:4]), arguments[4], arguments[5:], memo)[XQ:]


def _values(_: Memo | None, weights: Tensor, x: Tensor, table: Tensor, *where: Any) -> Tensor:
    return compute("values_forward", (weights, None, x, None, table), weights.shape[1], where)[XQ]


def _values_backward(_: Any, grads: Sequence[Tensor], weights: Tensor, x: Tensor, table: Tensor, *where: Any) -> Any:
    return compute("values_backward", (weights, *grads, x, None, table), weights.shape[1], where)[WEIGHTS::2]


_SCORES = Op(
    "pair_scores",
    f"Tensor xq, Tensor xk, Tensor? tq, Tensor? tk, int heads, {WHERE}",
    lambda xq, xk, tq, tk, heads, *_: xq.new_empty(
        xq.shape[0], heads, xq.shape[1], xk.shape[1], dtype=weights_dtype(xk.dtype, xk.device)
    ),
)
_VALUES = Op(
    "pair_values",
    f"Tensor weights, Tensor x, Tensor table, {WHERE}",
    lambda weights, x, table, *_: x.new_empty(x.shape[0], weights.shape[2], table.shape[2]),
)
pair_scores = bind(4, _scores, _scores_backward, _SCORES)  # (xq_i · tq[row]) · (xk_j · tk[row]), or 0 with no row
pair_values = bind(3, _values, _values_backward, _VALUES)  # Σ_j weights_ij (x_j · table[row])
when_imported("torch.utils.flop_counter", lambda: import_module("translution.ops.pairs.flops"))
