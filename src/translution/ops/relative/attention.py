"""The path with no tables: on `csrc/attention.h` where that suits, and else on PyTorch's fused attention."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from translution.geometry import Pairs
from translution.ops import library, native
from translution.ops.kernel import Memo, are_real, bind
from translution.ops.relative.definition import Attended, Problem, join_heads, repeat_heads

_FEWEST_QUERIES = 8  # for fewer, as in decoding, packing the keys costs more than it saves without a backward pass
_MOST_KEYS = 16384  # that every panel of queries reads. Past this they outgrow the last cache.
_OPERANDS = ("q", "k", "v", "out", "out_grad", "q_grad", "k_grad", "v_grad")


def builds_mask(pairs: Pairs) -> bool:
    """Whether PyTorch's attention needs a queries × keys mask, and so blocks if the input is long."""
    masked = pairs.mask is not None or pairs.bias is not None
    return pairs.reach.limited or pairs.documents is not None or (pairs.reach.causal and masked)


def has_kernel(problem: Problem) -> bool:
    return are_real(*problem.tensors[:3]) and _suits(*_arguments(problem))


def attend(problem: Problem) -> Attended:
    return Attended(join_heads(*by_head(*_arguments(problem))))


def _arguments(problem: Problem) -> tuple[Any, ...]:
    return problem.q, problem.k, problem.v, problem.pairs, problem.scale, problem.dropout, problem.backend


def _definition(q: Tensor, k: Tensor, v: Tensor, pairs: Pairs, scale: float, dropout: float, _: str) -> tuple[Tensor]:
    """softmax(scale · q · kᵀ) · v on (batch, heads, tokens, head_dim)."""
    by_hint = pairs.mask is None and pairs.bias is None and not builds_mask(pairs) and pairs.is_square
    allowed = None if by_hint else pairs.allowed(q.device)
    some = None if pairs.mask is None or allowed is None else allowed.any(-1, keepdim=True)
    mask = allowed if allowed is None or some is None else allowed | ~some  # a query with no keys gets zeros
    if pairs.bias is not None:
        mask = pairs.bias.to(q.dtype) if mask is None else pairs.bias.to(q.dtype).masked_fill(~mask, -torch.inf)
    causal, grouped = bool(by_hint and pairs.reach.causal), bool(k.shape[1] != q.shape[1])
    out = scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)
    return (out if some is None else out * some,)


def _suits(q: Tensor, k: Tensor, v: Tensor, pairs: Pairs, scale: float, dropout: float, backend: str) -> bool:
    if dropout or (q.shape[2] < _FEWEST_QUERIES and not q.requires_grad) or pairs.bias is not None:
        return False
    reach, region, mask = pairs.reach, pairs.region, pairs.mask
    if mask is not None and not (mask.shape[1:] == (1, 1, k.shape[2]) and mask.dtype == torch.bool and mask.is_cpu):
        return False
    if reach.limited and (len(reach.axes) > 1 or reach.class_token or reach.axes[0].sharing == "wrap"):
        return False
    if reach.limited or pairs.documents is not None:
        fits = pairs.is_square
    else:
        sees_all = not reach.causal or region.keys[-1][1] <= region.queries[0] + 1
        fits = k.shape[2] <= _MOST_KEYS and (sees_all or pairs.is_square)
    wanted = torch.backends.cuda.flash_sdp_enabled()  # `sdpa_kernel` sets it, for the CPU too
    return fits and wanted and native.takes_mixed(backend, q, k, v)


def _forward(memo: Memo | None, q: Tensor, k: Tensor, v: Tensor, pairs: Pairs, scale: float, *_: Any) -> tuple[Tensor]:
    (batch, heads, queries), out = q.shape[:3], native.token_major(q)
    softmax = q.new_empty(batch, heads, 2, queries, dtype=torch.float32) if memo else None
    _run(pairs, scale, softmax, q, repeat_heads(k, heads), repeat_heads(v, heads), out)
    if memo:
        memo.kept.extend([out, softmax])
    return (out,)


def _backward(memo: Memo, grads: Any, q: Tensor, k: Tensor, v: Tensor, pairs: Pairs, scale: float, *_: Any) -> Any:
    inputs, (out, softmax) = (q, repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])), memo.kept
    _run(pairs, scale, softmax.contiguous(), *inputs, out, *grads, *(found := [*map(native.token_major, inputs)]))
    return found if inputs[1] is k else [found[0], *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in found[1:])]


def _run(pairs: Pairs, scale: float, softmax: Tensor | None, *tensors: Tensor) -> None:
    q, k, v, *_ = held = [*map(native.last_contiguous, tensors)]
    call = library.struct("AttentionCall")(**dict(zip(_OPERANDS, map(native.view, held), strict=False)))
    (call.batch, call.heads, call.queries, call.head_dim), call.keys = q.shape, k.shape[2]
    if not k.shape == v.shape == (call.batch, call.heads, call.keys, call.head_dim):
        raise ValueError(f"k and v must match q, of shape {tuple(q.shape)}, got {k.shape} and {v.shape}")
    call.behind = call.ahead = max(call.queries, call.keys)
    if (distance := pairs.reach.axes[0].max_distance) is not None:
        call.behind = call.ahead = min(distance, call.keys)
    if pairs.reach.causal and pairs.is_square:
        call.ahead = 0
    documents, present = (
        None if x is None else x.expand(call.batch, call.keys).contiguous()
        for x in (
            None if pairs.documents is None else pairs.documents[:, slice(*pairs.region.queries)],
            None if pairs.mask is None else pairs.mask[:, 0, 0],
        )
    )
    call.documents, call.present, call.softmax = map(native.address, (documents, present, softmax))
    call.threads, call.scale = native.threads_for(q.numel() + k.numel()), scale
    native.check(library.kernels().attention(ctypes.byref(call)), q)


by_head = bind(3, _forward, _backward, _definition, _suits)
