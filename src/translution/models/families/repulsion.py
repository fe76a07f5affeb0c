"""The repulsion of two nuclei (Ziegler, Biersack and Littmark, 1985), switched on where the data ends."""

import torch
from torch import Tensor

from translution.models.config import PointConfig
from translution.ops.points.basis import Encoded

COULOMB = 14.399645  # eV Å
SCREENING = (0.18175, 0.50986, 0.28022, 0.02817), (3.19980, 0.94229, 0.40290, 0.20162)  # shares, and rates
FULL = 0.7  # of a pair's radius, within which the switch is wholly on
CLOSEST = 1e-3  # Å


def repulsion(config: PointConfig, elements: Tensor, pairs: Encoded) -> Tensor | None:
    """Each atom's half of its pairs' energies, in the model's unit. None if no pair is within its radius."""
    query, key, offsets = pairs.taps.query, pairs.taps.key, pairs.offsets
    squares = offsets.detach().square().sum(1) * config.cutoff**2
    near = ((squares < max(config.core) ** 2) & ((query != key) | (squares > 0))).nonzero()[:, 0]
    if not len(near):
        return None
    query, own, other = query[near], elements[query[near]], elements[key[near]]
    radii = offsets.new_tensor(config.core)[own * config.channels + other].clamp(CLOSEST, config.cutoff)
    if not (squares[near] < radii.square()).any():
        return None
    own, other = offsets.new_tensor(config.nuclei)[torch.stack([own, other])]
    distances = (offsets[near].square().sum(1) * config.cutoff**2 + CLOSEST**2).sqrt()
    shares, rates = offsets.new_tensor(SCREENING)
    screened = (-rates * (distances * (own**0.23 + other**0.23) / 0.4685)[:, None]).exp() @ shares
    t = ((1 - distances / radii) / (1 - FULL)).clamp(0, 1)
    energies = COULOMB * own * other / distances * screened * t**3 * (10 - 15 * t + 6 * t * t)
    return energies.new_zeros(len(elements)).index_add(0, query, energies / (2 * config.unit))
