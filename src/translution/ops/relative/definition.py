"""The operator under every layer, written to be checked by eye. `backend="reference"` and ONNX run this very code.

A query, a key or a value has a dense part, as in ordinary attention, or a part that each pair of tokens multiplies by
its own row of a table, or both. For query i, key j and each head:

    s_ij = scale · (q_i · k_j  +  (xq_i · Tq[row]) · (xk_j · Tk[row]))
    a_ij = softmax_j(s_ij)
    out_i = Σ_j a_ij v_j   and   Σ_j a_ij (xv_j · Tv[row])
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.geometry import Pairs


class Operand(NamedTuple):
    """The queries, the keys or the values. Queries and keys have the same parts."""

    dense: Tensor | None = None  # (batch, heads, tokens, head_dim). Keys and values may have a head for each group.
    per_pair: Tensor | None = None  # (batch, tokens, width)


class Tables(NamedTuple):
    """Each is (rows, width, heads × head_dim). Where one is None, that operand's `per_pair` is used as it is."""

    heads: int
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None


class Problem(NamedTuple):
    """The arguments of `relative_attention`, as each of its paths takes them."""

    queries: Operand
    keys: Operand
    values: Operand
    tables: Tables | None  # None for plain attention
    pairs: Pairs
    scale: float
    dropout: float = 0.0
    backend: str = "auto"
    need_weights: bool = False


class Attended(NamedTuple):
    dense: Tensor | None  # the weighted sum of each part of the values, as (batch, queries, heads × head_dim)
    per_pair: Tensor | None = None
    weights: Tensor | None = None  # (batch, heads, queries, keys), after dropout, if they were asked for
    path: str = ""  # the one that ran


def attend(problem: Problem) -> Attended:
    queries, keys, values, tables, pairs, scale, dropout, *_ = problem
    device = next(part for part in queries if part is not None).device
    i, j, row, has_row = index_pairs(pairs, device)

    scores = 0 if pairs.bias is None else pairs.bias
    if queries.dense is not None and keys.dense is not None:
        scores = scores + scale * queries.dense @ repeat_heads(keys.dense, queries.dense.shape[1]).mT
    if tables is not None and queries.per_pair is not None and keys.per_pair is not None:
        q = pair_vectors(queries.per_pair, tables.q, i, row, tables.heads)
        k = pair_vectors(keys.per_pair, tables.k, j, row, tables.heads)
        scores = scores + scale * (q * k).sum(-1) * has_row
    assert isinstance(scores, Tensor)

    if (allowed := pairs.allowed(device)) is None:
        weights = scores.softmax(-1)
    else:  # a query with no keys gets zeros
        weights = scores.masked_fill(~allowed & allowed.any(-1, keepdim=True), -torch.inf).softmax(-1) * allowed
    weights = F.dropout(weights, dropout) if dropout else weights

    dense = per_pair = None
    if values.dense is not None:
        dense = join_heads(weights.to(values.dense.dtype) @ repeat_heads(values.dense, weights.shape[1]))
    if tables is not None and values.per_pair is not None:
        v = pair_vectors(values.per_pair, tables.v, j, row, tables.heads)
        per_pair = join_heads(((weights * has_row).to(v.dtype)[..., None, :] @ v).squeeze(-2))
    return Attended(dense, per_pair, weights)


def index_pairs(pairs: Pairs, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each (query, key): the query's index, the key's, their row, and whether the tables have a row for them."""
    i, j = torch.meshgrid([torch.arange(size, device=device) for size in pairs.region.shape], indexing="ij")
    return i, j, pairs.rows(device), pairs.geometry.attends(*pairs.region.tokens(device), pairs.region.grid)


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
    return x.view(batch, tokens, width // head_dim, head_dim).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
