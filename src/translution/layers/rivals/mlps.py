"""Mixers that learn a weight for each slot: MLP-Mixer, the stack of FFN, ResMLP, gMLP and aMLP."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution import checks
from translution.geometry import Pairs, Region
from translution.layers.core.base import Grid, Layout
from translution.layers.core.token_mixer import Features, TokenMixer, query_rows, zero_padded
from translution.ops import relative_attention
from translution.ops.relative.definition import Problem


class _BySlot(TokenMixer):
    supports: tuple[str, ...] = ("class_token", "padding")

    def why_not(self, ability: str) -> str:
        if ability == "causal":
            return "its hidden layer reads all tokens; resmlp and gmlp have causal forms"
        return "it has no weight of its own for each pair" if ability == "pairs" else "its weights belong to slots"


class MLPMixer(_BySlot):
    """An MLP along the token axis, `hidden` wide or by default half of `dim` (arXiv 2105.01601)."""

    layout = Layout(eps=1e-6)

    def __init__(self, dim: int, heads: int, grid: Grid, *, hidden: int | None = None, **host: Any) -> None:
        super().__init__(dim, heads, grid, **host)
        hidden = self._usual_hidden() if hidden is None else checks.integer("hidden", hidden)
        self.up, self.down = nn.Linear(self.tokens, hidden), nn.Linear(hidden, self.tokens)

    def _usual_hidden(self) -> int:
        return max(1, self.dim // 2)

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...]) -> Tensor:
        return self.down(self._drop(F.gelu(self.up(x.mT)))).mT


class FFNStack(MLPMixer):
    """After the channel MLP, a LayerNorm over tokens and an MLP four times as wide as they (arXiv 2105.02723)."""

    wants_positions = wants_class_token = True
    layout = Layout(mlp="before", normalised=False)

    def __init__(self, dim: int, heads: int, grid: Grid, *, hidden: int | None = None, **host: Any) -> None:
        super().__init__(dim, heads, grid, hidden=hidden, **host)
        self.norm = nn.LayerNorm(self.tokens)

    def _usual_hidden(self) -> int:
        return 4 * self.tokens

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...]) -> Tensor:
        return super().mix(self.norm(x.mT).mT, mask, grid)


class _TokenMatrix(_BySlot):
    """Holds one matrix over the tokens, with a bias for each. If causal, only its lower triangle counts."""

    supports = (*_BySlot.supports, "causal", "smaller")

    def _add_matrix(self, toeplitz: bool) -> None:
        self.weight = None if toeplitz else nn.Parameter(torch.empty(self.tokens, self.tokens))
        self.offset_table = nn.Parameter(torch.empty(self.geometry.rows, 1)) if toeplitz else None
        self.bias = nn.Parameter(torch.empty(self.tokens))

    def _times_matrix(self, x: Tensor, region: Region) -> Tensor:
        queries, keys = self._slots(region, x.device)
        if self.offset_table is not None:
            matrix = F.embedding(self.geometry.row(*region.tokens(x.device), region.grid), self.offset_table)[..., 0]
        else:
            assert self.weight is not None
            matrix = self.weight if region.shape == self.weight.shape else self.weight[queries][:, keys]
        if self.causal:
            matrix = matrix * (queries[:, None] >= keys)
        return torch.baddbmm(self.bias[queries, None], matrix.expand(x.shape[0], -1, -1), x)


class ResMLP(_TokenMatrix):
    """One matrix over the tokens. Its block has affine norms, and scales both branches (arXiv 2105.03404)."""

    def __init__(self, dim: int, heads: int, grid: Grid, *, scale: float = 0.1, **host: Any) -> None:
        super().__init__(dim, heads, grid, **host)
        if not 0 < scale < math.inf:
            raise ValueError(f"scale must be a finite number above 0, got {scale}")
        self.layout = Layout(norm="affine", scale=scale)
        if not self.causal:
            self.supports = (*_BySlot.supports, "causal")
        self._add_matrix(toeplitz=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        assert self.weight is not None
        nn.init.uniform_(self.weight, -(self.tokens**-0.5), self.tokens**-0.5)
        nn.init.zeros_(self.bias)

    def _mix_region(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        return self._times_matrix(features["x"], region)


class GMLP(_TokenMatrix):
    """Half of a wide hidden layer, mixed over tokens, gates the other. It is the whole block (arXiv 2105.08050).

    `matrix="toeplitz"` has one weight per offset and "dense" one per pair; "auto" is Toeplitz on one axis.
    """

    layout = Layout(mlp="none", eps=1e-6)

    def __init__(
        self, dim: int, heads: int, grid: Grid, *, expansion: int = 6, matrix: str = "auto", **host: Any
    ) -> None:
        super().__init__(dim, heads, grid, **host)
        half = math.ceil(checks.integer("expansion", expansion) * dim / 2)
        checks.one_of("matrix", matrix, ("auto", "dense", "toeplitz"))
        self.up, self.norm, self.down = nn.Linear(dim, 2 * half), nn.LayerNorm(half), nn.Linear(half, dim)
        self._add_matrix(matrix == "toeplitz" or (matrix == "auto" and len(self.geometry.axes) == 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrix in (self.weight, self.offset_table):
            if matrix is not None:
                nn.init.uniform_(matrix, -1e-3 / self.tokens, 1e-3 / self.tokens)
        nn.init.ones_(self.bias)

    def _features(self, x: Tensor) -> Features:
        gated, gate = self._drop(F.gelu(self.up(x))).chunk(2, -1)
        return {"gated": gated, "gate": self.norm(gate)}

    def _gate(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        return self._times_matrix(zero_padded(features["gate"], mask), region)

    def _mix_region(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        return self.down(query_rows(features["gated"], region) * self._gate(features, region, mask))


class AMLP(GMLP):
    """gMLP with one small head of attention, `width` wide, added to its gate."""

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        expansion: int = 6,
        matrix: str = "auto",
        width: int = 64,
        **host: Any,
    ) -> None:
        super().__init__(dim, heads, grid, expansion=expansion, matrix=matrix, **host)
        self.proj = nn.Linear(dim, 3 * checks.integer("width", width), bias=False)
        self.lift = nn.Linear(width, self.down.in_features)

    def _features(self, x: Tensor) -> Features:
        return super()._features(x) | dict(zip("qkv", self.proj(x)[:, None].chunk(3, -1), strict=True))

    def _gate(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        q, k, v = query_rows(features["q"], region), features["k"], features["v"]
        pairs = Pairs(self.geometry, region, None if mask is None else mask[:, None, None])
        attended = relative_attention(Problem(pairs, 1, q.shape[3] ** -0.5, q, k, v))
        return super()._gate(features, region, mask) + self.lift(attended.dense)
