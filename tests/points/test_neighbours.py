"""The pairs within a cutoff, against a search of all of them."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from translution import PointTranslution
from translution.ops.points import neighbours


def listed(query, key, offsets):
    return sorted(zip(query.tolist(), key.tolist(), (offsets * 1e6).round().tolist(), strict=True))


@settings(max_examples=40)
@given(
    axes=st.integers(1, 3),
    count=st.integers(1, 30),
    periodic=st.lists(st.booleans(), min_size=3, max_size=3),
    cutoff=st.floats(0.3, 1.7),
    at_once=st.sampled_from([7, 2**20]),
)
def test_the_pairs_are_those_of_a_full_search(axes, count, periodic, cutoff, at_once):
    positions, batch = 3 * torch.rand(count, axes).double() - 1, torch.randint(2, (count,))
    cell = (1.5 * torch.eye(axes) + 0.3 * torch.rand(axes, axes)).double() * torch.tensor(periodic[:axes])[:, None]
    cells = torch.stack([0 * cell, cell])  # the first example lies in open space
    shifts = torch.tensor([*product(*(range(-5, 6) if wraps else [0] for wraps in periodic[:axes]))]).double()
    offsets = (positions[:, None, None] - positions[:, None] - shifts @ cell) / cutoff
    allowed = (batch[:, None] == batch)[..., None] & ((batch == 1)[:, None] | ~shifts.any(1))
    near = allowed & (offsets.square().sum(3) < 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "_AT_ONCE", at_once)
        found = neighbours.find_pairs(positions, batch, cells, cutoff, pair_bytes=1)
    assert listed(*found) == listed(*near.nonzero().T[:2], offsets[near])


def test_far_points_that_share_a_bin_are_no_pair():
    positions = torch.tensor([[0.0, 0, 0], [2**13, 0, 0], [1e15, -1e15, 0]]).double()
    query, key, _ = neighbours.find_pairs(positions, None, None, 1.0, pair_bytes=1)
    assert query.tolist() == key.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("count", "cell"), [(300_000, None), (4, 1e-3 * torch.eye(3))])
def test_more_pairs_than_fit_are_refused_before_they_are_listed(count, cell):
    with pytest.raises(MemoryError, match="smaller cutoff"):
        PointTranslution(4, 1, 5.0)(torch.zeros(count, 4), torch.rand(count, 3), cell=cell)
