"""Runs softmax attention over a region, in blocks of queries where the input is long."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from translution.geometry import Geometry, Region, query_blocks
from translution.geometry.blocks import UNBLOCKED_TOKENS
from translution.mixers.cache import Features

Attend = Callable[[Features, Features, Region, Tensor | None], Tensor]

PIECE = 256  # tokens


def mask_of(mask: Tensor | None, region: Region) -> Tensor | None:
    """The region's part of a mask over all tokens, ready to broadcast over (batch, heads, queries, keys)."""
    if mask is None:
        return None
    rows = mask[:, None] if mask.ndim == 2 else mask[:, region.queries[0] : region.queries[1]]
    return torch.cat([rows[..., start:stop] for start, stop in region.keys], -1)[:, None]


def allowed_pairs(geometry: Geometry, region: Region, mask: Tensor | None, device: torch.device) -> Tensor | None:
    """The pairs that both the geometry and the region's mask allow, or None if that is all of them."""
    if not geometry.limited and (not geometry.causal or region.keys[-1][1] <= region.queries[0] + 1):
        return mask
    attends = geometry.attends(*region.tokens(device), region.grid)
    return attends if mask is None else attends & mask


def masked_softmax(scores: Tensor, allowed: Tensor | None, maybe_empty: bool) -> Tensor:
    """Softmax over the allowed keys, and zeros for a query that has none. It overwrites `scores`."""
    if allowed is None:
        return scores.softmax(-1)
    some = allowed.any(-1, keepdim=True) if maybe_empty else None
    blocked = ~allowed if some is None else ~allowed & some
    # Unlike masked_fill, adding costs nothing in the backward pass.
    weights = scores.add_(scores.new_zeros(blocked.shape).masked_fill_(blocked, -torch.inf)).softmax(-1)
    return weights if some is None else weights * some


def fused_attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, rate: float, maybe_empty: bool) -> Tensor:
    """PyTorch's attention over the allowed keys, with zeros for a query that has none."""
    if allowed is None or not maybe_empty:
        return scaled_dot_product_attention(q, k, v, allowed, rate)
    some = allowed.any(-1, keepdim=True)
    return scaled_dot_product_attention(q, k, v, allowed | ~some, rate) * some


def attend_in_blocks(
    attend: Attend, queries: Features, keys: Features, geometry: Geometry, region: Region, mask: Tensor | None
) -> Tensor:
    """Joins `attend`'s (batch, queries, width) results over the blocks of a region.

    Where blocks reach many keys, backward recomputes them one at a time, so that no tokens × tokens tensor is kept.
    """
    blocks = query_blocks(geometry, region)
    if blocks == [region]:
        return attend(queries, keys, region, mask_of(mask, region))
    lengths, origin = [block.shape[0] for block in blocks], region.keys[0][0]
    query_parts = {name: x.split(lengths, -2) for name, x in queries.items()}
    # The gradient of a slice is as large as the whole, which would be quadratic over all blocks. A piece's is not.
    key_pieces = {name: x.split(PIECE, -2) for name, x in keys.items()}

    def run(index: int) -> Tensor:
        block = blocks[index]
        spans = [(start - origin, stop - origin) for start, stop in block.keys]
        own_keys = {name: _take(pieces, spans) for name, pieces in key_pieces.items()}
        own_queries = {name: parts[index] for name, parts in query_parts.items()}
        return attend(own_queries, own_keys, block, mask_of(mask, block))

    recompute = torch.is_grad_enabled() and blocks[-1].shape[1] > UNBLOCKED_TOKENS
    # Checkpointing finds the device whose random state it must replay among its arguments.
    anchor = next(iter(queries.values()))
    outputs = [
        checkpoint(lambda _, index: run(index), anchor, index, use_reentrant=False) if recompute else run(index)
        for index in reversed(range(len(blocks)))  # largest first, so that later blocks fit in the memory it frees
    ]
    return torch.cat(outputs[::-1], 1)


def _take(pieces: tuple[Tensor, ...], spans: list[tuple[int, int]]) -> Tensor:
    parts = [
        pieces[index][..., max(start - index * PIECE, 0) : stop - index * PIECE, :]
        for start, stop in spans
        for index in range(start // PIECE, (stop - 1) // PIECE + 1)
    ]
    return torch.cat(parts, -2)
