"""What a layer reads of each pair's offset: B-splines, spherical harmonics and the envelope."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops.points.neighbours import PointPairs

SOFTENING = 0.02  # in cutoffs. It keeps distance and direction smooth where two points meet.
ENVELOPE_POWER = 3
MOST_DEGREE = 4

# A uniform B-spline's pieces, by the number of rows that a pair touches. Line n holds the factors of uⁿ.
_PIECES = {
    3: [[1 / 2, 1 / 2, 0], [-1, 1, 0], [1 / 2, -1, 1 / 2]],
    4: [[1 / 6, 2 / 3, 1 / 6, 0], [-1 / 2, 0, 1 / 2, 0], [1 / 2, -1, 1 / 2, 0], [-1 / 6, 1 / 2, -1 / 2, 1 / 6]],
}


class Taps(NamedTuple):
    """Pair `p` mixes the rows `first[p] + steps` of point `key[p]` in the proportions `basis[p]`, for `query[p]`."""

    query: Tensor
    key: Tensor
    first: Tensor
    steps: Tensor
    basis: Tensor

    def single(self) -> "Taps":
        """For one vector a point, whatever the offset."""
        ones = self.basis.new_ones(len(self.basis), 1)
        return Taps(self.query, self.key, torch.zeros_like(self.first), self.steps[:1], ones)

    def shared(self) -> "Taps":
        """For rows that all points have in common."""
        return self._replace(key=torch.zeros_like(self.key))


class Encoded(NamedTuple):
    offsets: Tensor
    taps: Taps
    harmonics: Tensor  # (pairs, (degree + 1)²)
    log_envelope: Tensor  # (pairs, 1)


@dataclass(frozen=True)
class Basis:
    """Cubic splines over the distance under "rotation", and products of quadratic ones over the axes otherwise."""

    symmetry: str
    axes: int
    rows: int  # along the distance, or along each axis
    degree: int  # of the harmonics

    @property
    def order(self) -> int:
        return 4 if self.symmetry == "rotation" else 3

    @property
    def rank(self) -> int:
        return 1 if self.symmetry == "rotation" else self.axes

    def coordinates(self, offsets: Tensor) -> Tensor:
        """(pairs, rank), from 0 to the number of intervals between knots."""
        along = _distance(offsets) / math.hypot(1, SOFTENING) if self.symmetry == "rotation" else (offsets + 1) / 2
        return along * (self.rows - self.order + 1)

    def encode(self, pairs: PointPairs) -> Encoded:
        query, key, offsets = pairs
        along = self.coordinates(offsets)
        interval = along.detach().floor().clamp(0, self.rows - self.order)
        u, pieces = (along - interval)[:, :, None], along.new_tensor(_PIECES[self.order])
        splines = pieces[-1]
        for line in pieces.flip(0)[1:]:
            splines = torch.addcmul(line, splines, u)
        first, steps, basis = interval[:, 0].long(), torch.arange(self.order, device=key.device), splines[:, 0]
        for axis in range(1, self.rank):
            first = first * self.rows + interval[:, axis].long()
            steps = (steps[:, None] * self.rows + steps[: self.order]).flatten()
            basis = (basis[:, :, None] * splines[:, None, axis]).flatten(1)
        inside = (1 - offsets.square().sum(1, keepdim=True)).clamp(min=torch.finfo(offsets.dtype).eps)
        taps = Taps(query, key, first, steps, basis)
        return Encoded(offsets, taps, harmonics(offsets, self.degree), ENVELOPE_POWER * inside.log())


def harmonics(offsets: Tensor, degree: int) -> Tensor:
    """The real harmonics up to `degree`, scaled so that a degree's dot product is its Legendre polynomial."""
    found = [offsets.new_ones(len(offsets), 1)]
    if degree > 0:
        found.append(direction := F.pad(offsets / _distance(offsets), (0, 3 - offsets.shape[1])))
        for coupling in _COUPLINGS[: degree - 1]:
            products = torch.cat([found[-1] * along for along in direction.split(1, 1)], 1)
            found.append(products @ offsets.new_tensor(coupling))
    return torch.cat(found, 1)


def _couplings() -> Iterator[list[list[float]]]:
    """From degree 2, the Clebsch-Gordan matrix that takes a direction times the harmonics before to a degree's own.

    A layer reads only dot products, so any orthonormal basis serves. This one factors the Legendre polynomial.
    """
    directions = np.random.default_rng(0).normal(size=(32, 3))
    known = directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    for n in range(2, MOST_DEGREE + 1):
        products = (directions[:, :, None] * known[:, None]).reshape(len(known), -1)
        values, vectors = np.linalg.eigh(np.polynomial.Legendre.basis(n)(directions @ directions.T))
        known = vectors[:, -2 * n - 1 :] * np.sqrt(values[-2 * n - 1 :])
        yield np.linalg.lstsq(products, known, rcond=1e-9)[0].tolist()


_COUPLINGS = [*_couplings()]


def _distance(offsets: Tensor) -> Tensor:
    return (offsets.square().sum(1, keepdim=True) + SOFTENING**2).sqrt()
