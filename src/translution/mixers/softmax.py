"""The steps of every mixer with a softmax over pairs. A subclass gives the features, the scores and the values."""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from translution import checks
from translution.geometry import Geometry, Region
from translution.mixers.base import ABILITIES, Grid, Mixer, head_width, join_heads, split_heads
from translution.mixers.blockwise import allowed_pairs, attend_in_blocks, mask_of, masked_softmax
from translution.mixers.cache import Cache, Features
from translution.ops import rope as rotary


class SoftmaxMixer(Mixer):
    supports: tuple[str, ...] = tuple(ABILITIES)
    out: nn.Linear

    def __init__(
        self, dim: int, heads: int, geometry: Geometry, head_dim: int | None, rope: bool, dropout: float
    ) -> None:
        super().__init__(dim, geometry)
        self.heads = checks.integer("heads", heads)
        self.head_dim = head_width(self.dim, self.heads, head_dim)
        self.inner = self.heads * self.head_dim
        self.rope = checks.flag("rope", rope)
        self.dropout = checks.probability("dropout", dropout)
        able = {
            "left_padding": not geometry.absolute,
            "smaller": all(axis.sharing != "wrap" for axis in geometry.axes),
            "larger": all(axis.any_length for axis in geometry.axes),
        }
        self.supports = tuple(ability for ability in ABILITIES if able.get(ability, True))

    def why_not(self, ability: str) -> str:
        if self.geometry.absolute:
            return "sharing=absolute ties weights to slots"
        return "its tables fit the grid that it was built for; sharing=clip or sharing=log with a radius fits any"

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        grid: Grid | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
    ) -> Tensor:
        """Mixes the tokens of `x`.

        Args:
            x: (batch, tokens, dim), row-major over the grid, after the class token if there is one.
            mask: True for what takes part: (batch, tokens) for padding, or (batch, tokens, tokens) for pairs.
            grid: this input's shape, if it is not the one built for. A 1-D layer reads it from `x`.
            cache: for the models' own use: earlier tokens. `x` then holds the new ones, and `mask` covers all.
            queries: for the models' own use: the span of `x`'s tokens to compute outputs for.

        Returns:
            (batch, tokens, dim)
        """
        own, others, region = self._prepare(x, mask, grid, cache, queries)
        return self.out(self._attend_region(own, others, region, mask))

    def attention_weights(self, x: Tensor, *, mask: Tensor | None = None, grid: Grid | None = None) -> Tensor:
        """The weights that `forward` uses, before dropout, as (batch, heads, tokens, tokens)."""
        own, others, region = self._prepare(x, mask, grid, None, None)
        return self._weights(own, others, region, mask_of(mask, region))

    def extra_repr(self) -> str:
        flags = {"causal": self.geometry.causal, "class_token": self.geometry.class_token, "rope": self.rope}
        extras = "".join(f", {name}=True" for name, value in flags.items() if value)
        return f"dim={self.dim}, heads={self.heads}, grid={self.geometry.grid}{extras}"

    def _features(self, x: Tensor) -> tuple[Features, Features]:
        """What each token brings as a query, and as a key. "q", "k" and "v" are (batch, heads, tokens, head_dim)."""
        raise NotImplementedError

    def _scores(self, own: Features, others: Features, region: Region) -> Tensor:
        """Scaled scores, as a new (batch, heads, queries, keys) tensor."""
        return (own["q"] * self.head_dim**-0.5) @ others["k"].mT

    def _values(self, weights: Tensor, others: Features, region: Region) -> Tensor:
        """The weighted values, as (batch, queries, heads × head_dim)."""
        return join_heads(weights @ others["v"])

    def _split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        return split_heads(x, self.heads, self.head_dim)

    def _prepare(
        self, x: Tensor, mask: Tensor | None, grid: Grid | None, cache: Cache | None, queries: tuple[int, int] | None
    ) -> tuple[Features, Features, Region]:
        x, region = self._checked_input(x, mask, grid, cache, queries)
        own, others = self._placed_features(x, mask, region, cache)
        if queries is not None:
            own = {name: feature[..., queries[0] : queries[1], :] for name, feature in own.items()}
        if cache is not None:
            others = cache.extend(others, self.geometry.axes[0].max_distance)
        return own, others, region

    def _placed_features(
        self, x: Tensor, mask: Tensor | None, region: Region, cache: Cache | None
    ) -> tuple[Features, Features]:
        """`_features`, and whatever then depends on where the tokens lie."""
        own, others = self._features(x)
        if self.rope:
            start = region.keys[0][1] - x.shape[1]
            own["q"], others["k"] = rotary.rotate(own["q"], others["k"], region.grid, self.geometry.class_token, start)
        return own, others

    def _checked_input(
        self, x: Tensor, mask: Tensor | None, grid: Grid | None, cache: Cache | None, queries: tuple[int, int] | None
    ) -> tuple[Tensor, Region]:
        """Checks a call. Returns `x` with its padding zeroed, and where the queries and keys lie."""
        region = self._region(x, grid, cache, queries)
        bias = self.out.bias
        if x.device != bias.device:
            raise ValueError(f"x must be on the layer's device, {bias.device}, got {x.device}")
        if x.dtype != bias.dtype and (x.device.type == "meta" or not torch.is_autocast_enabled(x.device.type)):
            raise TypeError(f"x must have the layer's dtype, {bias.dtype}, got {x.dtype}")
        return self._zero_padding(x, mask, region.keys[0][1]), region

    def _weights(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        scores = self._scores(own, others, region)
        return masked_softmax(scores, allowed_pairs(self.geometry, region, mask, scores.device), mask is not None)

    def _attend_region(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        return attend_in_blocks(self._attend, own, others, self.geometry, region, mask)

    def _attend(self, own: Features, others: Features, region: Region, mask: Tensor | None) -> Tensor:
        weights = self._weights(own, others, region, mask)
        return self._values(
            dropout(weights, self.dropout) if self.training and self.dropout else weights, others, region
        )
