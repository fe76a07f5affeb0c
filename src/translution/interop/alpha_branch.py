"""α's narrow, relative branch, made to share the softmax of somebody else's attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from translution import checks
from translution.geometry import Geometry, Pairs, Region
from translution.layers.alpha import narrow_widths
from translution.layers.core.tables import letters_of
from translution.ops import BACKENDS, relative_attention
from translution.ops.relative.definition import Problem, join_heads

Remember = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# Who attends in the host, before any mask.
_PAST, _ALL = Geometry.create(1, causal=True), Geometry.create(1)


class Branch(nn.Module):
    """`AlphaTranslution` with the host's Q, K and V as its dense branch, and with nothing halved.

    The narrow queries' projection and `up` start at zero, so the host's output does not change. The tables start as
    identities: the branch first learns what all offsets have in common. Its matrices are bare parameters, so that a
    library's initialiser, quantiser or "all linear layers" rule passes them by.
    """

    q_table: nn.Parameter | None
    k_table: nn.Parameter | None
    v_table: nn.Parameter | None
    down: nn.Parameter
    up: nn.Parameter | None

    def __init__(
        self, dim: int, heads: int, head_dim: int, geometry: Geometry, *, rank: int, relative: str, backend: str
    ) -> None:
        """Builds on the meta device: `to_empty` and `reset_parameters` follow once the size is known to fit."""
        super().__init__()
        if not letters_of(relative):
            raise ValueError("relative must hold some of 'q', 'k' and 'v', each once, like 'kv', got ''")
        self.heads, self.rank, self.geometry = heads, checks.integer("rank", rank), geometry
        self.relative = letters_of(relative)
        self.backend = checks.one_of("backend", backend, BACKENDS)
        self.width = width = self.rank * heads
        self.widths = narrow_widths(relative, width)
        shapes: dict[str, tuple[int, ...] | None]
        shapes = {"down": (sum(self.widths), dim), "up": (heads * head_dim, width) if "v" in relative else None}
        shapes |= {f"{letter}_table": (geometry.rows, width, width) if letter in relative else None for letter in "qkv"}
        for name, shape in shapes.items():
            self.register_parameter(name, None if shape is None else nn.Parameter(torch.empty(shape, device="meta")))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = self.down.shape[1] ** -0.5
        self.down.uniform_(-bound, bound)
        self.down[: self.widths[0]] = 0
        if self.up is not None:
            self.up.zero_()
        for table in (self.q_table, self.k_table, self.v_table):
            if table is not None:
                table.zero_().diagonal(dim1=1, dim2=2).fill_(1)

    def options(self) -> dict[str, Any]:
        axes = self.geometry.axes
        return {
            "rank": self.rank,
            "relative": self.relative,
            "sharing": axes[0].sharing,
            "radius": None if axes[0].sharing == "none" else [axis.radius for axis in axes],
            "grid": list(self.geometry.grid),
        }

    def extra_repr(self) -> str:
        return f"rank={self.rank}, relative={self.relative!r}, grid={self.geometry.grid}, rows={self.geometry.rows}"

    def forward(
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        mask: Tensor | None = None,
        causal: bool = False,
        dropout_p: float = 0.0,
        grid: tuple[int, ...] | None = None,
        remember: Remember | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Stands in for the host's scaled dot-product attention.

        Args:
            x: (batch, tokens, dim), from which the host made `q`, `k` and `v`.
            q: (batch, heads, tokens, head_dim). `k` and `v` may have fewer heads, each serving a group.
            mask: boolean or additive, broadcast over (batch, heads, queries, keys). It alone decides who attends.
            causal: whether, with no mask, a token sees only itself and those before it.
            grid: the shape of an image's patches. Tokens between the class token and those are registers.
            remember: appends keys and values to a cache, and returns all that the new tokens can see.

        Returns:
            (batch, tokens, heads × head_dim), and the attention weights if they are needed.
        """
        narrow, registers = linear(x, _as(x.dtype, self.down)), None
        if grid is not None and x.shape[1] > self.geometry.tokens(grid):
            registers = _Registers(x.shape[1], grid, x.device)
            if causal and mask is None:
                mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
            q, k, v, narrow = *(part[:, :, registers.sources] for part in (q, k, v)), narrow[:, registers.sources]
            narrow, mask, grid = narrow * registers.relative, registers.mask(mask), registers.grid
        narrow_q, narrow = narrow.split_with_sizes([self.widths[0], sum(self.widths[1:])], 2)
        if remember is not None:
            k, v, narrow = _through_cache(remember, k, v, narrow)
        narrow_k, narrow_v = narrow.split_with_sizes(self.widths[1:], 2)
        # Fused attention keeps its scores in float32 too. Rounded to 8 bits, a large score is off by a whole unit.
        exact = q.dtype if torch.is_autocast_enabled(q.device.type) else torch.promote_types(q.dtype, torch.float32)
        parts = [part if part.shape[2] else None for part in (narrow_q, narrow_k, narrow_v)]
        tables = [None if t is None else _as(x.dtype, t) for t in (self.q_table, self.k_table, self.v_table)]
        head = self._pairs(q.shape[2], k.shape[2], grid, mask, causal), self.heads, scale
        tensors = _as(exact, q), _as(exact, k), v, *parts, *tables
        mixed, sums, weights = relative_attention(
            Problem._make([*head, *tensors, dropout_p, self.backend, need_weights])
        )
        if self.up is not None:
            mixed = mixed + linear(sums if registers is None else sums * registers.relative, _as(x.dtype, self.up))
        weights = weights if need_weights else None
        if registers is None:
            return mixed, weights
        real = registers.places
        return mixed[:, real], None if weights is None else weights[:, :, real[:, None], real]

    def _pairs(self, queries: int, keys: int, grid: tuple[int, ...] | None, mask: Tensor | None, causal: bool) -> Pairs:
        region = Region((keys,) if grid is None else grid, (keys - queries, keys), ((0, keys),))
        self.geometry.check_fits(region.grid)
        if mask is None:
            return Pairs(self.geometry, region, host=_PAST if causal else _ALL)
        mask = mask[(None,) * (4 - mask.ndim)][..., :keys]  # a static cache's mask also covers its empty slots
        if not mask.is_floating_point():
            return Pairs(self.geometry, region, mask, host=_ALL)
        allowed = mask > -torch.inf  # a row of nothing but −inf has no softmax
        return Pairs(self.geometry, region, allowed, mask.where(allowed, 0), host=_ALL)


