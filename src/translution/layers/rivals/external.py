"""External Attention (arXiv 2105.02358)."""

from typing import Any

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Region
from translution.layers.core.base import Grid
from translution.layers.core.token_mixer import Features, TokenMixer, query_rows


class ExternalAttention(TokenMixer):
    """Tokens attend to `memories` learned rows, in `expansion` times the model's heads, which share them."""

    supports = ("class_token", "padding", "left_padding", "smaller", "larger")
    wants_positions = True

    def __init__(
        self, dim: int, heads: int, grid: Grid, *, memories: int = 64, expansion: int = 4, **host: Any
    ) -> None:
        super().__init__(dim, heads, grid, **host)
        inner = checks.integer("expansion", expansion) * self.heads * self.head_dim
        self.proj = nn.Linear(dim, inner, bias=False)  # the softmax over tokens would cancel a bias
        self.keys = nn.Linear(self.head_dim, checks.integer("memories", memories), bias=False)
        self.values = nn.Linear(memories, self.head_dim, bias=False)
        self.out = nn.Linear(inner, dim)

    def why_not(self, ability: str) -> str:
        return "its only mixing is a softmax over all tokens"

    def _mix_region(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        scores = self.keys(self.proj(features["x"]).unflatten(2, (-1, self.head_dim))).flatten(2)
        present = scores if mask is None else scores.masked_fill(~mask[..., None], torch.finfo(scores.dtype).min / 2)
        # A softmax over tokens and then a division by each row's sum, in logarithms, where no sum can vanish.
        logs = query_rows(scores, region) - present.logsumexp(1, keepdim=True)
        weights = logs.unflatten(2, (-1, self.keys.out_features)).softmax(-1)
        return self.out(self.values(self._drop(weights)).flatten(2))
