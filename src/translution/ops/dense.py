"""α's dense branch and softmax in one native call. Wherever this cannot run, plain PyTorch does the same."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from translution.ops import native
from translution.ops.fused import can_run, last_contiguous

_VIEWS = ("q", "k", "v", "weights", "pairs_in", "out", "allowed", "bias_grad", "q_grad", "k_grad", "v_grad")
_FEWEST_QUERIES = 8  # for fewer, as in decoding, rearranging the keys costs more than it saves


class View(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3)]


class _Call(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("batch", "heads", "queries", "keys", "head_dim", "threads")),
        ("scale", ctypes.c_double),
        *((name, View) for name in _VIEWS),
    ]


def takes(backend: str, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `attend` can run on these, and is likely to pay."""
    if not can_run(backend, q, k, v):
        return False
    batch, heads, queries, _ = q.shape
    return queries >= _FEWEST_QUERIES and batch * heads >= torch.get_num_threads()


def attend(
    bias: Tensor, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """`weights = softmax(bias + scale · q · kᵀ)` over the allowed pairs, and `weights · v`. Ask `takes` first.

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
    held = {name: last_contiguous(x) for name, x in tensors.items() if x is not None}
    views = {name: View(x.data_ptr(), x.stride()[:3]) for name, x in held.items()}
    call = _Call(*held["weights"].shape, held["q"].shape[3], torch.get_num_threads(), scale, **views)
    native.check(native.kernels().dense(ctypes.byref(call)), held["q"])


def token_major(like: Tensor) -> Tensor:
    """A new (batch, heads, tokens, head_dim) tensor whose heads can be joined without a copy."""
    _, heads, tokens, head_dim = like.shape
    return like.new_empty_strided(like.shape, (tokens * heads * head_dim, head_dim, heads * head_dim, 1))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, bias: Tensor, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        weights, out = bias.new_empty(bias.shape), token_major(q)
        _run(scale, q=q, k=k, v=v, weights=weights, pairs_in=bias, out=out, allowed=allowed)
        ctx.save_for_backward(q, k, v, weights)
        ctx.scale = scale
        return weights, out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights_grad: Tensor, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights = ctx.saved_tensors
        grads = torch.empty_like(weights), token_major(q), token_major(k), token_major(v)
        named = dict(zip(_VIEWS[-4:], grads, strict=True))
        _run(ctx.scale, q=q, k=k, v=v, weights=weights, pairs_in=weights_grad, out=out_grad, **named)
        return *grads, None, None
