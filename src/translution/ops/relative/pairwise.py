"""The general path: a score for every pair from the primitives, then stock PyTorch's softmax."""

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops.pairs.primitives import pair_scores, pair_values
from translution.ops.relative import kept
from translution.ops.relative.definition import Attended, Problem, join_heads


def attend(problem: Problem) -> Attended:
    return weigh_values(problem, softmax(problem, scores(problem)))


def scores(problem: Problem) -> Tensor:
    """The scaled scores, without the bias, as a new (batch, heads, queries, keys) tensor."""
    total, q, k = per_pair_scores(problem), problem.queries.dense, problem.keys.dense
    if q is not None and k is not None:
        dense = _grouped_product(q * problem.scale, k.mT)
        total = dense if total is None else total.add_(dense) if total.dtype == dense.dtype else total + dense
    assert total is not None
    return total


def per_pair_scores(problem: Problem) -> Tensor | None:
    xq, xk, tables, pairs = problem.queries.per_pair, problem.keys.per_pair, problem.tables, problem.pairs
    if xq is None or xk is None or tables is None:
        return None
    xq = xq * problem.scale
    if (found := kept.scores(xq, xk, tables, pairs, problem.backend)) is not None:
        return found
    return pair_scores(xq, xk, tables.q, tables.k, tables.heads, pairs.geometry, pairs.region, problem.backend)


def softmax(problem: Problem, scores: Tensor) -> Tensor:
    """Over the allowed keys, with zeros for a query that has none. It overwrites `scores`."""
    pairs = problem.pairs
    scores = scores if pairs.bias is None else scores + pairs.bias
    if (allowed := pairs.allowed(scores.device)) is None:
        return scores.softmax(-1)
    some = None if pairs.mask is None else allowed.any(-1, keepdim=True)
    blocked = ~allowed if some is None else ~allowed & some
    # Unlike masked_fill, adding costs nothing in the backward pass.
    weights = scores.add_(torch.where(blocked, -torch.inf, 0.0).to(scores.dtype)).softmax(-1)
    return weights if some is None else weights * some


def weigh_values(problem: Problem, weights: Tensor) -> Attended:
    """Dropout, then the weighted sums of both parts of the values."""
    v = problem.values.dense
    weights = weights if v is None else weights.to(v.dtype)
    weights = F.dropout(weights, problem.dropout) if problem.dropout else weights
    dense = None if v is None else join_heads(_grouped_product(weights, v))
    return Attended(dense, per_pair_values(problem, weights), weights)


def per_pair_values(problem: Problem, weights: Tensor) -> Tensor | None:
    x, tables, pairs = problem.values.per_pair, problem.tables, problem.pairs
    if x is None or tables is None or tables.v is None:
        return None
    return pair_values(weights, x, tables.v, pairs.geometry, pairs.region, problem.backend)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` per head, where each of `b`'s heads serves a group of `a`'s. It does not repeat `b`."""
    batch, heads, rows, width = a.shape
    if b.shape[1] == heads:
        return a @ b
    return (a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, width) @ b).view(batch, heads, rows, b.shape[3])
