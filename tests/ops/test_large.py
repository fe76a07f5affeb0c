"""Offsets past 2³¹ elements. The big tensors are mapped lazily, so only the pages in use take memory."""

import mmap

import pytest
import torch

from cases import values_by
from translution.geometry import Geometry, Region, plan_pairs
from translution.ops.pairs import native
from translution.ops.pairs.planning import locate
from translution.ops.relative.pairwise import pair_scores, pair_values


def untouched(*shape):
    return torch.frombuffer(mmap.mmap(-1, 4 * torch.Size(shape).numel()), dtype=torch.float32).view(shape)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_table_past_32_bits(backend):
    length, width = 2**19 + 8, 64
    geometry, table = Geometry.create(length, causal=True), untouched(length, width, width)
    region = Region((length,), (length - 1, length), ((0, 4),))
    table[-4:].normal_()
    x, weights = torch.randn(2, 4, width), torch.randn(2, 1, 1, 4)
    projected = torch.einsum("bji,jio->bjo", x, table[-4:].flip(0))
    values = pair_values(weights, x, table, *locate(geometry, region), backend)
    torch.testing.assert_close(values, weights[:, 0] @ projected, atol=1e-3, rtol=0)
    scores = pair_scores(x[:, :1], x, None, table, 1, *locate(geometry, region), backend)
    torch.testing.assert_close(scores[:, 0], x[:, :1] @ projected.mT, atol=1e-3, rtol=0)


def test_weights_past_32_bits():
    batch, length = 2**11 + 1, 2**10
    geometry, weights = Geometry.create(length, max_distance=0), untouched(batch, 1, length, length)
    plan = plan_pairs(geometry, geometry.all_pairs((length,)))
    plan = type(plan)(geometry, plan.region, plan.runs * [1, 1, 1, 0] + [0, length - 2, length - 2, 2], ())
    weights[:, 0, -1, -1] = torch.randn(batch)
    x, table = torch.randn(batch, length, 1), torch.randn(1, 1, 1)
    out = values_by(native, plan, weights, x, table)
    torch.testing.assert_close(out[:, -1, 0], weights[:, 0, -1, -1] * x[:, -1, 0] * table.item())
