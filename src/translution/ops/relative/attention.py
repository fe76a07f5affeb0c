"""The path with no tables: on the native kernel where that suits, and else on PyTorch's fused attention."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from translution.geometry import Pairs
from translution.ops import library, native
from translution.ops.fused import can_run, run_kernel
from translution.ops.relative.blockwise import in_blocks
from translution.ops.relative.definition import Attended, Problem, join_heads, repeat_heads

_MOST_KEYS = 4096  # the kernel does not tile the keys, so past this they outgrow the cache
_FEWEST_QUERIES = 8  # for fewer, as in decoding, packing the keys costs more than it saves without a backward pass
_OPERANDS = ("q", "k", "v", "out", "q_grad", "k_grad", "v_grad")


def builds_mask(pairs: Pairs) -> bool:
    """Whether attention needs a queries × keys mask, and so blocks if the input is long."""
    return pairs.reach.limited or (pairs.reach.causal and not (pairs.mask is None and pairs.bias is None))


def attend(problem: Problem) -> Attended:
    return in_blocks(attend_block, problem) if builds_mask(problem.pairs) else attend_block(problem)


def attend_block(problem: Problem) -> Attended:
    (q, _), (k, _), (v, _), _, pairs, scale, dropout, backend, _ = problem
    assert q is not None and k is not None and v is not None
    by_hint = pairs.mask is None and pairs.bias is None and not pairs.reach.limited and pairs.is_square
    allowed = None if by_hint else pairs.allowed(q.device)
    if allowed is None and pairs.bias is None:
        causal = by_hint and pairs.reach.causal
        return Attended(join_heads(unmasked(q, k, v, causal=causal, scale=scale, dropout=dropout, backend=backend)))
    some = None if pairs.mask is None or allowed is None else allowed.any(-1, keepdim=True)
    mask = allowed if allowed is None or some is None else allowed | ~some  # a query with no keys gets zeros
    if pairs.bias is not None:
        mask = pairs.bias.to(q.dtype) if mask is None else pairs.bias.to(q.dtype).masked_fill(~mask, -torch.inf)
    out = scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale, enable_gqa=k.shape[1] != q.shape[1])
    return Attended(join_heads(out if some is None else out * some))


def unmasked(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float, dropout: float, backend: str) -> Tensor:
    """softmax(scale · q · kᵀ) · v on (batch, heads, tokens, head_dim). If causal, the queries are the keys."""
    heads = q.shape[1]
    if not dropout and not torch.compiler.is_compiling() and _kernel_suits(q, k) and can_run(backend, q, k, v):
        return run_kernel(_Attention(causal, scale), q, repeat_heads(k, heads), repeat_heads(v, heads))[0]
    grouped = bool(k.shape[1] != heads)
    return scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=scale, enable_gqa=grouped)


def _kernel_suits(q: Tensor, k: Tensor) -> bool:
    batch, heads, queries, _ = q.shape
    return (
        (queries >= _FEWEST_QUERIES or q.requires_grad)
        and k.shape[2] <= _MOST_KEYS
        and batch * heads >= torch.get_num_threads()
        and torch.backends.cuda.flash_sdp_enabled()  # `sdpa_kernel` sets it, for the CPU too
    )


class _Attention(NamedTuple):
    causal: bool
    scale: float

    def stock(self, *qkv: Tensor) -> tuple[Tensor]:
        q, k, v = qkv
        return (scaled_dot_product_attention(q, k, v, is_causal=self.causal, scale=self.scale),)

    def forward(self, *qkv: Tensor) -> tuple[Tensor]:
        out = native.token_major(qkv[0])
        self._run(*qkv, out)
        return (out,)

    def backward(self, grads: tuple[Tensor, ...], *qkv: Tensor) -> tuple[Tensor, ...]:
        found = tuple(map(native.token_major, qkv))
        self._run(*qkv, *grads, *found)
        return found

    def _run(self, *tensors: Tensor) -> None:
        q, k, v, *_ = held = [*map(native.last_contiguous, tensors)]
        call = library.struct("AttentionCall")(**dict(zip(_OPERANDS, map(native.view, held), strict=False)))
        (call.batch, call.heads, call.queries, call.head_dim), call.keys = q.shape, k.shape[2]
        call.threads, call.causal, call.scale = torch.get_num_threads(), self.causal, self.scale
        if not k.shape == v.shape == (call.batch, call.heads, call.keys, call.head_dim):
            raise ValueError(f"k and v must match q, of shape {tuple(q.shape)}, got {k.shape} and {v.shape}")
        native.check(library.kernels().attention(ctypes.byref(call)), q)
