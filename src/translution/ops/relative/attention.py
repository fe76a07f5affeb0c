"""The path with no tables: on `csrc/attention.h` where that suits, and else on PyTorch's fused attention."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from translution.geometry import Pairs
from translution.ops import library, native
from translution.ops.kernel import bind
from translution.ops.relative.definition import Attended, Problem, join_heads, repeat_heads

_MOST_KEYS = 4096  # the kernel does not tile the keys, so past this they outgrow the cache
_FEWEST_QUERIES = 8  # for fewer, as in decoding, packing the keys costs more than it saves without a backward pass
_OPERANDS = ("q", "k", "v", "out", "q_grad", "k_grad", "v_grad")


def builds_mask(pairs: Pairs) -> bool:
    """Whether attention needs a queries × keys mask, and so blocks if the input is long."""
    masked = pairs.mask is not None or pairs.bias is not None
    return pairs.reach.limited or pairs.documents is not None or (pairs.reach.causal and masked)


def attend(problem: Problem) -> Attended:
    (pairs, heads, scale, q, k, v), dropout = problem[:6], problem.dropout
    by_hint = pairs.mask is None and pairs.bias is None and not builds_mask(pairs) and pairs.is_square
    allowed = None if by_hint else pairs.allowed(q.device)
    if allowed is None and pairs.bias is None:
        return Attended(join_heads(*unmasked(q, k, v, by_hint and pairs.reach.causal, scale, dropout, problem.backend)))
    some = None if pairs.mask is None or allowed is None else allowed.any(-1, keepdim=True)
    mask = allowed if allowed is None or some is None else allowed | ~some  # a query with no keys gets zeros
    if pairs.bias is not None:
        mask = pairs.bias.to(q.dtype) if mask is None else pairs.bias.to(q.dtype).masked_fill(~mask, -torch.inf)
    out = scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale, enable_gqa=bool(k.shape[1] != heads))
    return Attended(join_heads(out if some is None else out * some))


def _definition(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, dropout: float, _: str) -> tuple[Tensor]:
    """softmax(scale · q · kᵀ) · v on (batch, heads, tokens, head_dim). If causal, the queries are the keys."""
    grouped = bool(k.shape[1] != q.shape[1])
    return (scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=scale, enable_gqa=grouped),)


def _suits(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, dropout: float, backend: str) -> bool:
    batch, heads, queries, _ = q.shape
    if dropout or (queries < _FEWEST_QUERIES and not q.requires_grad) or k.shape[2] > _MOST_KEYS:
        return False
    wanted = torch.backends.cuda.flash_sdp_enabled()  # `sdpa_kernel` sets it, for the CPU too
    return wanted and batch * heads >= torch.get_num_threads() and native.takes(backend, native.FLOAT32, q, k, v)


def _forward(_: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, *__: Any) -> tuple[Tensor]:
    _run(causal, scale, q, repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1]), out := native.token_major(q))
    return (out,)


def _backward(_: Any, grads: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, *__: Any) -> Any:
    inputs = q, repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    _run(causal, scale, *inputs, *grads, *(found := [*map(native.token_major, inputs)]))
    return found if inputs[1] is k else [found[0], *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in found[1:])]


def _run(causal: bool, scale: float, *tensors: Tensor) -> None:
    q, k, v, *_ = held = [*map(native.last_contiguous, tensors)]
    call = library.struct("AttentionCall")(**dict(zip(_OPERANDS, map(native.view, held), strict=False)))
    (call.batch, call.heads, call.queries, call.head_dim), call.keys = q.shape, k.shape[2]
    call.threads, call.causal, call.scale = torch.get_num_threads(), causal, scale
    if not k.shape == v.shape == (call.batch, call.heads, call.keys, call.head_dim):
        raise ValueError(f"k and v must match q, of shape {tuple(q.shape)}, got {k.shape} and {v.shape}")
    native.check(library.kernels().attention(ctypes.byref(call)), q)


unmasked = bind(3, _forward, _backward, _definition, _suits)
