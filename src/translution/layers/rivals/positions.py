"""Relative positions for attention, the baselines. Each has an `attend`, whose result depends on the offsets."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from translution.geometry import Geometry, as_grid
from translution.geometry.rules import is_unset
from translution.ops.relative import pairwise
from translution.ops.relative.definition import Attended, Problem, join_heads

SHAW_RADIUS = 16


def sharing_of(position: str, radius: Any, grid: Any) -> dict[str, Any]:
    """The options of a `Geometry` whose rows are those of this position's tables."""
    radius = None if is_unset(radius) else radius
    if radius is not None and position not in ("shaw", "swin"):
        raise ValueError(f"radius={radius!r} needs position='shaw' or 'swin', got position={position!r}")
    if radius is None and position == "shaw":
        radius = [max(1, min(SHAW_RADIUS, size - 1)) for size in as_grid(grid)]
    return {} if radius is None else {"sharing": "clip", "radius": radius}


class Shaw(nn.Module):
    """A vector per clipped offset added to the key, and another to the value, for all heads (arXiv 1803.02155)."""

    def __init__(self, geometry: Geometry, head_dim: int, heads: int, like: Tensor) -> None:
        super().__init__()
        self.k_table = nn.Parameter(like.new_empty(geometry.rows, head_dim))
        self.v_table = nn.Parameter(like.new_empty(geometry.rows, head_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in (self.k_table, self.v_table):
            nn.init.uniform_(table, -1, 1)  # the variance that keys and values start with

    def attend(self, problem: Problem) -> Attended:
        q, scores = problem.q, pairwise.scores(problem)
        rows = problem.pairs.rows(scores.device).expand_as(scores)
        scores = scores + (q @ (self.k_table * problem.scale).T).gather(-1, rows)
        dense, _, weights = pairwise.weigh_values(problem, pairwise.softmax(problem, scores))
        by_row = weights.new_zeros(*weights.shape[:-1], len(self.v_table)).scatter_add(-1, rows, weights)
        return Attended(dense + join_heads(by_row @ self.v_table), weights=weights)


class Swin(nn.Module):
    """A scalar per head and offset, added to the score (arXiv 2103.14030)."""

    def __init__(self, geometry: Geometry, head_dim: int, heads: int, like: Tensor) -> None:
        super().__init__()
        self.bias_table = nn.Parameter(like.new_empty(geometry.rows, heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.bias_table, -0.035, 0.035)  # the paper's deviation of 0.02

    def attend(self, problem: Problem) -> Attended:
        scores = pairwise.scores(problem)
        bias = self.bias_table.T.index_select(1, problem.pairs.rows(scores.device).flatten())
        return pairwise.weigh_values(problem, pairwise.softmax(problem, scores.add_(bias.view(scores.shape[1:]))))


class ConViT(nn.Module):
    """Each head gates between its weights and a softmax of `u · (δ, |δ|²)` (arXiv 2103.10697).

    A pair with the class token counts as the zero offset.
    """

    def __init__(self, geometry: Geometry, head_dim: int, heads: int, like: Tensor) -> None:
        super().__init__()
        self.geometry = geometry
        self.direction = nn.Parameter(like.new_empty(heads, len(geometry.axes) + 1))
        self.gate = nn.Parameter(like.new_empty(heads))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Centres the heads on the nearest offsets, with `u · (δ, |δ|²) = |centre|² - |δ - centre|²`."""
        heads, rank = len(self.gate), len(self.geometry.axes)
        reach = int(heads ** (1 / rank)) + 1
        near = [
            c for c in product(range(-reach, reach + 1), repeat=rank) if not self.geometry.causal or c >= (0,) * rank
        ]
        centres = sorted(near, key=lambda centre: sum(side**2 for side in centre))[:heads]
        self.direction.copy_(self.direction.new_tensor([[*(2 * side for side in centre), -1] for centre in centres]))
        self.gate.fill_(1)

    def attend(self, problem: Problem) -> Attended:
        weights, region = pairwise.softmax(problem, pairwise.scores(problem)), problem.pairs.region
        queries, keys = region.tokens(weights.device)
        precise = torch.promote_types(self.direction.dtype, torch.float32)
        offsets = torch.stack(self.geometry.offsets(queries, keys, region.grid)).to(precise)
        if self.geometry.class_token:
            offsets = offsets * ((queries > 0) & (keys > 0))
        terms = torch.cat([offsets, offsets.square().sum(0, keepdim=True)])
        scores = (self.direction[:, :, None, None] * terms).sum(1)  # not a product, which autocast would round
        if problem.pairs.mask is not None or problem.pairs.documents is not None:
            scores = scores.repeat(weights.shape[0], 1, 1, 1)
        local, gate = pairwise.softmax(problem, scores), self.gate.sigmoid()[:, None, None]
        mixed = torch.addcmul((gate * local).to(weights.dtype), weights, (1 - gate).to(weights.dtype))
        return pairwise.weigh_values(problem, mixed)


POSITION_TERMS = {"shaw": Shaw, "swin": Swin, "convit": ConViT}
