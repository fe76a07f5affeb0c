"""The two primitives by their definition, as the oracle for each backend's kernels."""

import torch
from torch import Tensor

from translution.geometry import Geometry, Pairs, Region
from translution.ops.relative.definition import index_pairs, pair_vectors


def pair_scores(
    xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int, geometry: Geometry, region: Region
) -> Tensor:
    i, j, row, attends = index_pairs(Pairs(geometry, region), xq.device)
    q, k = pair_vectors(xq, tq, i, row, heads), pair_vectors(xk, tk, j, row, heads)
    return (q * k).sum(-1).masked_fill(~attends, 0)


def pair_values(weights: Tensor, x: Tensor, table: Tensor, geometry: Geometry, region: Region) -> Tensor:
    _, j, row, attends = index_pairs(Pairs(geometry, region), x.device)
    v = pair_vectors(x, table, j, row, weights.shape[1])
    return torch.einsum("bhij,bhijd->bihd", weights.masked_fill(~attends, 0), v).flatten(2)
