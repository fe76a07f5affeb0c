"""Attention with no mask: on the native kernel where that suits, and else on PyTorch's."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from translution.ops import native
from translution.ops.dense import View, token_major
from translution.ops.fused import can_run, last_contiguous, run_kernel

_MOST_KEYS = 4096  # the kernel does not tile the keys, so past this they outgrow the cache
_FEWEST_QUERIES = 8  # for fewer, as in decoding, packing the keys costs more than it saves without a backward pass


class _Call(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("batch", "heads", "queries", "keys", "head_dim", "threads", "causal")),
        *((name, View) for name in ("q", "k", "v", "out", "q_grad", "k_grad", "v_grad")),
    ]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, backend: str) -> Tensor:
    """softmax(q · kᵀ / √head_dim) · v on (batch, heads, tokens, head_dim). If causal, the queries are the keys."""
    if not dropout and not torch.compiler.is_compiling() and _kernel_suits(q, k) and can_run(backend, q, k, v):
        return run_kernel(_Attention(causal), q, k, v)[0]
    return scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)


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

    def stock(self, *qkv: Tensor) -> tuple[Tensor]:
        q, k, v = qkv
        return (scaled_dot_product_attention(q, k, v, is_causal=self.causal),)

    def forward(self, *qkv: Tensor) -> tuple[Tensor]:
        out = token_major(qkv[0])
        self._run(*qkv, out)
        return (out,)

    def backward(self, grads: tuple[Tensor, ...], *qkv: Tensor) -> tuple[Tensor, ...]:
        found = tuple(map(token_major, qkv))
        self._run(*qkv, *grads, *found)
        return found

    def _run(self, *tensors: Tensor) -> None:
        q, k, v, *_ = held = [*map(last_contiguous, tensors)]
        batch, heads, queries, head_dim = q.shape
        if not k.shape == v.shape == (batch, heads, k.shape[2], head_dim):
            raise ValueError(f"k and v must match q, of shape {tuple(q.shape)}, got {k.shape} and {v.shape}")
        sizes = batch, heads, queries, k.shape[2], head_dim, torch.get_num_threads(), self.causal
        call = _Call(*sizes, *(View(x.data_ptr(), x.stride()[:3]) for x in held))
        native.check(native.kernels().attention(ctypes.byref(call)), q)
