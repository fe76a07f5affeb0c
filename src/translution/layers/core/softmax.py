"""The base of every mixer with a softmax over pairs: its heads, and the checks that turn a call into a `Call`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry, Pairs, Region
from translution.geometry.rules import Span, renumber
from translution.geometry.stencil import Stencil
from translution.layers.core.base import ABILITIES, Grid, Mixer, check_mask, token_span
from translution.layers.core.cache import Cache
from translution.ops import rope
from translution.ops.relative.definition import Problem
from translution.ops.window.definition import Window

_ABSENT = (None, None, None)


class Extras(NamedTuple):
    """What `attention_weights` and `AsMultiheadAttention` ask of a call beyond its other arguments."""

    value_source: Tensor | None = None  # where the values come from, if not from `source`
    bias: Tensor | None = None  # added to the scores. It broadcasts over (batch, heads, queries, keys).
    need_weights: bool = False  # whether `forward` returns the attention weights too
    dropout: bool = True  # False turns it off in training


NO_EXTRAS = Extras()


class Call(NamedTuple):
    inputs: tuple[Any, Any, Any]  # for the queries, the keys and the values, with any padding zeroed
    pairs: Pairs
    heads: int
    options: tuple[float, str, bool]  # a `Problem`'s dropout, backend and need_weights
    mask: Tensor | None  # as it was given
    start: int  # the number of the input's first token: 0, except in decoding
    outputs: Span | None  # the input's tokens that get an output, if not all
    cache: Cache | None
    places: tuple[Tensor | None, Tensor | None] = (None, None)  # of the real queries and keys, if padded to one grid

    def project(self, linear: Callable[[Tensor], Tensor], widths: Sequence[int]) -> list[Any]:
        """A fused projection's parts for the queries, the keys and the values. A part of width 0 is None."""
        parts: list[Any] = []
        previous = projected = None
        for index, (x, width) in enumerate(zip(self.inputs, widths, strict=True)):
            if width and x is not previous:
                previous, projected = x, linear(x).split_with_sizes(widths, 2)
            parts.append(projected[index] if width and projected else None)
        return parts

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE, on (batch, heads, tokens, head_dim)."""
        return rope.rotate(q, k, self.pairs.region.grid, int(self.pairs.geometry.class_token), self.start)

    def output_rows(self, x: Any) -> Any:
        """The part of `x`, with the input's tokens on its last axis but one, for the tokens that get an output."""
        return x if self.outputs is None or x is None else token_span(x, *self.outputs)

    def window(
        self, x: Tensor, stencil: Stencil, widths: tuple[int, ...], head_dim: int = 0, outputs: Span | None = None
    ) -> tuple[Tensor, Window]:
        """The input of a window sum, after any cached tokens that it reaches, and the window for these `outputs`."""
        grid, mask, (start, stop), held = self.pairs.region.grid, self.mask, outputs or (0, x.shape[1]), 0
        if self.cache is not None:
            held = min(stencil.behind[0], self.start)
            x, grid = self.cache.recent(widths, x, held) if stencil.behind[0] else x, (held + x.shape[1],)
        first = self.start - held
        sees = None if mask is None or mask.ndim == 2 else lambda query, key: mask[:, first + query, first + key]
        outputs, backend = (held + start, held + stop), self.options[1]
        return x, Window(stencil, grid, outputs, widths, head_dim, first, sees, backend, self.pairs.documents)

    def problem(
        self, scale: float, dense: Sequence[Any], per_pair: Sequence[Any] = _ABSENT, tables: Sequence[Any] = _ABSENT
    ) -> Problem:
        """From the parts of Q, K and V. It keeps the queries that get an output, and adds cached keys and values."""
        (q, k, v), (xq, xk, xv) = dense, per_pair
        if self.cache is not None:
            k, xk, v, xv = self.cache.extend([k, xk, v, xv], self.pairs.geometry.axes[0].max_distance)
        q, xq = self.output_rows(q), self.output_rows(xq)
        return Problem._make([self.pairs, self.heads, scale, q, k, v, xq, xk, xv, *tables, *self.options])

    def result(self, y: Tensor, weights: Any) -> Any:
        """What `forward` returns: `y`, with the weights if they were asked for."""
        queries, keys = [slice(None) if places is None else places for places in self.places]
        y = y if self.places[0] is None else y[:, queries]
        return (y, weights[:, :, queries][..., keys]) if self.options[2] else y


