"""The path for α on a CPU: between the primitives, `csrc/dense.h` does the dense scores, softmax and dense values.

The narrow scores become the weights where they lie, and so do their gradients.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from translution.ops import library, native
from translution.ops.kernel import Memo, are_real, bind
from translution.ops.pairs.definition import WEIGHTS, XQ
from translution.ops.relative import pairwise
from translution.ops.relative.definition import Attended, Problem, repeat_heads, split_heads

_FEWEST_QUERIES = 8  # for fewer, as in decoding, rearranging the keys costs more than it saves


def supports(problem: Problem) -> bool:
    q, tensors = problem.q, problem.tensors
    if q is None or problem.xq is None or problem.dropout or problem.need_weights or problem.pairs.bias is not None:
        return False
    if not are_real(*tensors) or q.shape[2] < _FEWEST_QUERIES:
        return False
    return q.shape[0] * q.shape[1] >= torch.get_num_threads() and native.takes_mixed(problem.backend, *tensors)


def attend(problem: Problem) -> Attended:
    (pairs, heads, scale), (q, k, v, xq, *others) = problem[:3], problem.tensors
    k, v, (queries, keys) = repeat_heads(k, heads), repeat_heads(v, heads), pairs.region.shape
    if [q.shape, k.shape, v.shape] != (shapes := [(len(xq), heads, n, q.shape[3]) for n in (queries, keys, keys)]):
        raise ValueError(f"q, k and v must have the shapes {shapes}, got {[q.shape, k.shape, v.shape]}")
    narrow = [None if x is None else pairwise.autocast(x).contiguous() for x in (xq, *others[:2])]
    narrow += [None if table is None else table.contiguous() for table in others[2:]]
    return Attended(*_attend(q, k, v, *narrow, Problem(pairs, heads, scale, backend="native")))


def _forward(memo: Memo | None, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    q, k, v, xq, xk, xv, tq, tk, tv, problem = arguments
    (batch, heads, queries, head_dim), where = q.shape, pairwise.where(problem)
    weights = pairwise.compute("scores_forward", (None, xq, xk, tq, tk), heads, where)[WEIGHTS]
    if (allowed := problem.pairs.allowed(q.device)) is not None:
        allowed = allowed.to("cpu", torch.bool).expand(*allowed.shape[:-1], k.shape[2]).contiguous().expand_as(weights)
    dense = v.new_empty(batch, queries, heads * head_dim)
    _run(problem.scale, q=q, k=k, v=v, weights=weights, out=split_heads(dense, head_dim), allowed=allowed)
    if memo:
        memo.kept.append(weights)
    values = weights, None, xv, None, tv
    return dense, None if xv is None else pairwise.compute("values_forward", values, heads, where)[XQ]


def _backward(memo: Memo, grads: tuple[Tensor, Tensor], *arguments: Any) -> tuple[Tensor | None, ...]:
    (q, k, v, xq, xk, xv, tq, tk, tv, problem), (weights,) = arguments, memo.kept
    values, at = (weights, grads[1], xv, None, tv), (problem.heads, pairwise.where(problem))
    found = [torch.zeros_like(weights), *[None] * 4] if xv is None else pairwise.compute("values_backward", values, *at)
    grad, _, xv_grad, _, tv_grad = found
    dense = {"q_grad": native.token_major(q), "k_grad": native.token_major(k), "v_grad": native.token_major(v)}
    out = grads[0].unflatten(2, (-1, q.shape[3])).transpose(1, 2)
    _run(problem.scale, q=q, k=k, v=v, weights=weights, weights_grad=grad, out=out, **dense)
    _, xq_grad, xk_grad, tq_grad, tk_grad = pairwise.compute("scores_backward", (grad, xq, xk, tq, tk), *at)
    return *dense.values(), xq_grad, xk_grad, xv_grad, tq_grad, tk_grad, tv_grad


def _run(scale: float, **tensors: Tensor | None) -> None:
    held = {name: native.last_contiguous(x) for name, x in tensors.items() if x is not None}
    call = library.struct("DenseCall")(**{name: native.view(x) for name, x in held.items()})
    call.batch, call.heads, call.queries, call.keys = held["weights"].shape
    call.head_dim, call.threads, call.scale = held["q"].shape[3], torch.get_num_threads(), scale
    native.check(library.kernels().dense(ctypes.byref(call)), held["q"])


_attend = bind(9, _forward, _backward, lambda *given: pairwise.attend(Problem(*given[9][:3], *given[:9]))[:2])
