"""The pairs of points within a cutoff, in time and memory linear in their number."""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from translution import memory

MAX_EXAMPLES = 2**24

_BIN_BITS = 39  # of a key, shared by the axes. Bins that lie 2^(39 / axes) apart share a key, which only costs time.
_AT_ONCE = 2**20  # candidates


class PointPairs(NamedTuple):
    """Every point is paired with itself."""

    query: Tensor
    key: Tensor
    offsets: Tensor  # (pairs, axes): the query's position less the key's, in cutoffs


class Verlet:
    """Keeps the pairs within the cutoff and a `skin`, until a point has moved by half of the skin. For one example."""

    def __init__(self, skin: float) -> None:
        self.skin = skin
        self._kept: Any = None  # the cell, cutoff, shape, positions and skin of the last search, and its pairs

    def pairs(self, positions: Tensor, batch: Tensor, cell: Tensor | None, cutoff: float, pair_bytes: int) -> "_Listed":
        lattice, kept = None if cell is None else cell.tolist(), self._kept
        same = kept is not None and kept[:3] == (lattice, cutoff, positions.shape) and len(positions) > 0
        if not same or 2 * (positions - kept[3]).norm(dim=1).max() > kept[4]:
            skin = self.skin * (same or kept is None)  # a cell that changes at every step would gain nothing
            listed = _search(positions, batch, cell, cutoff + skin, pair_bytes)
            self._kept = kept = lattice, cutoff, positions.shape, positions.clone(), skin, listed
        within = (_offsets(positions, batch, cell, kept[5]).square().sum(1) < cutoff**2).nonzero()[:, 0]
        return _Listed(*(None if own is None else own.index_select(0, within) for own in kept[5]))


class _Listed(NamedTuple):
    query: Any
    key: Any
    shifts: Any  # (pairs, axes): the cells by which the key is shifted. None if no example is periodic.


def find_pairs(
    positions: Tensor,
    batch: Tensor | None,
    cell: Tensor | None,
    cutoff: float,
    *,
    pair_bytes: int,
    cache: Verlet | None = None,
) -> PointPairs:
    """The offsets are differentiable. Raises MemoryError, before listing any, if `pair_bytes` for each do not fit."""
    batch, cell = _checked(positions, batch, cell)
    with torch.no_grad():
        listed = (_search if cache is None else cache.pairs)(positions, batch, cell, cutoff, pair_bytes)
    return PointPairs(listed.query, listed.key, _offsets(positions, batch, cell, listed) / cutoff)


def _search(positions: Tensor, batch: Tensor, cell: Tensor | None, cutoff: float, pair_bytes: int) -> _Listed:
    periodic = [] if cell is None else cell.flatten(1).any(1).nonzero()[:, 0].tolist()
    members = (~torch.isin(batch, batch.new_tensor(periodic))).nonzero()[:, 0]
    bins = [_Bins(positions / cutoff, batch, members)] if len(members) else []
    crystals = [] if cell is None else _crystals(positions, batch, cell, periodic)
    count = sum(own.estimate() for own in bins) + sum(crystal.estimate(cutoff) for crystal in crystals)
    if count > _AT_ONCE:
        what = f"the {count:,.0f} or so pairs of points within a cutoff of {cutoff:g}"
        memory.require(int(count * pair_bytes), positions.device, what, "a smaller cutoff or batch")
    found = [crystal.pairs(cutoff).to(positions.device) for crystal in crystals]
    opened = [part for own in bins for part in own.pairs()]
    query, key = torch.cat([batch.new_empty(2, 0), *opened, *(part[:2] for part in found)], 1)
    if not found:
        return _Listed(query, key, None)
    shifts = torch.cat([part[2:] for part in found], 1).T.to(positions.dtype)
    return _Listed(query, key, torch.cat([shifts.new_zeros(len(query) - len(shifts), shifts.shape[1]), shifts]))


def _offsets(positions: Tensor, batch: Tensor, cell: Tensor | None, listed: _Listed) -> Tensor:
    query, key, shifts = listed
    offsets = positions.index_select(0, query) - positions.index_select(0, key)
    if shifts is None or cell is None:
        return offsets
    if len(cell) == 1:
        return offsets - shifts @ cell[0]
    return offsets - (shifts[:, :, None] * cell.index_select(0, batch.index_select(0, query))).sum(1)


def _checked(positions: Tensor, batch: Tensor | None, cell: Tensor | None) -> tuple[Tensor, Tensor | None]:
    count, axes = positions.shape
    if not (finite := positions.isfinite().all(1)).all():
        raise ValueError(f"positions must be finite, but point {int(finite.byte().argmin())} is not")
    if batch is None:
        batch = torch.zeros(count, dtype=torch.int64, device=positions.device)
    if not isinstance(batch, Tensor) or batch.dtype not in (torch.int32, torch.int64) or batch.shape != (count,):
        raise ValueError(f"batch must be a tensor of {count} integers, each point's example")
    examples = int(batch.max()) + 1 if count else 0
    if count and (batch.min() < 0 or examples > MAX_EXAMPLES):
        raise ValueError(f"batch must number the examples from 0 to at most {MAX_EXAMPLES - 1:,}")
    if cell is None:
        return batch.long(), None
    if isinstance(cell, Tensor) and cell.ndim == 2:
        cell = cell.expand(examples, -1, -1)
    if not isinstance(cell, Tensor) or cell.shape[1:] != (axes, axes) or len(cell) < examples:
        raise ValueError(
            f"cell must be a tensor of shape ({axes}, {axes}), or one such for each of {examples} examples"
        )
    return batch.long(), cell.to(positions)


