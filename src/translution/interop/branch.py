"""α's narrow, relative branch, made to share the softmax of somebody else's attention."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from translution import checks
from translution.geometry import Geometry, Region
from translution.mixers.base import join_heads
from translution.mixers.blockwise import attend_in_blocks, masked_softmax
from translution.mixers.cache import Features
from translution.ops import BACKENDS, pair_scores, pair_values

Remember = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# Only for cutting long inputs into blocks: which keys the host lets a block of queries reach.
_PAST, _ALL = Geometry.create(1, causal=True), Geometry.create(1)


class Branch(nn.Module):
    """Adds `(u·Tq[δ])·(w·Tk[δ])` to a host's scores, and `(Σ a z·Tv[δ])·U` to its values. Nothing is halved.

    `u`'s projection and `U` start at zero, so the host's output does not change. The tables start as identities: the
    branch first learns what all offsets have in common. Its matrices are bare parameters, so that a library's
    initialiser, quantiser or "all linear layers" rule passes them by.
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
        if not isinstance(relative, str) or not relative or sorted(relative) != sorted(set(relative) & set("qkv")):
            raise ValueError(f"relative must hold some of 'q', 'k' and 'v', each once, like 'kv', got {relative!r}")
        self.heads, self.rank, self.geometry = heads, checks.integer("rank", rank), geometry
        self.relative = "".join(letter for letter in "qkv" if letter in relative)
        self.backend = checks.one_of("backend", backend, BACKENDS)
        self.width = width = self.rank * heads
        self.parts = ["u", "w"] * (self.relative != "v") + ["z"] * ("v" in relative)
        shapes: dict[str, tuple[int, ...] | None]
        shapes = {"down": (len(self.parts) * width, dim), "up": (heads * head_dim, width) if "v" in relative else None}
        shapes |= {f"{letter}_table": (geometry.rows, width, width) if letter in relative else None for letter in "qkv"}
        for name, shape in shapes.items():
            self.register_parameter(name, None if shape is None else nn.Parameter(torch.empty(shape, device="meta")))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = self.down.shape[1] ** -0.5
        self.down.uniform_(-bound, bound)
        if "u" in self.parts:
            self.down[: self.width] = 0
        if self.up is not None:
            self.up.zero_()
        for table in (self.q_table, self.k_table, self.v_table):
            if table is not None:
                table.zero_().diagonal(dim1=1, dim2=2).fill_(1)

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
            grid: the shape of an image's patches. Text needs none.
            remember: appends keys and values to a cache, and returns all that the new tokens can see.

        Returns:
            (batch, tokens, heads × head_dim), and the attention weights if they are needed.
        """
        others = dict(zip(self.parts, linear(x, self.down).chunk(len(self.parts), 2), strict=True))
        own = {"u": others.pop("u") * scale} if "u" in others else {}
        if remember is not None:
            k, v, others = _through_cache(remember, k, v, others)
        # Fused attention keeps its scores in float32 too. Rounded to 8 bits, a large score is off by a whole unit.
        exact = q.dtype if torch.is_autocast_enabled(q.device.type) else torch.promote_types(q.dtype, torch.float32)
        own["q"], others["k"], others["v"] = q.to(exact) * scale, k.to(exact), v

        tokens, first = k.shape[2], k.shape[2] - q.shape[2]
        region = Region((tokens,) if grid is None else grid, (first, tokens), ((0, tokens),))
        self.geometry.check_fits(region.grid)
        if mask is not None:
            mask = mask[..., :tokens]  # a static cache's mask also covers its empty slots
            mask = mask.expand(*mask.shape[:-2], *region.shape)

        def weigh(own: Features, others: Features, block: Region) -> Tensor:
            scores = _grouped(own["q"], others["k"].mT)
            if "u" in own:
                tables = self.q_table, self.k_table
                scores = scores + pair_scores(
                    own["u"], others["w"], *tables, self.heads, self.geometry, block, self.backend
                )
            if mask is None:
                allowed = torch.ge(*block.tokens(scores.device)) if causal else None
                weights = masked_softmax(scores, allowed, False)
            else:
                part = mask[..., block.queries[0] - first : block.queries[1] - first, :]
                is_bias = part.is_floating_point()
                weights = (scores + part).softmax(-1) if is_bias else masked_softmax(scores, part, True)
            return dropout(weights.to(v.dtype), dropout_p)

        def mix(weights: Tensor, others: Features, block: Region) -> Tensor:
            dense = join_heads(_grouped(weights, others["v"]))
            if self.v_table is None or self.up is None:
                return dense
            narrow = pair_values(weights, others["z"], self.v_table, self.geometry, block, self.backend)
            return dense + linear(narrow, self.up)

        def attend(own: Features, others: Features, block: Region, _: Tensor | None) -> Tensor:
            return mix(weigh(own, others, block), others, block)

        if need_weights:
            weights = weigh(own, others, region)
            return mix(weights, others, region), weights
        # A block may skip the keys after it only where no mask could let it see them.
        return attend_in_blocks(attend, own, others, _PAST if causal and mask is None else _ALL, region, None), None


def _grouped(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` per head, where each of `b`'s heads serves a group of `a`'s. It does not repeat `b`."""
    batch, heads, rows, width = a.shape
    return (a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, width) @ b).view(batch, heads, rows, b.shape[3])


def _through_cache(remember: Remember, k: Tensor, v: Tensor, narrow: Features) -> tuple[Tensor, Tensor, Features]:
    """The narrow features ride as extra columns of the values, so whatever reorders or crops a cache moves them too."""
    columns = [v, *(x.unflatten(2, (v.shape[1], -1)).transpose(1, 2) for x in narrow.values())]
    k, wide = remember(k, torch.cat(columns, 3))
    v, *columns = wide.split([x.shape[3] for x in columns], 3)
    return k, v, {name: join_heads(x) for name, x in zip(narrow, columns, strict=True)}
