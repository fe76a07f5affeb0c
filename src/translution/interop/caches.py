"""A branch's features ride in a Hugging Face cache as extra columns of the values.

So whatever reorders, crops or copies that cache moves them too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from translution.ops.relative.definition import join_heads


def own_cache(cache: Any) -> Any:
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    if cache is not None and not isinstance(cache, Cache):
        raise TypeError(f"a converted model needs a dynamic or static cache, got {type(cache).__name__}")
    return cache


def newest_last(layer: Any, cache: Any, queries: int, mask: Tensor | None) -> Tensor | None:
    """In a compiled graph, an order of a static cache's slots that has the empty ones first, for the mask to hide.

    Such a cache counts its tokens in a tensor, and cutting it to that length would need a graph for each.
    """
    if cache is None or mask is None or not torch.compiler.is_compiling():
        return None
    seen, slots, axis = cache.get_seq_length(layer.layer_idx), mask.shape[-1], layer.translution.geometry.axes[0]
    if not isinstance(seen, Tensor) or axis.sharing == "absolute" or (slots > axis.size and not axis.any_length):
        return None
    return (torch.arange(slots, device=mask.device) + seen + queries) % slots


def remember(cache: Any, layer: int, order: Tensor | None, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Appends to a cache, and returns its tokens with the newest last: a static cache has empty slots after that."""
    if order is not None:
        k, v = _update(cache, layer, k, v)
        return k[:, :, order], v[:, :, order]
    tokens = int(cache.get_seq_length(layer)) + k.shape[2]
    k, v = _update(cache, layer, k, v)
    return (k, v) if tokens >= k.shape[2] else (k[:, :, :tokens], v[:, :, :tokens])


class Rider:
    """Stands in for the cache in a host's own attention, and stores the new tokens' `columns` with their values.

    After that `columns` also has the `behind` tokens before them.
    """

    def __init__(self, cache: Any, columns: Tensor, behind: int) -> None:
        self.cache, self.columns, self.behind = cache, columns, behind

    def update(self, k: Tensor, v: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        (heads, tokens, width), rank = v.shape[1:], self.columns.shape[2]
        spare = -rank % (8 * heads)  # fused attention on a GPU wants its rows aligned
        columns = F.pad(self.columns, (0, spare)).view(len(v), tokens, heads, -1).transpose(1, 2)
        end = self.cache.get_seq_length(layer) + tokens
        k, wide = _update(self.cache, layer, k, torch.cat([v, columns.to(v.dtype)], 3))
        self.end, self.count = end if isinstance(end, Tensor) else min(end, k.shape[2]), tokens + self.behind
        if isinstance(self.end, Tensor) or torch.compiler.is_compiling() or self.end < self.count:
            slots = self.slots()
            recent = join_heads(wide[..., width:].index_select(2, slots.clamp(min=0))).where(slots[:, None] >= 0, 0)
        else:
            recent = join_heads(wide[:, :, self.end - self.count : self.end, width:])
        self.columns = recent[..., :rank]
        return k, wide[..., :width]

    def slots(self) -> Tensor:
        """Each column's place among the keys, which is negative before the first."""
        return torch.arange(-self.count, 0, device=self.columns.device) + self.end


def _update(cache: Any, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    store: Any = cache.layers[layer] if layer < len(cache.layers) else None
    held = getattr(store, "values", None)
    if held is not None and held.ndim == 4 and held.shape[3] != v.shape[3]:
        if cache.get_seq_length(layer):
            raise ValueError(
                "this cache was filled before conversion, with the adapters off, or by another mixer; start a new one. "
                "PEFT's PREFIX_TUNING and CARTRIDGE fill one, so they do not work on a converted model"
            )
        store.lazy_initialization(k, v)  # it was allocated ahead, at the host's width
    return cache.update(k, v, layer)
