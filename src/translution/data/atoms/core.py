"""Where the repulsive core of each pair of elements begins: just inside the shortest distance that the data has."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from translution.data.atoms.frames import CELL_ROWS
from translution.extras import require
from translution.ops.points.neighbours import find_pairs

MARGIN = 0.95  # of the shortest distance
UNSEEN = 0.75  # of the covalent radii's sum, for a pair that never comes within that sum
ELEMENTS = 119
_FEW = 128  # atoms, all of whose pairs cost less than a search


def lower_to_distances(shortest: np.ndarray, rows: np.ndarray) -> None:
    """Enters a frame's array in the shortest distances between every two atomic numbers, as far as atoms touch."""
    cell, numbers, positions = rows[:CELL_ROWS, 1:4], rows[CELL_ROWS:, 0].astype(int), rows[CELL_ROWS:, 1:4]
    if len(numbers) <= _FEW and not cell.any():
        query, key = np.nonzero(~np.eye(len(numbers), dtype=bool))
        offsets = positions[query] - positions[key]
    else:
        reach = 2 * float(_covalent()[numbers].max())
        found = find_pairs(torch.tensor(positions), None, torch.tensor(cell), reach, pair_bytes=100)
        query, key, offsets = (x[(found.query != found.key) | found.offsets.any(1)].numpy() for x in found)
        offsets = reach * offsets
    np.minimum.at(shortest, (numbers[query], numbers[key]), np.linalg.norm(offsets, axis=1))


def core_radii(shortest: Iterable[np.ndarray], elements: Sequence[int], earlier: Sequence[float]) -> tuple[float, ...]:
    """For every two elements, row by row. Those of an `earlier` run, whose elements come first, can only shrink."""
    covalent, least = _covalent()[[*elements]], np.min([*shortest], 0)[np.ix_(elements, elements)]
    touching, count = covalent[:, None] + covalent, round(len(earlier) ** 0.5)
    radii = np.where(least < touching, MARGIN * least, UNSEEN * touching)
    radii[:count, :count] = np.minimum(np.reshape(earlier, (count, count)), MARGIN * least[:count, :count])
    return tuple(radii.round(3).ravel().tolist())


def _covalent() -> np.ndarray:
    return require("ase.data", "atoms").covalent_radii
