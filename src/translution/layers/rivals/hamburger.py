"""Hamburger (arXiv 2109.04553): mixing by a non-negative matrix factorisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution import checks
from translution.layers.core.base import Grid
from translution.layers.core.token_mixer import TokenMixer, no_autocast, precise, zero_padded

MAX_UPDATES = 1000


class Hamburger(TokenMixer):
    """Linear, ReLU, `C · Dᵀ` of a factorisation of `rank` after `updates` steps, Linear.

    Training draws the first D afresh for each sample. Evaluation starts from one stored draw, so that it repeats.
    """

    supports = ("padding", "left_padding", "smaller", "larger")
    wants_positions = True

    def __init__(self, dim: int, heads: int, grid: Grid, *, rank: int = 64, updates: int = 6, **host: Any) -> None:
        super().__init__(dim, heads, grid, **host)
        self.updates = checks.integer("updates", updates)
        if updates > MAX_UPDATES:
            raise ValueError(f"updates must be at most {MAX_UPDATES:,}, got {updates}")
        self.proj, self.out = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.start = nn.Parameter(torch.empty(dim, checks.integer("rank", rank)), requires_grad=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.start)

    def why_not(self, ability: str) -> str:
        if ability == "class_token":
            return "no gradient would pass from it to the other tokens; use pool='mean'"
        return "its dictionary is fitted to all tokens at once"

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...]) -> Tensor:
        z = precise(zero_padded(self.proj(x).relu(), mask))  # a row of zeros gets zero codes, and so moves nothing
        start = precise(self.start).expand(x.shape[0], -1, -1)
        with no_autocast(x):
            codes, dictionary = factorise(z.detach(), torch.rand_like(start) if self.training else start, self.updates)
            rebuilt = _improved(codes, z, dictionary) @ dictionary.mT
        return self.out(rebuilt.to(x.dtype))


def factorise(z: Tensor, start: Tensor, updates: int) -> tuple[Tensor, Tensor]:
    """Non-negative (batch, tokens, rank) codes and a (batch, dim, rank) dictionary, with `z ≈ codes · dictionaryᵀ`."""
    dictionary = F.normalize(start, dim=1)
    codes = (z @ dictionary).softmax(-1)
    for _ in range(updates):
        codes = _improved(codes, z, dictionary)
        dictionary = _improved(dictionary, z.mT, codes)
    return codes, dictionary


def _improved(factor: Tensor, z: Tensor, other: Tensor) -> Tensor:
    """Lee and Seung's multiplicative update of one factor of `z ≈ factor · otherᵀ`."""
    return factor * (z @ other) / (factor @ (other.mT @ other) + 1e-6)
