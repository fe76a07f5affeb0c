"""Rotary positions (arXiv 2104.09864) on a grid of any rank."""

import torch
from torch import Tensor

from translution.geometry.rules import coordinates

BASE = 10_000.0
_ENDLESS = 2**62  # the first axis: in decoding, `grid` covers only the latest tokens


def check_width(head_dim: int, rank: int) -> None:
    if head_dim % 2 or head_dim < 2 * rank:
        raise ValueError(f"RoPE on {rank} axes needs an even head_dim of at least {2 * rank}, got {head_dim}")


def angles(grid: tuple[int, ...], prefix: int, start: int, count: int, half: int, like: Tensor) -> Tensor:
    """(count, half), for the tokens from number `start` on. The axes share them evenly, in order."""
    device, dtype = like.device, torch.promote_types(like.dtype, torch.float32)
    position = (torch.arange(start, start + count, device=device) - prefix).clamp(min=0)
    parts = []
    for axis, coordinate in enumerate(coordinates(position, (_ENDLESS, *grid[1:]))):
        share = half // len(grid) + (axis < half % len(grid))
        parts.append(coordinate[:, None] * BASE ** (torch.arange(share, device=device, dtype=dtype) / -share))
    return torch.cat(parts, 1)


def rotate(q: Tensor, k: Tensor, grid: tuple[int, ...], prefix: int, start: int) -> tuple[Tensor, Tensor]:
    """Turns (batch, heads, tokens, head_dim) queries and keys whose first token has the number `start`.

    Channel `t` pairs with `t + head_dim // 2`. The `prefix` tokens are not turned, nor an odd head's last channel.
    """
    half = q.shape[-1] // 2
    turns = angles(grid, prefix, start, max(q.shape[-2], k.shape[-2]), half, q)
    cosines, sines = turns.cos().to(q.dtype), turns.sin().to(q.dtype)

    def turn(x: Tensor) -> Tensor:
        cos, sin = cosines[: x.shape[-2]], sines[: x.shape[-2]]
        a, b, odd = x.split([half, half, x.shape[-1] % 2], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, odd], -1)

    return turn(q), turn(k)