class _Registers:
    """Registers have no offsets. They go on extra rows of the grid, among masked tokens, with no narrow part."""

    def __init__(self, tokens: int, grid: tuple[int, ...], device: torch.device) -> None:
        height, width = grid
        prefix = tokens - height * width
        self.grid = (height + math.ceil((prefix - 1) / width), width)
        filler = 1 + math.prod(self.grid) - tokens
        real, every = torch.arange(tokens, device=device), torch.arange(tokens + filler, device=device)
        self.places, self.sources = real + filler * (real >= prefix), (every - filler * (every >= prefix)).clamp(min=0)
        self.relative = ((every == 0) | (every >= prefix + filler))[:, None]
        self.real = (every < prefix) | (every >= prefix + filler)

    def mask(self, mask: Tensor | None) -> Tensor:
        if mask is None:
            return self.real
        mask = mask[(None,) * (4 - mask.ndim)]
        mask = mask[:, :, self.sources % mask.shape[2]][..., self.sources]
        return mask.masked_fill(~self.real, -torch.inf if mask.is_floating_point() else False)


def _as(dtype: torch.dtype, x: Tensor) -> Tensor:
    """In decoding, even a call to `to` that changes nothing is a measurable cost."""
    return x if x.dtype == dtype else x.to(dtype)


def _through_cache(remember: Remember, k: Tensor, v: Tensor, narrow: Tensor) -> tuple[Tensor, ...]:
    """The narrow features ride as extra columns of the values, so whatever reorders or crops a cache moves them too."""
    batch, heads, tokens, width = v.shape
    k, wide = remember(k, torch.cat([v, narrow.view(batch, tokens, heads, -1).transpose(1, 2)], 3))
    v, columns = wide.split_with_sizes([width, wide.shape[3] - width], 3)
    return k, v, join_heads(columns)
