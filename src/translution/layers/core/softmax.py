"""The base of every mixer with a softmax over pairs: its heads, and the checks that turn a call into a `Call`."""

from typing import Any

import torch
from torch import Tensor, nn

from translution import checks
from translution.geometry import Geometry, Pairs, Region
from translution.layers.core.base import ABILITIES, Grid, Mixer, check_mask, head_width
from translution.layers.core.cache import Cache
from translution.layers.core.call import Call
from translution.layers.core.source import Embedding


class SoftmaxMixer(Mixer):
    supports: tuple[str, ...] = tuple(ABILITIES)
    cross_attends = False  # whether a call may give a `source`
    out: nn.Linear

    def __init__(
        self, dim: int, heads: int, geometry: Geometry, head_dim: int | None, kv_heads: int | None, dropout: float
    ) -> None:
        super().__init__(dim, geometry)
        self.heads = checks.integer("heads", heads)
        self.kv_heads = self.heads if kv_heads is None else checks.integer("kv_heads", kv_heads)
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads={heads}, got {kv_heads}")
        self.head_dim = head_width(self.dim, self.heads, head_dim)
        self.inner, self.kv_inner = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.dropout = checks.probability("dropout", dropout)
        self.rope, self.backend = False, "auto"

    def attention_weights(
        self, x: Tensor, *, mask: Tensor | None = None, grid: Grid | None = None, **source: Any
    ) -> Tensor:
        """The weights that `forward` uses, before dropout, as (batch, heads, queries, keys)."""
        return self.forward(x, mask=mask, grid=grid, **source, need_weights=True, dropout=False)[1]

    def extra_repr(self) -> str:
        flags = {"causal": self.geometry.causal, "class_token": self.geometry.class_token, "rope": self.rope}
        extras = "".join(f", {name}=True" for name, value in flags.items() if value)
        grouped = f", kv_heads={self.kv_heads}" * (self.kv_heads != self.heads)
        return f"dim={self.dim}, heads={self.heads}{grouped}, grid={self.geometry.grid}{extras}"

    def _prepare(
        self,
        x: Tensor,
        mask: Tensor | None,
        grid: Grid | None,
        source: Tensor | None = None,
        source_grid: Grid | None = None,
        source_mask: Tensor | None = None,
        *,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
        value_source: Tensor | None = None,
        bias: Tensor | None = None,
        need_weights: bool = False,
        dropout: bool = True,
    ) -> Call:
        """Checks a call. The keywords are the `internal` ones of `forward`, for the models and the adapters.

        Args:
            cache: earlier tokens. `x` then holds the new ones, and `mask` covers all.
            queries: the span of `x`'s tokens to compute outputs for.
            value_source: where the values come from, if not from `source`.
            bias: added to the scores. It broadcasts over (batch, heads, queries, keys).
            need_weights: whether `forward` returns the attention weights too.
            dropout: False turns dropout off in training.
        """
        region = self._region(x, grid, cache, queries)
        self._check_placement("x", x)
        (first, end), (start, stop) = region.keys[0], region.queries
        x = self._zero_padding(x, mask, end)
        pair_mask = (
            None
            if mask is None
            else mask[:, None, None, first:]
            if mask.ndim == 2
            else mask[:, None, start:stop, first:]
        )
        rate = self.dropout if self.training and dropout else 0.0
        options = {"dropout": rate, "backend": self.backend, "need_weights": need_weights}
        pairs = Pairs(self.geometry, region, pair_mask, bias)
        call = Call((x, x, x), pairs, mask, end - x.shape[1], queries, cache, options)
        if source is not None:
            return self._with_source(call, source, value_source, source_grid, source_mask)
        if source_grid is not None or source_mask is not None:
            raise ValueError("source_grid and source_mask describe a source, but source is None")
        return call

    def _with_source(
        self, call: Call, source: Tensor, value_source: Tensor | None, grid: Grid | None, mask: Tensor | None
    ) -> Call:
        x, query_grid, bias = call.inputs[0], call.pairs.region.grid, call.pairs.bias
        if not self.cross_attends:
            raise ValueError(f"{type(self).__name__} takes no source; Translution and AlphaTranslution do")
        if call.cache is not None or call.outputs is not None or (call.mask is not None and call.mask.ndim == 3):
            raise ValueError("with a source, mask is the padding of x alone, and source_mask takes the pairs")
        grid = self._region(
            source, query_grid if grid is None and len(query_grid) > 1 else grid, None, None, "source"
        ).grid
        self._check_placement("source", source)
        if source.shape[0] != x.shape[0] or (value_source is not None and value_source.shape != source.shape):
            raise ValueError(f"the source's keys and values must have one shape, with x's batch of {x.shape[0]}")
        sources = [source] if value_source is None else [source, value_source]
        if mask is not None:
            check_mask("source_mask", mask, source, x.shape[1], source.shape[1])
            sources = [part.where((mask if mask.ndim == 2 else mask.any(1))[..., None], 0) for part in sources]

        common = tuple(map(max, query_grid, grid))
        queries, keys = (Embedding(sizes, common, self.geometry.class_token) for sizes in (query_grid, grid))
        if mask is None and (keys.pads or self.geometry.limited):  # under a max_distance, a query may have no keys
            mask = source.new_ones(source.shape[:2], dtype=torch.bool)
        if mask is not None:
            mask = keys.pad(mask[:, None] if mask.ndim == 2 else queries.pad(mask, 1), 2)[:, None]
        if bias is not None:
            bias = keys.pad(queries.pad(bias.expand(-1, -1, x.shape[1], source.shape[1]), 2), 3)
        x, sources = queries.pad(x, 1), [keys.pad(part, 1) for part in sources]
        pairs = Pairs(self.geometry, Region(common, (0, x.shape[1]), ((0, sources[0].shape[1]),)), mask, bias)
        return call._replace(inputs=(x, sources[0], sources[-1]), pairs=pairs, embeddings=(queries, keys))

    def _check_placement(self, name: str, x: Tensor) -> None:
        bias = getattr(self.out, "bias", None)
        if not isinstance(bias, Tensor):  # a quantised or wrapped Linear makes its own checks
            return
        if x.device != bias.device:
            raise ValueError(f"{name} must be on the layer's device, {bias.device}, got {x.device}")
        if x.dtype != bias.dtype and (x.device.type == "meta" or not torch.is_autocast_enabled(x.device.type)):
            raise TypeError(f"{name} must have the layer's dtype, {bias.dtype}, got {x.dtype}")
