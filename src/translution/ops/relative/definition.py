"""The operator under every layer, written to be checked by eye. `backend="reference"` and ONNX run this very code.

A query, a key or a value has a dense part, as in ordinary attention, or a part that each pair of tokens multiplies by
its own row of a table, or both. For query i, key j and each head:

    s_ij = scale · (q_i · k_j  +  (xq_i · tq[row]) · (xk_j · tk[row]))
    a_ij = softmax_j(s_ij)
    out_i = Σ_j a_ij v_j   and   Σ_j a_ij (xv_j · tv[row])
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.geometry import Pairs


class Problem(NamedTuple):
    """Queries and keys have the same parts. Where a table is None, that per-pair part is used as it is."""

    pairs: Pairs
    heads: int
    scale: float
    q: Any = None  # the dense parts: (batch, heads, tokens, head_dim). Keys and values may have a head for each group.
    k: Any = None
    v: Any = None
    xq: Any = None  # the per-pair parts: (batch, tokens, width)
    xk: Any = None
    xv: Any = None
    tq: Tensor | None = None  # (rows, width, heads × head_dim)
    tk: Tensor | None = None
    tv: Tensor | None = None
    dropout: float = 0.0
    backend: str = "auto"
    need_weights: bool = False

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.q, self.k, self.v, self.xq, self.xk, self.xv, self.tq, self.tk, self.tv

    @property
    def has_tables(self) -> bool:
        return self.tq is not None or self.tk is not None or self.tv is not None


class Attended(NamedTuple):
    dense: Any  # the weighted sum of each part of the values, as (batch, queries, heads × head_dim), or None
    per_pair: Any = None
    weights: Any = None  # (batch, heads, queries, keys), after dropout, at least if they were asked for


def attend(problem: Problem) -> Attended:
    (pairs, heads, scale), (q, k, v, xq, xk, xv, tq, tk, tv) = problem[:3], problem.tensors
    device = (xq if q is None else q).device
    i, j = torch.meshgrid([torch.arange(size, device=device) for size in pairs.region.shape], indexing="ij")
    row, has_row = pairs.rows(device), pairs.geometry.attends(*pairs.region.tokens(device), pairs.region.grid)

    scores: Any = 0 if pairs.bias is None else pairs.bias
    if q is not None:
        scores = scores + scale * q @ repeat_heads(k, heads).mT
    if xq is not None:
        dots = (pair_vectors(xq, tq, i, row, heads) * pair_vectors(xk, tk, j, row, heads)).sum(-1)
        scores = scores + scale * dots * has_row

    if (allowed := pairs.allowed(device)) is None:
        weights = scores.softmax(-1)
    else:  # a query with no keys gets zeros
        weights = scores.masked_fill(~allowed & allowed.any(-1, keepdim=True), -torch.inf).softmax(-1) * allowed
    weights = F.dropout(weights, problem.dropout) if problem.dropout else weights

    dense, per_pair = None if v is None else join_heads(weights.to(v.dtype) @ repeat_heads(v, heads)), None
    if xv is not None:
        vectors = pair_vectors(xv, tv, j, row, heads)
        per_pair = join_heads(((weights * has_row).to(vectors.dtype)[..., None, :] @ vectors).squeeze(-2))
    return Attended(dense, per_pair, weights)


def pair_vectors(x: Tensor, table: Tensor | None, token: Tensor, row: Tensor, heads: int) -> Tensor:
    """`x[token] · table[row]` as (batch, heads, queries, keys, head_dim). Each token meets each row, and pairs pick."""
    vectors = x[:, token] if table is None else torch.einsum("bti,rio->btro", x, table)[:, token, row]
    return vectors.unflatten(3, (heads, vectors.shape[3] // heads)).permute(0, 3, 1, 2, 4)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Gives each of `heads` its group's keys or values."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """(batch, tokens, heads × head_dim) as (batch, heads, tokens, head_dim)."""
    batch, tokens, width = x.shape
    if tokens == 1:  # in decoding, each call costs more than its arithmetic
        return x.view(batch, width // head_dim, 1, head_dim)
    return x.view(batch, tokens, width // head_dim, head_dim).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, head_dim = x.shape
    return (x if tokens == 1 else x.transpose(1, 2)).reshape(batch, tokens, heads * head_dim)
