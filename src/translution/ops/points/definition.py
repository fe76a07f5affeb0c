"""`PointTranslution`'s sums as they are defined, with a matrix for each pair. The other paths are tested against it."""

import math

import torch
from torch import Tensor

from translution.ops.points.basis import ENVELOPE_POWER, Basis, Encoded


def moments(x: Tensor, q: Tensor, tables: tuple[Tensor, Tensor, Tensor], basis: Basis, pairs: Encoded) -> Tensor:
    """(points, harmonics, heads, head_dim), from scaled queries of (points, heads, head_dim).

    `tables` are K's, V's and the keys' bias. One with a single row is the same for every offset.
    """
    exact = torch.float32 if x.is_mps else torch.float64  # Apple's GPUs have no float64
    (i, j), x, q, offsets = pairs.taps[:2], x.to(exact), q.to(exact), pairs.offsets.to(exact)
    shares = every_spline(basis, offsets)
    wk, wv, bias = (torch.tensordot(shares, table.to(exact).expand(shares.shape[1], -1, -1), 1) for table in tables)
    k, v = ((x[j, None] @ w + b).reshape(len(j), *q.shape[1:]) for w, b in ((wk, bias), (wv, 0)))
    envelope = (1 - offsets.square().sum(1, keepdim=True)).clamp(min=0) ** ENVELOPE_POWER
    weights = envelope * (q[i] * k).sum(2).exp()
    weights = weights / weights.new_zeros(q.shape[:2]).index_add(0, i, weights)[i]
    terms = torch.einsum("ph,pm,phc->pmhc", weights, pairs.harmonics.to(exact), v)
    return terms.new_zeros(len(q), *terms.shape[1:]).index_add(0, i, terms)


def every_spline(basis: Basis, offsets: Tensor) -> Tensor:
    """(pairs, rows), from the uniform B-spline as a sum of truncated powers."""
    n = basis.order
    t = basis.coordinates(offsets)[:, :, None] - torch.arange(basis.rows, device=offsets.device) + n - 1
    t = t.clamp(0, n)
    powers = torch.stack([(-1) ** k * math.comb(n, k) * (t - k).relu() ** (n - 1) for k in range(n)])
    shares, *others = (powers.sum(0) / math.factorial(n - 1)).unbind(1)
    for other in others:
        shares = (shares[:, :, None] * other[:, None]).flatten(1)
    return shares
