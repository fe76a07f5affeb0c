"""The masks that hosts give their attention layers, as the pairs that the depthwise branch may sum over.

Each is a `Sees` once its first arguments are given.
"""

from typing import Any

import torch
from torch import Tensor

_HIDDEN = -100.0  # an additive mask below this leaves a key no weight


def in_order(query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def by_pairs(mask: Any, rider: Any, query: Tensor, key: Tensor) -> Tensor:
    """A boolean or additive mask that broadcasts over (batch, heads, queries, keys), or flex attention's."""
    row, slot = query - query[0], key if rider is None else rider.slots().clamp(min=0)[key]
    if not isinstance(mask, Tensor):
        examples = torch.arange(mask.shape[0], device=key.device)[:, None, None]
        return mask.mask_mod(examples, torch.zeros_like(examples), row, slot)
    mask = mask[(None,) * (4 - mask.ndim)]
    found = mask[:, :, row % mask.shape[2], slot % mask.shape[3]]
    return (found > _HIDDEN if found.is_floating_point() else found).all(1)


def by_padding(mask: Tensor, causal: bool, query: Tensor, key: Tensor) -> Tensor:
    """Flash attention's mask of (batch, keys), which ends with the newest token."""
    real = mask[:, (key - query[-1] - 1).clamp(min=-mask.shape[1])].bool()
    return real & (key <= query) if causal else real


def by_documents(documents: Tensor, causal: bool, query: Tensor, key: Tensor) -> Tensor:
    """`documents` numbers the packed sequences among the new tokens, as (batch, queries)."""
    same = documents[:, query - query[0]] == documents[:, (key - query[0]).clamp(min=0)]
    return same & (key <= query) if causal else same


def packed_documents(keywords: dict[str, Any], x: Tensor) -> Tensor | None:
    """Flash attention has no mask for packed sequences: it takes their ends, or tells them from the positions."""
    if (ends := keywords.get("cu_seq_lens_q")) is not None:
        places = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
        return torch.bucketize(places, ends.to(places), right=True)
    if (positions := keywords.get("position_ids")) is not None and len(x) == 1:
        return (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
    return None
