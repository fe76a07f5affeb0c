"""The Synthesizer (arXiv 2005.00743): attention whose scores need not compare tokens."""

import math

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry
from translution.layers.core.base import Grid
from translution.layers.core.cache import Cache
from translution.layers.core.softmax import NO_EXTRAS, Extras, SoftmaxMixer
from translution.ops.relative import pairwise
from translution.ops.relative.definition import Attended, Problem, split_heads
from translution.ops.relative.operator import in_blocks

KINDS = ("dense", "random", "fixed", "factorised-dense", "factorised-random", "dot")


class _Dense(nn.Module):
    """Each token gives its own row of scores, through a hidden layer as wide as a head."""

    def __init__(self, dim: int, heads: int, head_dim: int, tokens: int, factorised: bool) -> None:
        super().__init__()
        # A row is the outer product of `rows` and `columns` scores, which may cover a few slots more than there are.
        self.columns = math.isqrt(tokens - 1) + 1 if factorised else 0
        width = math.ceil(tokens / self.columns) + self.columns if factorised else tokens
        self.hidden = nn.Linear(dim, heads * head_dim)
        self.weight = nn.Parameter(torch.empty(heads, head_dim, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (3 / self.weight.shape[1]) ** 0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        hidden = self.hidden(x).relu().unflatten(2, self.weight.shape[:2]).transpose(1, 2)
        if not self.columns:
            return hidden @ self.weight[..., keys]
        rows, columns = (hidden @ self.weight).tensor_split([-self.columns], -1)
        return (rows[..., None] * columns[..., None, :]).flatten(-2).index_select(-1, keys)


class _Random(nn.Module):
    """Scores that ignore the input: a matrix for each head, or the product of two thin ones."""

    def __init__(self, heads: int, tokens: int, rank: int | None, learned: bool) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.empty(heads, tokens, rank or tokens), requires_grad=learned)
        self.columns = None if rank is None else nn.Parameter(torch.empty(heads, tokens, rank))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 3**0.5 * (1 if self.columns is None else self.rows.shape[2] ** -0.25)  # scores of variance 1
        for factor in self.parameters():
            nn.init.uniform_(factor, -bound, bound)

    def forward(self, x: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        rows = self.rows.index_select(1, queries)
        return (rows.index_select(2, keys) if self.columns is None else rows @ self.columns[:, keys].mT)[None]


class Synthesizer(SoftmaxMixer):
    """`kind` is one of `KINDS`, or a mixture such as "random/dot": a convex sum that each head learns."""

    wants_positions = True

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        kind: str = "dense",
        rank: int = 8,
        head_dim: int | None = None,
        causal: bool = False,
        class_token: bool = False,
        dropout: float = 0.0,
    ) -> None:
        geometry = Geometry.create(grid, causal=causal, class_token=class_token)
        super().__init__(dim, heads, geometry, head_dim, None, dropout)
        self.supports = ("causal", "class_token", "padding", "pairs", "smaller")
        kinds = [
            checks.one_of("kind", part, KINDS) for part in str(kind).replace("factorized", "factorised").split("/")
        ]
        if len(set(kinds)) < len(kinds) or kinds == ["dot"]:
            raise ValueError(f"kind must name a synthetic form, or a mixture of different ones, got {kind!r}")
        tokens, rank = geometry.tokens(geometry.grid), checks.integer("rank", rank)
        self.dot = "dot" in kinds
        self.parts = nn.ModuleList(
            _Dense(dim, heads, self.head_dim, tokens, part != "dense")
            if part.endswith("dense")
            else _Random(heads, tokens, rank if part == "factorised-random" else None, part != "fixed")
            for part in kinds
            if part != "dot"
        )
        self.shares = nn.Parameter(torch.zeros(len(kinds), heads)) if len(kinds) > 1 else None  # the dot product's last
        self.proj = nn.Linear(dim, (3 if self.dot else 1) * self.inner, bias=False)
        self.out = nn.Linear(self.inner, dim)

    def reset_parameters(self) -> None:
        if self.shares is not None:
            nn.init.zeros_(self.shares)

    def why_not(self, ability: str) -> str:
        return "its scores belong to slots"

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        grid: Grid | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """(batch, tokens, dim) in and out. The arguments are those of `Translution`."""
        call = self._prepare(x, mask, documents, grid, cache, queries, extras)
        parts = call.project(self.proj, [self.inner * self.dot, self.inner * self.dot, self.inner])
        qkv = [None if part is None else split_heads(part, self.head_dim) for part in parts]
        mixed = in_blocks(self._attend, call.problem(self.head_dim**-0.5, qkv, (call.inputs[0], None, None)))
        return call.result(self.out(mixed.dense), mixed.weights)

    def _attend(self, problem: Problem) -> Attended:
        x, v = problem.xq, problem.v
        terms = [part(x, *self._slots(problem.pairs.region, x.device)) for part in self.parts]
        if self.dot:
            terms.append(pairwise.scores(problem))
        scores = terms[0]
        if self.shares is not None:
            shares = self.shares.softmax(0)[..., None, None]
            scores = sum((term * share for term, share in zip(terms[1:], shares[1:], strict=True)), scores * shares[0])
        scores = scores.expand(x.shape[0], -1, -1, -1).to(v.dtype).contiguous()
        return pairwise.weigh_values(problem, pairwise.softmax(problem, scores))
