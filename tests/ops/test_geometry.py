"""The geometry and the plan, against the rules spelled out one pair at a time."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import geometries
from translution.geometry import Geometry, Region, plan_pairs, query_blocks
from translution.geometry import pairs as blocks
from translution.geometry.plan import PLANS, Workload, spell_out
from translution.ops.pairs import portable
from translution.ops.pairs.upload import row_counts


def spelled_out(options, grid):
    """{(query, key): row} for the pairs that attend, and the number of rows."""
    built, sharing, first = options["grid"], options["sharing"], int(options["class_token"])
    radii, limits = (options.get(name, [None] * len(built)) for name in ("radius", "max_distance"))
    tokens = [None] * first + list(itertools.product(*map(range, grid)))
    pairs = [(i, j) for i in range(len(tokens)) for j in range(i + 1 if options["causal"] else len(tokens))]
    if sharing == "absolute":
        places = [None] * first + list(itertools.product(*map(range, built)))
        rows = [(a, b) for a in places for b in places if not options["causal"] or b <= a]
        return {(i, j): rows.index((tokens[i], tokens[j])) for i, j in pairs}, len(rows)

    def bucket(offset, size, radius, limit):
        if sharing == "wrap":
            return offset % size if limit is None or min(offset % size, -offset % size) <= limit else None
        if limit is not None and abs(offset) > limit:
            return None
        if sharing == "clip":
            return max(-radius, min(radius, offset))
        if sharing == "log" and abs(offset) > radius:
            distance = abs(offset) if limit is not None else min(abs(offset), max(size - 1, radius))
            return int(math.copysign(radius + (distance - radius).bit_length(), offset))
        return offset

    axes = list(zip(built, radii, limits, strict=True))
    reaches = [max(size - 1, radius or 0) if limit is None else max(limit, size) for size, radius, limit in axes]
    buckets = [
        sorted({bucket(d, *axis) for d in range(-reach, reach + 1)} - {None})
        for axis, reach in zip(axes, reaches, strict=True)
    ]
    rows = [row for row in itertools.product(*buckets) if not options["causal"] or row >= (0,) * len(built)]
    rows += ["class-class", "class query", "class key"] * first
    found = {}
    for i, j in pairs:
        if tokens[i] is None or tokens[j] is None:
            row = "class-class" if i == j else "class query" if i == 0 else "class key"
        else:
            row = tuple(bucket(a - b, *axis) for a, b, axis in zip(tokens[i], tokens[j], axes, strict=True))
        if row in rows:
            found[i, j] = rows.index(row)
    return found, len(rows)


@settings(max_examples=250)
@given(geometries(), st.data())
def test_rows_and_plan_follow_the_rules(case, data):
    options, grid = case
    geometry, (expected, rows) = Geometry.create(**options), spelled_out(options, grid)
    assert geometry.rows == rows
    query, key = geometry.all_pairs(grid).tokens("cpu")
    row, attends = geometry.row(query, key, grid), geometry.attends(query, key, grid)
    assert 0 <= row.min() <= row.max() < rows
    assert {(i, j): row[i, j].item() for i, j in attends.nonzero().tolist()} == expected

    def ends(count):
        return sorted(data.draw(st.integers(0, geometry.tokens(grid))) for _ in range(count))

    (low, high), (a, b, c, d) = ends(2), ends(4)
    for region in (geometry.all_pairs(grid), Region(grid, (low, high), ((a, b), (c, d)))):
        keys = [token for span in region.keys for token in range(*span)]
        planned = [
            ((i + region.queries[0], keys[j]), row)
            for row, i, j in spell_out(plan_pairs(geometry, region).runs).tolist()
        ]
        wanted = [((i, j), row) for (i, j), row in expected.items() if i in range(*region.queries) and j in keys]
        assert sorted(planned) == sorted(wanted)


@settings(max_examples=150)
@given(geometries(longest=(40, 9, 5)))
def test_blocks_cover_each_query_once_with_all_its_keys(case):
    options, grid = case
    geometry = Geometry.create(**options)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"UNBLOCKED_TOKENS": 4, "SMALLEST_BLOCK": 2, "LARGEST_BLOCK": 5}.items():
            patch.setattr(blocks, name, value)
        parts = query_blocks(geometry, geometry.all_pairs(grid))
    covered = torch.zeros(geometry.all_pairs(grid).shape, dtype=torch.long)
    for part in parts:
        covered.index_put_(part.tokens("cpu"), torch.tensor(1), accumulate=True)
    assert (covered[geometry.attends(*geometry.all_pairs(grid).tokens("cpu"), grid)] == 1).all()


def test_a_clipped_plan_is_a_band_and_one_far_row():
    geometry = Geometry.create(2048, causal=True, sharing="clip", radius=16)
    plan = plan_pairs(geometry, Region((2048,), (1024, 1536), ((0, 1536),)), Workload(1, 192, 192, 3, 3e6))
    assert np.array_equal(plan.runs[:, 0], range(16))
    assert [row.row for row in plan.far] == [16]


@pytest.mark.parametrize("options", [{"causal": True}, {"class_token": True}, {"sharing": "wrap", "class_token": True}])
def test_work_is_linear_with_max_distance(options):
    def work(length):
        geometry = Geometry.create(length, max_distance=64, **options)
        return sum(math.prod(block.shape) for block in query_blocks(geometry, geometry.all_pairs((length,))))

    assert work(20_480) <= 10.5 * work(2048)


def test_500_lengths_leave_under_64_mb_of_plans():
    geometry, x = Geometry.create(512, sharing="log", radius=4), torch.empty(1, 1, 24)
    tracemalloc.start()
    PLANS.clear()
    for length in range(600, 1100):
        plan = plan_pairs(geometry, geometry.all_pairs((length,)))
        assert [row_counts(plan).sum(), portable._cuts(plan, x, x)[0][0] > 0] == [length**2, True]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 64e6 and held < 1.1 * PLANS.currsize + 1e6


def test_what_outgrows_the_cache_is_kept_alone():
    geometry = Geometry.create(3)
    plan = plan_pairs(geometry, geometry.all_pairs((3,)))
    huge = plan.derived("huge", lambda: torch.empty(10**9, device="meta"))
    assert plan.derived("huge", list) is huge and len(PLANS) == 1
