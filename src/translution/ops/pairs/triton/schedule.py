"""Turns a plan into work for programs, so that each sum has one owner and no kernel needs an atomic.

An owner is a table row with its pairs, or a group of neighbouring tokens with its steps. An owner with much work is
cut into segments, one for each program, whose partial sums are added afterwards in a fixed order.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from translution.geometry import PairPlan
from translution.geometry.plan import Ints
from translution.ops.pairs.upload import cached, count_from, device_runs, row_counts, spelled, upload

MOST_SEGMENTS = 128  # of one owner, since one program adds them up


class Segments(NamedTuple):
    spans: Tensor  # (segments, 4), in launch order: owner, start, stop, and the slot that takes the sum
    bounds: Tensor | None  # (owners + 1,): each owner's slots. None if no owner is cut, and slots are owners
    gaps: bool  # whether some owner has no work


class Steps(NamedTuple):
    """For each group of tokens, a list of steps. In a step, each token has at most one partner, all by the same row."""

    rows: Tensor  # (steps,)
    partners: Tensor  # (steps, group), with -1 for none
    counts: Ints  # steps in each group


def used_rows(plan: PairPlan) -> slice:
    """The rows from the first to the last in use. Schedules count rows from its start."""
    return slice(int(plan.runs[0, 0]), int(plan.runs[-1, 0]) + 1)


def by_row(plan: PairPlan, device: torch.device, wanted: int, shortest: int) -> Segments:
    """`pair_tokens`, in about `wanted` segments or more. Long ones launch first, so that short ones fill the tail."""
    counts = plan.derived("row counts", lambda: row_counts(plan))
    length = _length(counts, wanted, shortest)
    return cached(plan, ("row segments", length), device, lambda: _cut(counts, length, True, device))


def by_token(plan: PairPlan, side: int, group: int, device: torch.device, wanted: int) -> tuple[Steps, Segments]:
    """The steps of one side's tokens. Groups launch side by side, so that they share matrices in cache."""
    key = side, group, -(-plan.shape[side] // group)
    counts, spans = cached(plan, ("step counts", key), device, lambda: _count_steps(plan, *key, device))
    rows, partners = spelled(plan, ("steps", key), device, lambda: _spell_steps(plan, side, group, spans, counts))
    length = _length(counts, wanted, 4)
    segments = cached(plan, ("step segments", key, length), device, lambda: _cut(counts, length, False, device))
    return Steps(rows, partners, counts), segments


def _count_steps(plan: PairPlan, side: int, group: int, groups: int, device: torch.device) -> tuple[Ints, Tensor]:
    """Each group's steps, and as (2, runs) the first group in which a run starts a step, and how many it starts.

    A run takes a step in each group that it crosses. It shares the first with the run before, if that one has the same
    row and ends earlier in the same group.
    """
    row, start, stop = plan.runs[:, 0], plan.runs[:, 1 + side], plan.runs[:, 1 + side] + plan.runs[:, 3]
    first, end = start // group, (stop - 1) // group + 1
    first[1:] += (row[1:] == row[:-1]) & (start[1:] >= stop[:-1]) & (first[1:] == end[:-1] - 1)
    counts = (np.bincount(first, minlength=groups + 1) - np.bincount(end, minlength=groups + 1)).cumsum()[:-1]
    return counts, upload([np.stack([first, end - first])], np.int32, device)[0]


def _spell_steps(plan: PairPlan, side: int, group: int, spans: Tensor, counts: Ints) -> tuple[Tensor, Tensor]:
    """Numbers the steps run by run, which tells each pair its own, then sorts them by group."""
    runs, (first, started), steps = device_runs(plan, spans.device), spans, int(counts.sum())
    owner, run = count_from(first, started, steps)
    order = owner.argsort(stable=True)
    tokens, pair_run = count_from(runs[1:3], runs[3], plan.pair_count)
    step = (started.cumsum(0) - started - first).index_select(0, pair_run) + tokens[side] // group
    partners = owner.new_full((steps * group,), -1).scatter_(0, step * group + tokens[side] % group, tokens[1 - side])
    return runs[0].index_select(0, run[order]) - used_rows(plan).start, partners.view(steps, group)[order]


def _length(counts: Ints, wanted: int, shortest: int) -> int:
    return max(-(-int(counts.sum()) // max(wanted, 1)), -(-int(counts.max()) // MOST_SEGMENTS), shortest)


def _cut(counts: Ints, length: int, longest_first: bool, device: torch.device) -> Segments:
    """Cuts each owner evenly into segments of up to `length`: the longest first, or all owners' first ones first."""
    pieces = -(-counts // length)
    bounds = np.append(0, pieces.cumsum())
    owner = np.repeat(np.arange(len(counts)), pieces)
    slot, first = np.arange(len(owner)), (counts.cumsum() - counts)[owner]
    start, stop = (first + counts[owner] * (slot - bounds[owner] + end) // pieces[owner] for end in (0, 1))
    unsplit = pieces.max() == 1
    order = np.argsort(start - stop if longest_first else slot - bounds[owner], kind="stable")
    spans = np.stack([owner, start, stop, owner if unsplit else slot], 1)[order]
    device_spans, device_bounds = upload([spans, bounds], np.int32, device)
    return Segments(device_spans, None if unsplit else device_bounds, not counts.all())
