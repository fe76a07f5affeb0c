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
from translution.ops.upload import upload

QUERIES, KEYS = 0, 1
MOST_SEGMENTS = 128  # of one owner, since one program adds them up


class Segments(NamedTuple):
    spans: Tensor  # (segments, 4), in launch order: owner, start, stop, and the slot that takes the sum
    bounds: Tensor | None  # (owners + 1,): each owner's slots. None if no owner is cut, and slots are owners
    gaps: bool  # whether some owner has no work


class Pairs(NamedTuple):
    """All pairs, sorted by row."""

    tokens: list[Tensor]  # each pair's query, and each pair's key
    counts: Ints  # pairs in each of `used_rows`


class Steps(NamedTuple):
    """For each group of tokens, a list of steps. In a step, each token has at most one partner, all by the same row."""

    rows: Tensor  # (steps,)
    partners: Tensor  # (steps, group), with -1 for none
    counts: Ints  # steps in each group
    host_rows: Ints


def used_rows(plan: PairPlan) -> slice:
    """The rows from the first to the last in use. Schedules count rows from its start."""
    return slice(int(plan.runs[0, 0]), int(plan.runs[-1, 0]) + 1)


def pair_count(plan: PairPlan) -> int:
    return plan.derived("pair count", lambda: int(plan.runs[:, 3].sum()))


def by_row(plan: PairPlan, device: torch.device, wanted: int, shortest: int) -> tuple[Pairs, Segments]:
    """The pairs, in about `wanted` segments or more. Long ones launch first, so that short ones fill the tail."""

    def spell_out() -> Pairs:
        row, query, key = plan.pairs().T
        return Pairs(upload([query, key], np.int32, device), np.bincount(row - row[0]))

    pairs = plan.derived(("pairs", device), spell_out)
    length = _length(pairs.counts, wanted, shortest)
    return pairs, plan.derived(("row segments", device, length), lambda: _cut(pairs.counts, length, None, device))


def by_token(plan: PairPlan, side: int, group: int, device: torch.device, wanted: int) -> tuple[Steps, Segments]:
    """The steps of one side's tokens. Segments launch in the order of their rows, so they share matrices in cache."""
    key = "steps", side, group, device
    steps = plan.derived(key, lambda: _steps(plan, side, group, device))
    length = _length(steps.counts, wanted, 4)
    return steps, plan.derived((*key, length), lambda: _cut(steps.counts, length, steps.host_rows, device))


def _steps(plan: PairPlan, side: int, group: int, device: torch.device) -> Steps:
    pairs, tokens = plan.pairs(), plan.region.shape[side]
    row, own, partner = pairs[:, 0] - pairs[0, 0], pairs[:, 1 + side], pairs[:, 2 - side]
    order = np.lexsort((own, row, own // group))
    row, own, partner = row[order], own[order], partner[order]
    new_row = (np.diff(row, prepend=-1) != 0) | (np.diff(own // group, prepend=-1) != 0)
    # Where offsets share a row, a token has several partners by it, and takes them in turns.
    index = np.arange(len(row))
    turn = index - np.maximum.accumulate(index * (new_row | (np.diff(own, prepend=-1) != 0)))
    starts = np.flatnonzero(new_row)
    turns = np.maximum.reduceat(turn, starts) + 1
    partners = np.full((turns.sum(), group), -1, np.int32)
    partners[(turns.cumsum() - turns)[new_row.cumsum() - 1] + turn, own % group] = partner
    rows = np.repeat(row[starts], turns)
    counts = np.bincount(np.repeat(own[starts] // group, turns), minlength=-(-tokens // group))
    device_rows, device_partners = upload([rows, partners], np.int32, device)
    return Steps(device_rows, device_partners, counts, rows)


def _length(counts: Ints, wanted: int, shortest: int) -> int:
    return max(-(-int(counts.sum()) // max(wanted, 1)), -(-int(counts.max()) // MOST_SEGMENTS), shortest)


def _cut(counts: Ints, length: int, rank: Ints | None, device: torch.device) -> Segments:
    """Cuts each owner evenly into segments of up to `length`, ordered by their start's `rank`, or longest first."""
    pieces = -(-counts // length)
    bounds = np.append(0, pieces.cumsum())
    owner = np.repeat(np.arange(len(counts)), pieces)
    slot, first = np.arange(len(owner)), (counts.cumsum() - counts)[owner]
    start, stop = (first + counts[owner] * (slot - bounds[owner] + end) // pieces[owner] for end in (0, 1))
    unsplit = pieces.max() == 1
    order = np.argsort(start - stop if rank is None else rank[start], kind="stable")
    spans = np.stack([owner, start, stop, owner if unsplit else slot], 1)[order]
    device_spans, device_bounds = upload([spans, bounds], np.int32, device)
    return Segments(device_spans, None if unsplit else device_bounds, not counts.all())
