"""The path for α on a CPU: the dense part's scores, the softmax and the dense values in one native call."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from translution.ops import native, pairwise
from translution.ops.definition import Attended, Problem, join_heads, repeat_heads
from translution.ops.fused import can_run

_FEWEST_QUERIES = 8  # for fewer, as in decoding, rearranging the keys costs more than it saves


def supports(problem: Problem) -> bool:
    (q, xq), (k, _), (v, _) = problem[:3]
    if q is None or xq is None or k is None or v is None or problem.dropout or problem.pairs.bias is not None:
        return False
    return (
        can_run(problem.backend, q, k, v, xq)
        and q.shape[2] >= _FEWEST_QUERIES
        and q.shape[0] * q.shape[1] >= torch.get_num_threads()
    )


def attend(problem: Problem) -> Attended:
    (q, _), (k, _), (v, _), bias = *problem[:3], pairwise.per_pair_scores(problem)
    assert q is not None and k is not None and v is not None and bias is not None
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    weights, dense = biased_attention(bias.float(), q, k, v, problem.pairs.allowed(q.device), problem.scale)
    return Attended(join_heads(dense), pairwise.per_pair_values(problem, weights), weights)


def biased_attention(
    bias: Tensor, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """`weights = softmax(bias + scale · q · kᵀ)` over the allowed pairs, and `weights · v`.

    `q`, `k` and `v` are (batch, heads, tokens, head_dim). A query with no allowed key gets zeros.
    """
    batch, heads, queries, keys = bias.shape
    shapes = [(batch, heads, tokens, q.shape[-1]) for tokens in (queries, keys, keys)]
    if [x.shape for x in (q, k, v)] != shapes or not all(
        x.is_cpu and x.dtype == torch.float32 for x in (bias, q, k, v)
    ):
        raise ValueError(
            f"q, k and v must be float32 on the CPU, of shapes {shapes}, got {[x.shape for x in (q, k, v)]}"
        )
    if allowed is not None:
        allowed = allowed.to("cpu", torch.bool).expand(*allowed.shape[:-1], keys).contiguous().expand(bias.shape)
    return _Attend.apply(bias, q, k, v, allowed, scale)  # type: ignore[no-any-return]


def _run(scale: float, **tensors: Tensor | None) -> None:
    held = {name: native.last_contiguous(x) for name, x in tensors.items() if x is not None}
    call = native.struct("DenseCall")(**{name: native.view(x) for name, x in held.items()})
    call.batch, call.heads, call.queries, call.keys = held["weights"].shape
    call.head_dim, call.threads, call.scale = held["q"].shape[3], torch.get_num_threads(), scale
    native.check(native.kernels().dense(ctypes.byref(call)), held["q"])


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, bias: Tensor, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        weights, out = bias.new_empty(bias.shape), native.token_major(q)
        _run(scale, q=q, k=k, v=v, weights=weights, pairs_in=bias, out=out, allowed=allowed)
        ctx.save_for_backward(q, k, v, weights)
        ctx.scale = scale
        return weights, out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights_grad: Tensor, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights = ctx.saved_tensors
        grads = torch.empty_like(weights), *map(native.token_major, (q, k, v))
        named = dict(zip(("bias_grad", "q_grad", "k_grad", "v_grad"), grads, strict=True))
        _run(ctx.scale, q=q, k=k, v=v, weights=weights, pairs_in=weights_grad, out=out_grad, **named)
        return *grads, None, None
