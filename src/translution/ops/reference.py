"""The definition of both primitives: project every token by every row, then pick each pair's vector."""

import torch
from torch import Tensor

from translution.geometry import Geometry, Region


def _per_pair(x: Tensor, table: Tensor | None, token: Tensor, row: Tensor, heads: int) -> Tensor:
    """`x[token] · table[row]` for each pair, as (batch, queries, keys, heads, head_dim)."""
    vectors = x[:, token] if table is None else torch.einsum("bti,rio->btro", x, table)[:, token, row]
    return vectors.unflatten(-1, (heads, vectors.shape[-1] // heads))


def _pairs(geometry: Geometry, region: Region, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query, key = region.tokens(device)
    i, j = torch.meshgrid([torch.arange(size, device=device) for size in region.shape], indexing="ij")
    return i, j, geometry.row(query, key, region.grid), geometry.attends(query, key, region.grid)


def pair_scores(
    xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int, geometry: Geometry, region: Region
) -> Tensor:
    i, j, row, attends = _pairs(geometry, region, xq.device)
    q, k = _per_pair(xq, tq, i, row, heads), _per_pair(xk, tk, j, row, heads)
    return (q * k).sum(-1).permute(0, 3, 1, 2).masked_fill(~attends, 0)


def pair_values(weights: Tensor, x: Tensor, table: Tensor, geometry: Geometry, region: Region) -> Tensor:
    _, j, row, attends = _pairs(geometry, region, x.device)
    v = _per_pair(x, table, j, row, weights.shape[1])
    return torch.einsum("bhij,bijhd->bihd", weights.masked_fill(~attends, 0), v).flatten(2)
