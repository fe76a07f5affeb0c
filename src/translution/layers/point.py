"""Translution for points in space, where a table's rows are the coefficients of a spline over the offset."""

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution import checks, memory
from translution.layers.core.base import Layout, head_width
from translution.ops.dispatch import check_native
from translution.ops.points import definition
from translution.ops.points.basis import MOST_DEGREE, Basis, Encoded
from translution.ops.points.neighbours import Verlet, find_pairs
from translution.ops.points.sums import pair_dots, weighted_moments

SYMMETRIES = ("rotation", "translation")
_ROWS = {1: 16, 2: 6, 3: 4}  # along each of the spline's axes


class PointTranslution(nn.Module):
    """Attention between the points within `cutoff`, with a value matrix for every distance or offset.

    With δ = pos_i − pos_j, B-splines φ, an envelope f that falls to zero at the cutoff, and spherical harmonics Y:

        v_ij = x_j · Σ_b φ_b(δ) Tv[b]        k_ij = x_j · Wk + Σ_b φ_b(δ) B[b]        a_ij ∝ f(δ) exp(q_i · k_ij)
        m_i  = Σ_j a_ij Y(δ) v_ij
        y_i  = Linear(m_i of degree 0, and for each higher degree the dot products of two projections of m_i)

    Args:
        cutoff: the distance, in the positions' units, at which attention ends.
        axes: the coordinates of a point, from 1 to 3.
        symmetry: "rotation" ignores turns, reflections and shifts. "translation" ignores shifts, and sees directions.
        rows: the splines along the distance, or along each axis. The default is 16, or 6 on two axes and 4 on three.
        degree: of the harmonics, which see angles: up to 4. The default is 2 under "rotation", and else 0.
        relative: which of "k" and "v" have a table. With "" and `degree=0` this is attention with a bias by distance.
        backend: "auto", "native", "torch" or "reference".

    Raises:
        ValueError: for an option or an input that does not fit. The message names it.
        MemoryError: before they are allocated, if the tables would not fit.

    Example:
        layer = PointTranslution(32, heads=2, cutoff=1.5)
        y = layer(torch.randn(100, 32), 5 * torch.rand(100, 3))  # (100, 32)
    """

    wants_positions = False
    any_length = True
    layout = Layout()

    def __init__(
        self,
        dim: int,
        heads: int,
        cutoff: float,
        *,
        axes: int = 3,
        symmetry: str = "rotation",
        rows: int | None = None,
        degree: int | None = None,
        relative: str = "v",
        head_dim: int | None = None,
        dropout: float = 0.0,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads = checks.integer("dim", dim), checks.integer("heads", heads)
        self.head_dim, self.cutoff = head_width(dim, heads, head_dim), checked_cutoff(cutoff)
        self.relative = checks.one_of("relative", relative, ("v", "kv", "k", ""))
        self.dropout = checks.probability("dropout", dropout)
        self.backend = checks.one_of("backend", backend, ("auto", "native", "torch", "reference"))
        self.basis = _basis(symmetry, axes, rows, degree)
        count, inner, angles = self.basis.rows**self.basis.rank, heads * self.head_dim, -(-heads * self.head_dim // 2)
        if count * dim * inner > 2**24:
            where = torch.get_default_device() if device is None else torch.device(device)
            memory.require(4 * count * dim * inner * len(relative), where, f"tables of {count:,} rows", "fewer rows")
        made: dict[str, Any] = {"device": device, "dtype": dtype}
        self.query = nn.Linear(dim, inner, **made)
        self.k_table = nn.Parameter(torch.empty(count if "k" in relative else 1, dim, inner, **made))
        self.v_table = nn.Parameter(torch.empty(count if "v" in relative else 1, dim, inner, **made))
        self.key_bias = nn.Parameter(torch.empty(count, inner, **made))
        self.angles = nn.ModuleList(nn.Linear(inner, 2 * angles, bias=False, **made) for _ in range(self.basis.degree))
        self.out = nn.Linear(inner + self.basis.degree * angles, dim, **made)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in (self.k_table, self.v_table):
            nn.init.uniform_(table, -(self.dim**-0.5), self.dim**-0.5)
        nn.init.zeros_(self.key_bias)

    def extra_repr(self) -> str:
        return f"cutoff={self.cutoff}, relative={self.relative!r}, {self.basis}"

    def forward(
        self, x: Tensor, positions: Tensor, batch: Tensor | None = None, *, cell: Tensor | None = None
    ) -> Tensor:
        """(points, dim) in and out.

        Args:
            positions: (points, axes).
            batch: each point's example, as in PyTorch Geometric. Without it all the points are one example.
            cell: the lattice vectors as rows, (axes, axes) or (examples, axes, axes). A row of zeros is not periodic.

        Raises:
            MemoryError: before they are listed, if the pairs within the cutoff would not fit.
        """
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim != 2 or x.shape[1] != self.dim:
            raise ValueError(f"x must be a floating-point tensor of shape (points, {self.dim}), got {_shown(x)}")
        pairs = positions if isinstance(positions, Encoded) else self.encode(x, positions, batch, cell)
        q = (self.query(x) * self.head_dim**-0.5).unflatten(1, (self.heads, self.head_dim))
        if self.backend == "reference":
            moments = definition.moments(x, q, (self.k_table, self.v_table, self.key_bias[:, None]), self.basis, pairs)
        else:
            moments = self._moments(x, q, pairs)
        means, *directed = moments.to(q.dtype).flatten(2).split([2 * n + 1 for n in range(self.basis.degree + 1)], 1)
        features = [means[:, 0]]
        for weights, moment in zip(self.angles.parameters(), directed, strict=True):
            left, right = F.linear(moment, weights).chunk(2, 2)
            features.append((left * right).sum(1))
        return self.out(torch.cat(features, 1))

    def encode(
        self,
        x: Tensor,
        positions: Tensor,
        batch: Tensor | None,
        cell: Tensor | None,
        layers: int = 1,
        cache: Verlet | None = None,
    ) -> Any:
        """The pairs and their basis, which `layers` such layers can share in the place of `positions`."""
        shape = (len(x), self.basis.axes)
        if not isinstance(positions, Tensor) or not positions.is_floating_point() or positions.shape != shape:
            raise ValueError(f"positions must be a floating-point tensor of shape {shape}, got {_shown(positions)}")
        exact = torch.promote_types(x.dtype, torch.float32)
        terms = self.basis.order**self.basis.rank + (self.basis.degree + 1) ** 2
        fused = x.is_cpu and self.backend in ("auto", "native")
        kept = 4 * self.heads + terms * (1 if fused else 2 * self.heads * self.head_dim)
        positions = positions.to(torch.promote_types(positions.dtype, exact))
        pairs = find_pairs(positions, batch, cell, self.cutoff, pair_bytes=100 + 4 * layers * kept, cache=cache)
        return self.basis.encode(pairs._replace(offsets=pairs.offsets.to(exact)))

    def _moments(self, x: Tensor, q: Tensor, pairs: Encoded) -> Tensor:
        check_native(self.backend, x)
        taps, exact = pairs.taps, pairs.harmonics.dtype

        def projected(table: Tensor) -> tuple[Tensor, Any]:
            rows = (x @ table.transpose(0, 1).flatten(1)).to(exact).view(len(x), len(table), *q.shape[1:])
            return rows, taps if len(table) > 1 else taps.single()

        q, bias = q.to(exact), self.key_bias.to(exact).view(1, -1, *q.shape[1:])
        scores = pair_dots(q, *projected(self.k_table), self.backend) + pair_dots(q, bias, taps.shared(), self.backend)
        weights = _softmax(scores + pairs.log_envelope, taps.query, len(x))
        weights = F.dropout(weights, self.dropout, self.training)
        return weighted_moments(weights, pairs.harmonics, *projected(self.v_table), self.backend)


def checked_cutoff(cutoff: Any) -> float:
    if isinstance(cutoff, bool) or not isinstance(cutoff, Real) or not 0 < float(cutoff) < math.inf:
        raise ValueError(f"cutoff must be a positive, finite number, got {cutoff!r}")
    return float(cutoff)


def _basis(symmetry: str, axes: int, rows: int | None, degree: int | None) -> Basis:
    turns = checks.one_of("symmetry", symmetry, SYMMETRIES) == "rotation"
    if checks.integer("axes", axes) > 3:
        raise ValueError(f"axes must be 1, 2 or 3, got {axes}")
    if degree is not None and checks.integer("degree", degree, 0) > MOST_DEGREE:
        raise ValueError(f"degree must be from 0 to {MOST_DEGREE}, got {degree}")
    rows = _ROWS[1 if turns else axes] if rows is None else checks.integer("rows", rows, 4 if turns else 3)
    return Basis(symmetry, axes, rows, 2 * turns if degree is None else degree)


def _softmax(scores: Tensor, query: Tensor, points: int) -> Tensor:
    """Over each query's pairs."""
    zeros, index = scores.new_zeros(points, scores.shape[1]), query[:, None].expand_as(scores)
    largest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    weights = (scores - largest.gather(0, index)).exp()
    return weights / zeros.scatter_add(0, index, weights).gather(0, index)


def _shown(x: Any) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
