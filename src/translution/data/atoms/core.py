"""Where the repulsive core of each pair of elements begins: just inside the shortest distance that the data has."""

from collections.abc import Sequence

import numpy as np
import torch

from translution.data.points import Example
from translution.extras import require
from translution.ops.points.neighbours import find_pairs

MARGIN = 0.97  # of the shortest distance
UNSEEN = 0.75  # of the covalent radii's sum, for a pair that never comes within that sum


def core_radii(examples: Sequence[Example], elements: Sequence[int], earlier: Sequence[float]) -> tuple[float, ...]:
    """For every two elements, row by row. Those of an `earlier` run, whose elements come first, can only shrink."""
    covalent = require("ase.data", "atoms").covalent_radii[[*elements]]
    touching = covalent[:, None] + covalent
    shortest, reach = np.full(touching.shape, np.inf), float(touching.max())
    for example in examples:
        positions, cell = (torch.tensor(array) for array in (example.positions, example.cell))
        query, key, offsets = (x.numpy() for x in find_pairs(positions, None, cell, reach, pair_bytes=100))
        apart = (query != key) | offsets.any(1)
        pairs = example.features[query[apart]], example.features[key[apart]]
        np.minimum.at(shortest, pairs, reach * np.linalg.norm(offsets[apart], axis=1))
    radii, count = np.where(shortest < touching, MARGIN * shortest, UNSEEN * touching), round(len(earlier) ** 0.5)
    before = np.reshape(earlier, (count, count))
    radii[:count, :count] = np.minimum(before, MARGIN * shortest[:count, :count])
    return tuple(radii.round(3).ravel().tolist())
