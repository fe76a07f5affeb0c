"""The path for α on a CPU: one node of autograd, whose dense scores, softmax and dense values are one native call.

The narrow scores become the weights where they lie, and so do their gradients.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from translution.ops import library, native
from translution.ops.autograd import refuse_second_derivative
from translution.ops.fused import can_run
from translution.ops.pairs import compute
from translution.ops.pairs.planning import locate
from translution.ops.relative.definition import Attended, Problem, repeat_heads, split_heads

_FEWEST_QUERIES = 8  # for fewer, as in decoding, rearranging the keys costs more than it saves


def supports(problem: Problem) -> bool:
    (q, xq), (k, _), (v, _) = problem[:3]
    if q is None or xq is None or k is None or v is None or problem.tables is None:
        return False
    if problem.dropout or problem.need_weights or problem.pairs.bias is not None or torch.is_autocast_enabled("cpu"):
        return False
    return (
        can_run(problem.backend, q, k, v, xq, *[table for table in problem.tables[1:] if table is not None])
        and q.shape[2] >= _FEWEST_QUERIES
        and q.shape[0] * q.shape[1] >= torch.get_num_threads()
    )


def attend(problem: Problem) -> Attended:
    (q, xq), (k, xk), (v, xv), tables, pairs = problem[:5]
    assert q is not None and k is not None and v is not None and tables is not None
    (batch, heads, _, head_dim), (queries, keys) = q.shape, pairs.region.shape
    k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    shapes = [(batch, tables.heads, tokens, head_dim) for tokens in (queries, keys, keys)]
    if [q.shape, k.shape, v.shape] != shapes or xq is None or xq.shape[0] != batch:
        raise ValueError(f"q, k and v must have the shapes {shapes}, got {[q.shape, k.shape, v.shape]}")
    if (allowed := pairs.allowed(q.device)) is not None:
        allowed = allowed.to("cpu", torch.bool).expand(*allowed.shape[:-1], keys).contiguous()
        allowed = allowed.expand(batch, heads, queries, keys)
    where = *locate(pairs.geometry, pairs.region), "native"
    return Attended(*_Attend.apply(q, k, v, xq, xk, tables.q, tables.k, xv, tables.v, (allowed, problem.scale, where)))


def _run(scale: float, **tensors: Tensor | None) -> None:
    held = {name: native.last_contiguous(x) for name, x in tensors.items() if x is not None}
    call = library.struct("DenseCall")(**{name: native.view(x) for name, x in held.items()})
    call.batch, call.heads, call.queries, call.keys = held["weights"].shape
    call.head_dim, call.threads, call.scale = held["q"].shape[3], torch.get_num_threads(), scale
    native.check(library.kernels().dense(ctypes.byref(call)), held["q"])


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        q, k, v, xq, xk, tq, tk, xv, tv, (allowed, ctx.scale, ctx.where) = inputs
        batch, heads, queries, head_dim = q.shape
        xq, xk, xv = xq.contiguous(), xk.contiguous(), None if tv is None or xv is None else xv.contiguous()
        weights = compute.scores_forward(xq, xk, tq, tk, heads, *ctx.where)
        dense = q.new_empty(batch, queries, heads * head_dim)
        _run(ctx.scale, q=q, k=k, v=v, weights=weights, out=split_heads(dense, head_dim), allowed=allowed)
        ctx.save_for_backward(q, k, v, xq, xk, tq, tk, xv, tv, weights)
        return dense, None if xv is None else compute.values_forward(weights, xv, tv, *ctx.where)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        q, k, v, xq, xk, tq, tk, xv, tv, weights = saved = ctx.saved_tensors
        with torch.no_grad():
            grad, xv_grad, tv_grad = (
                (torch.zeros_like(weights), None, None)
                if xv is None
                else compute.values_backward(grads[1], weights, xv, tv, *ctx.where)
            )
            dense = {"q_grad": native.token_major(q), "k_grad": native.token_major(k), "v_grad": native.token_major(v)}
            out = grads[0].unflatten(2, (-1, q.shape[3])).transpose(1, 2)
            _run(ctx.scale, q=q, k=k, v=v, weights=weights, weights_grad=grad, out=out, **dense)
            narrow = iter(compute.scores_backward(grad, xq, xk, tq, tk, q.shape[1], *ctx.where))
        found = *dense.values(), *(None if x is None else next(narrow) for x in (xq, xk, tq, tk)), xv_grad, tv_grad
        return *refuse_second_derivative(found, *saved, *grads), None
