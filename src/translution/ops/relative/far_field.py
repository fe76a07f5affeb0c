"""The path for long causal sequences under `clip` or `log` sharing, where all far pairs use a table's last row.

That row projects each token once, so the far pairs are ordinary fused attention. The near pairs form a band, which runs
on the primitives in chunks. PyTorch's attention returns no differentiable log-sum-exp to join the two by. So it gets
one more key, whose score is the band's log-sum-exp: that key's weight is then the band's share of the joint softmax.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.geometry import Pairs, Region
from translution.geometry.pairs import UNBLOCKED_TOKENS
from translution.ops.relative import attention, pairwise
from translution.ops.relative.definition import Attended, Problem, join_heads, repeat_heads, split_heads

FEWEST_TOKENS = 256
SMALLEST_CHUNK = 16
TOKENS_PER_OFFSET = 8  # of the band, below which too few pairs are far


def supports(problem: Problem) -> bool:
    pairs = problem.pairs
    geometry, (start, tokens) = pairs.geometry, pairs.region.queries
    if not problem.has_tables or problem.dropout or problem.need_weights or pairs.bias is not None:
        return False
    if len(geometry.axes) > 1 or not (geometry.causal and pairs.reach.causal) or geometry.axes[0].shared_from is None:
        return False
    # A compiled graph already depends on whether the input runs in blocks, and should depend on nothing more.
    fewest = UNBLOCKED_TOKENS if torch.compiler.is_compiling() else FEWEST_TOKENS
    return (
        tokens > max(fewest, TOKENS_PER_OFFSET * geometry.axes[0].shared_from)
        and start == 0
        and pairs.is_square
        and pairs.documents is None
        and (pairs.mask is None or pairs.mask.shape[1:] == (1, 1, tokens))
    )


def attend(problem: Problem) -> Attended:
    band: Any = problem.pairs.geometry.axes[0].shared_from
    heads, mask = problem.heads, problem.pairs.mask
    q, k, v = (_by_last_row(heads, *problem.tensors[part::3]) for part in range(3))
    q, k, v = (pairwise.autocast(x.to(v.dtype)) for x in (q * problem.scale, k, v))
    batch, _, tokens, width = v.shape
    blocked = -min(torch.finfo(v.dtype).max / 4, 1e30)  # a score that gets no weight, and stays finite
    log_sum, weigh_band = _score_band(problem, band, blocked / 2)

    # Three more channels: the log-sum-exp in two parts, as 16 bits would round it, and a score for padded keys.
    high = log_sum.detach().to(q.dtype)
    q_extra = torch.stack([high, (log_sum - high).to(q.dtype), torch.ones_like(high)], -1)
    k_extra = k.new_zeros(*k.shape[:3], 3)
    if mask is not None:
        k_extra[..., 2] = torch.where(mask[:, 0], 0.0, blocked)
    wide = (max(q.shape[3], width) + 3 + 7) // 8 * 8  # CUDA's fused kernels need a multiple of 8
    q, k, v = _widen(q, wide, q_extra), _widen(k, wide, k_extra), _widen(v, wide, v.new_zeros(*v.shape[:3], 3))
    extra = F.pad(q.new_ones(2), (wide - 3, 1)).expand(batch, heads, 1, wide)

    # With the extra key first, and the queries moved up by the band, the causal mask is the usual one.
    k, v = (torch.cat([extra, x[:, :, : tokens - band]], 2) for x in (k, v))
    causal = Pairs(problem.pairs.geometry, problem.pairs.geometry.all_pairs((k.shape[2],)))
    (far,) = attention.by_head(q[:, :, band - 1 :], k, v, causal, 1.0, 0.0, problem.backend)
    near = weigh_band(F.pad(far[..., -2:-1], (0, 0, band - 1, 0), value=1))
    cut = 0 if problem.v is None else problem.v.shape[3]
    dense, per_pair = (
        None if part is None else part + F.pad(join_heads(rest), (0, 0, band - 1, 0))
        for part, rest in zip(near, (far[..., :cut], far[..., cut:width]), strict=True)
    )
    return Attended(dense, per_pair)


def _widen(x: Tensor, width: int, last: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(*x.shape[:3], width - x.shape[3] - last.shape[3]), last], 3)


def _by_last_row(heads: int, dense: Tensor | None, per_pair: Tensor | None, table: Tensor | None) -> Tensor:
    """Both parts of the queries, the keys or the values as one of ordinary attention, (batch, heads, tokens, width)."""
    parts = [] if dense is None else [repeat_heads(dense, heads)]
    if per_pair is not None:
        projected = per_pair if table is None else per_pair @ table[-1]
        parts.append(split_heads(projected, projected.shape[2] // heads))
    return torch.cat(parts, 3) if len(parts) > 1 else parts[0]


def _score_band(problem: Problem, band: int, floor: float) -> tuple[Tensor, Callable[[Tensor], list[Tensor | None]]]:
    """The log-sum-exp over the offsets below `band`, and a function from their share of the softmax to their outputs.

    Chunks of queries, each with the keys that it reaches, are stacked as one batch. With no key, the sum is `floor`.
    """
    pairs, some = problem.pairs, problem.xv if problem.v is None else problem.v
    tokens, size, halo = pairs.region.queries[1], max(SMALLEST_CHUNK, band), band - 1
    chunks = (tokens + size - 1) // size

    def stacked(x: Tensor, before: int) -> Tensor:
        """(batch, ..., tokens, width) as (batch × chunks, ..., before + size, width)."""
        x = F.pad(x, (0, 0, size, chunks * size - tokens)).unflatten(-2, (chunks + 1, size)).movedim(-3, 1)
        return torch.cat([x[:, :-1, ..., size - before :, :], x[:, 1:]], -2).flatten(0, 1)

    parts = zip(problem.tensors[:6], (0, halo, halo) * 2, strict=True)
    tensors: list[Any] = [None if x is None else stacked(x, before) for x, before in parts]
    tensors += [None if table is None else table[:-1] for table in problem.tensors[6:]]
    batch, present = some.shape[0], some.new_ones((1, 1, 1, tokens), dtype=torch.bool)
    present = stacked((present if pairs.mask is None else pairs.mask).expand(batch, 1, 1, tokens).mT, halo).mT
    region = Region((halo + size,), (halo, halo + size), ((0, halo + size),))
    near_pairs = Pairs(pairs.geometry.nearer_than(band), region, present)
    near = Problem(near_pairs, problem.heads, problem.scale, *tensors)._replace(backend=problem.backend)

    scores = pairwise.scores(near)
    allowed: Any = near_pairs.allowed(some.device)
    precise = scores.to(torch.promote_types(scores.dtype, torch.float32)).masked_fill(~allowed, floor)
    weights, (top, place) = precise.softmax(-1), precise.max(-1, keepdim=True)
    log_sum = top - weights.gather(-1, place).log()  # `logsumexp` would keep the scores for the backward pass

    def weigh(share: Tensor) -> list[Tensor | None]:
        out = pairwise.weigh_values(near, (weights * stacked(share, 0)).where(allowed, 0).to(scores.dtype))
        return [None if x is None else x.unflatten(0, (batch, chunks)).flatten(1, 2)[:, :tokens] for x in out[:2]]

    return log_sum.unflatten(0, (batch, chunks)).transpose(1, 2).flatten(2)[:, :, :tokens], weigh