class SoftmaxMixer(Mixer):
    supports: tuple[str, ...] = tuple(ABILITIES)
    out: nn.Linear

    def __init__(
        self, dim: int, heads: int, geometry: Geometry, head_dim: int | None, kv_heads: int | None, dropout: float
    ) -> None:
        super().__init__(dim, heads, geometry, head_dim, dropout)
        self.kv_heads = self.heads if kv_heads is None else checks.integer("kv_heads", kv_heads)
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads={heads}, got {kv_heads}")
        self.inner, self.kv_inner = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.rope, self.backend = False, "auto"

    def attention_weights(
        self, x: Tensor, *, mask: Tensor | None = None, grid: Grid | None = None, **source: Any
    ) -> Tensor:
        """The weights that `forward` uses, before dropout, as (batch, heads, queries, keys)."""
        return self.forward(x, mask=mask, grid=grid, **source, extras=Extras(need_weights=True, dropout=False))[1]

    def extra_repr(self) -> str:
        flags = {"causal": self.geometry.causal, "class_token": self.geometry.class_token, "rope": self.rope}
        extras = "".join(f", {name}=True" for name, value in flags.items() if value)
        grouped = f", kv_heads={self.kv_heads}" * (self.kv_heads != self.heads)
        return f"dim={self.dim}, heads={self.heads}{grouped}, grid={self.geometry.grid}{extras}"

    def _prepare(
        self,
        x: Tensor,
        mask: Tensor | None,
        documents: Tensor | None,
        grid: Grid | None,
        cache: Cache | None,
        queries: Span | None,
        extras: Extras,
    ) -> Call:
        region = self._region(x, grid, cache, queries)
        if cache is None or not cache.seen:  # later steps leave it to the Linear
            self._check_placement("x", x)
        (first, end), (start, stop), allowed = region.keys[0], region.queries, None
        x = self._zero_padding(x, mask, end)
        if mask is not None:
            allowed = mask[:, None, None, first:] if mask.ndim == 2 else mask[:, None, start:stop, first:]
        options = self.dropout if self.training and extras.dropout else 0.0, self.backend, extras.need_weights
        pairs = Pairs(self.geometry, region, allowed, extras.bias, None, self._number_documents(x, documents, cache))
        return Call((x, x, x), pairs, self.heads, options, mask, end - x.shape[1], queries, cache)

    def _with_source(
        self, call: Call, source: Tensor | None, grid: Grid | None, mask: Tensor | None, values: Tensor | None
    ) -> Call:
        """Cross-attention. Both grids start at the origin of a common one, and are padded to it past its first axis."""
        if source is None:
            if grid is not None or mask is not None:
                raise ValueError("source_grid and source_mask describe a source, but source is None")
            return call
        x, own, bias, first = call.inputs[0], call.pairs.region.grid, call.pairs.bias, int(self.geometry.class_token)
        if call.pairs.documents is not None:
            raise ValueError("documents cannot go with a source: source_mask takes the pairs")
        if call.cache is not None or call.outputs is not None or (call.mask is not None and call.mask.ndim == 3):
            raise ValueError("with a source, mask is the padding of x alone, and source_mask takes the pairs")
        grid = self._region(source, own if grid is None and len(own) > 1 else grid, None, None, "source").grid
        self._check_placement("source", source)
        if source.shape[0] != x.shape[0] or (values is not None and values.shape != source.shape):
            raise ValueError(f"the source's keys and values must have one shape, with x's batch of {x.shape[0]}")
        sources = [source] if values is None else [source, values]
        if mask is not None:
            check_mask("source_mask", mask, source, x.shape[1], source.shape[1])
            sources = [part.where((mask if mask.ndim == 2 else mask.any(1))[..., None], 0) for part in sources]

        common = tuple(map(max, own, grid))

        def placed(part: Tensor, sizes: tuple[int, ...]) -> tuple[Tensor | None, int]:
            places = renumber(torch.arange(part.shape[1], device=x.device), sizes, common, first)
            return None if sizes[1:] == common[1:] else places, self.geometry.tokens((sizes[0], *common[1:]))

        queries, keys = placed(x, own), placed(source, grid)
        if mask is None and (keys[0] is not None or self.geometry.limited):  # then a query may have no keys
            mask = source.new_ones(source.shape[:2], dtype=torch.bool)
        if mask is not None:
            mask = _spread(mask[:, None] if mask.ndim == 2 else _spread(mask, 1, *queries), 2, *keys)[:, None]
        if bias is not None:
            bias = _spread(_spread(bias.expand(-1, -1, x.shape[1], source.shape[1]), 2, *queries), 3, *keys)
        x, sources = _spread(x, 1, *queries), [_spread(part, 1, *keys) for part in sources]
        pairs = Pairs(self.geometry, Region(common, (0, queries[1]), ((0, keys[1]),)), mask, bias)
        return call._replace(inputs=(x, sources[0], sources[-1]), pairs=pairs, places=(queries[0], keys[0]))

    def _check_placement(self, name: str, x: Tensor) -> None:
        bias = getattr(self.out, "bias", None)
        if not isinstance(bias, Tensor):  # a quantised or wrapped Linear makes its own checks
            return
        if x.device != bias.device:
            raise ValueError(f"{name} must be on the layer's device, {bias.device}, got {x.device}")
        if x.dtype != bias.dtype and (x.device.type == "meta" or not torch.is_autocast_enabled(x.device.type)):
            raise TypeError(f"{name} must have the layer's dtype, {bias.dtype}, got {x.dtype}")


def _spread(x: Tensor, axis: int, places: Tensor | None, size: int) -> Tensor:
    """`x` with `size` tokens on `axis`: its own at these `places`, and zeros between them."""
    if places is None:
        return x
    return torch.index_copy(x.new_zeros(*x.shape[:axis], size, *x.shape[axis + 1 :]), axis, places, x)
