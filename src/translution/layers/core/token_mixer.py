"""The base of mixers that have no softmax over pairs, users' own included."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from translution.geometry import Geometry, Region
from translution.geometry.documents import each_alone
from translution.layers.core.base import Grid, Mixer, token_span
from translution.layers.core.cache import Cache
from translution.ops.fused.dropout import dropout

Features = dict[str, Tensor]  # per-token tensors by name, with the tokens on the last axis but one


class TokenMixer(Mixer):
    """Subclass this, write `mix`, and pass the class to `register_mixer`.

    The constructor takes `(dim, heads, grid, *, your_options, **host)` and hands all but its own options on. This
    class checks each call, zeroes padded inputs, refuses what is not in `supports`, and gives generation its cache.

    Attributes:
        supports: any of "causal", "class_token", "padding", "left_padding", "pairs", "smaller" and "larger".
        wants_positions: whether a model should add learned absolute positions to its input.
        wants_class_token: whether a ViT should classify from a class token, and not from the mean of the tokens.
        takes_documents: whether a call may give `documents=`. `mix` then gets each document as a row of its own, so
            `supports` must list "padding" and "smaller".
        dim, heads, head_dim, causal, class_token, dropout: as the model gave them.
        tokens: how many tokens the built grid has, with any class token.

    Models are built on the meta device, so `reset_parameters` must draw any parameter that the class holds itself.
    Buffers are refused: use a frozen parameter.

    Raises:
        ValueError: for an option or a call that `supports` does not list.

    Example:
        class Mean(TokenMixer):
            def mix(self, x, mask, grid):
                return x.mean(1, keepdim=True).expand_as(x)

        y = Mean(8, 1, 5)(torch.randn(2, 5, 8))  # (2, 5, 8)
    """

    wants_class_token = False
    _reach: int | None = None  # how many earlier tokens a causal output reads, if not all

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        head_dim: int | None = None,
        causal: bool = False,
        class_token: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(dim, heads, Geometry.create(grid, causal=causal, class_token=class_token), head_dim, dropout)
        self.causal, self.class_token, self.tokens = causal, class_token, self.geometry.tokens(self.geometry.grid)
        for ability, asked in (("causal", causal), ("class_token", class_token)):
            if asked:
                self.require(ability)

    def mix(self, x: Tensor, mask: Tensor | None, grid: tuple[int, ...]) -> Tensor:
        """(batch, tokens, dim) in and out. `x` is zero where the (batch, tokens) `mask` is False."""
        raise NotImplementedError(f"{type(self).__name__} must define mix(self, x, mask, grid)")

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        grid: Grid | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
    ) -> Tensor:
        """Mixes the tokens of `x`. The arguments are those of `Translution`."""
        region = self._region(x, grid, cache, queries)
        first, last = region.keys[0]
        x = self._zero_padding(x, mask, last)
        if mask is not None:
            self.require("padding" if mask.ndim == 2 else "pairs")
            mask = mask[:, first:] if mask.ndim == 2 else mask[:, first:, first:]
        if (documents := self._number_documents(x, documents, cache)) is not None and x.numel():
            return query_rows(self._mix_documents(x, mask, documents), region)
        features = self._features(x)
        if cache is not None:
            features = dict(zip(features, cache.extend([*features.values()], self._reach), strict=True))
        return self._mix_region(features, region, mask)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, grid={self.geometry.grid}" + ", causal=True" * self.causal

    def _features(self, x: Tensor) -> Features:
        """What is computed token by token, and so only once for each while decoding."""
        return {"x": x}

    def _mix_region(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        """The outputs of the region's queries. `features` and `mask` cover its keys."""
        x = features["x"]
        mixed = self.mix(x, mask, region.grid if region.keys[0][0] == 0 else (x.shape[1],))
        if mixed.shape != x.shape:
            raise ValueError(f"{type(self).__name__}.mix must return {tuple(x.shape)}, got {tuple(mixed.shape)}")
        return query_rows(mixed, region)

    def _mix_documents(self, x: Tensor, mask: Tensor | None, documents: Tensor) -> Tensor:
        """The shapes here depend on the ids, so a compiler leaves this part out of its graph."""
        apart = torch.compiler.disable(each_alone) if torch.compiler.is_compiling() else each_alone
        return apart(lambda parts, mask: [self.forward(*parts, mask=mask)], documents, [x], mask, self.causal)[0]

    def _drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout) if self.training and self.dropout else x


def query_rows(x: Tensor, region: Region) -> Tensor:
    """The queries' part of a tensor that has the region's keys on its last axis but one."""
    (start, stop), first = region.queries, region.keys[0][0]
    return x if stop - start == x.shape[-2] else token_span(x, start - first, stop - first)


def zero_padded(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes the padding of (batch, tokens, width) again, after a bias has filled it."""
    return x if mask is None else x * mask[..., None]


def precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