class _Bins:
    """A cell list over the `members`, in open space. Their candidates are the points in the bins around their own."""

    def __init__(self, scaled: Tensor, batch: Tensor, members: Tensor) -> None:
        axes, bits = scaled.shape[1], _BIN_BITS // scaled.shape[1]
        around = batch.new_tensor([*product((0, -1, 1), repeat=axes)])
        places = scaled[members].floor().remainder(2**bits).long()[:, None] + around
        keys = ((places & 2**bits - 1) << bits * torch.arange(axes, device=batch.device)).sum(2)
        keys += batch[members, None] << _BIN_BITS
        own, order = keys[:, 0].sort(stable=True)
        keys, members = keys[order], members[order]  # queries in a row then share their keys, which stay in cache
        starts = torch.searchsorted(own, keys).flatten()
        counts = torch.searchsorted(own, keys, right=True).flatten() - starts
        used = counts.nonzero()[:, 0]
        self.scaled, self.sorted, self.queries = scaled, members, members[used // len(around)]
        self.counts, self.ends = counts[used], counts[used].cumsum(0)
        self.shifts = starts[used] + self.counts - self.ends  # from a candidate's number to its key's place
        self.total = int(self.counts.sum())

    def estimate(self) -> float:
        if self.total <= _AT_ONCE:
            return self.total
        sample = torch.randint(self.total, (2**14,), generator=torch.Generator().manual_seed(0), device="cpu")
        sample = sample.to(self.ends.device)
        return self.total * self._within(torch.searchsorted(self.ends, sample, right=True), sample).shape[1] / 2**14

    def pairs(self) -> Iterator[Tensor]:
        """Each is (2, pairs)."""
        marks = torch.arange(0, self.total, _AT_ONCE, device=self.ends.device)
        cuts = torch.searchsorted(self.ends, marks, right=True).unique().tolist()
        for start, stop in pairwise([*cuts, len(self.ends)]):
            runs = torch.repeat_interleave(self.counts[start:stop]) + start
            yield self._within(runs, torch.arange(-len(runs), 0, device=runs.device) + self.ends[stop - 1])

    def _within(self, runs: Tensor, numbers: Tensor) -> Tensor:
        query = self.queries.index_select(0, runs)
        key = self.sorted.index_select(0, numbers + self.shifts.index_select(0, runs))
        near = (self.scaled.index_select(0, query) - self.scaled.index_select(0, key)).square().sum(1) < 1
        return torch.stack([query, key]).index_select(1, near.nonzero()[:, 0])


class _Crystal:
    """One periodic example, in three dimensions on the host, as vesin takes it."""

    def __init__(self, members: np.ndarray, positions: np.ndarray, cell: np.ndarray, example: int) -> None:
        self.members, self.axes = members, len(cell)
        self.positions, self.cell = np.pad(positions, ((0, 0), (0, 3 - self.axes))), np.pad(cell, (0, 3 - self.axes))
        self.periodic = self.cell.any(1)
        vectors = self.cell[self.periodic]
        if not np.isfinite(cell).all() or np.linalg.matrix_rank(vectors) < len(vectors):
            raise ValueError(
                f"the cell of example {example} must have finite, independent vectors, got {cell.tolist()}"
            )
        self.cell[~self.periodic] = np.linalg.svd(vectors)[2][len(vectors) :]

    def estimate(self, cutoff: float) -> float:
        """The larger of the pairs within one cell, and of those at an even density across cells."""
        points, inverse = len(self.members), np.linalg.inv(self.cell)
        fractions = self.positions @ inverse
        wrapped = torch.from_numpy(np.where(self.periodic, fractions % 1, fractions) @ self.cell / cutoff)
        reach = 2 * cutoff * np.linalg.norm(inverse, axis=0)  # across the cutoff, in cells
        open_reach = np.minimum(1, reach / np.maximum(np.ptp(fractions, axis=0), 1e-9))
        even = points**2 * math.pi / 6 * float(np.where(self.periodic, reach, open_reach).prod())
        if points**2 <= _AT_ONCE:
            return even
        index = torch.arange(points, device="cpu")
        return max(even, _Bins(wrapped, torch.zeros_like(index), index).estimate())

    def pairs(self, cutoff: float) -> Tensor:
        """(2 + axes, pairs): the query, the key, and the cells by which the key is shifted."""
        try:
            from vesin import NeighborList
        except ImportError as error:
            raise ImportError(f"{error}; periodic cells need the atoms extra: pip install ase vesin") from error
        search = NeighborList(cutoff=cutoff, full_list=True, sorted=True)  # by query, whose sums then stay cached
        query, key, shifts = search.compute(self.positions, self.cell, self.periodic, "ijS")
        others = np.vstack([self.members[query], self.members[key], shifts.T[: self.axes]])
        selves = np.pad(np.stack([self.members] * 2), ((0, self.axes), (0, 0)))
        return torch.from_numpy(np.hstack([selves, others]).astype(np.int64))


def _crystals(positions: Tensor, batch: Tensor, cell: Tensor, periodic: list[int]) -> list[_Crystal]:
    if not periodic:
        return []
    members = batch.argsort(stable=True).cpu().split(batch.bincount(minlength=len(cell)).tolist())
    places, cells = (x.detach().cpu().double().numpy() for x in (positions, cell))
    return [_Crystal(m.numpy(), places[m.numpy()], cells[n], n) for n in periodic if len(m := members[n])]
