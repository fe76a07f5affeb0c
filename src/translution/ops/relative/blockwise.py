"""Runs a path of the operator in blocks of queries where the input is long."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from translution.geometry import query_blocks
from translution.geometry.blocks import UNBLOCKED_TOKENS
from translution.ops.relative.definition import Attended, Operand, Problem

PIECE = 256  # tokens


def in_blocks(attend: Callable[[Problem], Attended], problem: Problem) -> Attended:
    """Joins `attend`'s results over the blocks of the problem's region.

    Where blocks reach many keys, backward recomputes them one at a time, so that no tokens × tokens tensor is kept.
    """
    pairs = problem.pairs
    blocks = [pairs.region] if problem.need_weights else query_blocks(pairs.reach, pairs.region)
    if blocks == [pairs.region] or not blocks:
        return attend(problem)
    lengths, origin = [block.shape[0] for block in blocks], pairs.region.keys[0][0]
    query_parts = [None if x is None else x.split(lengths, -2) for x in problem.queries]
    # The gradient of a slice is as large as the whole, which would be quadratic over all blocks. A piece's is not.
    shared = problem.values.per_pair is problem.keys.per_pair  # as in the full layer
    key_pieces = [None if x is None else x.split(PIECE, -2) for x in (*problem.keys, *problem.values)[: 4 - shared]]

    def run(index: int) -> tuple[Tensor | None, ...]:
        spans = [(start - origin, stop - origin) for start, stop in blocks[index].keys]
        queries = Operand(*[None if parts is None else parts[index] for parts in query_parts])
        taken = [None if pieces is None else _take(pieces, spans) for pieces in key_pieces]
        keys, values = Operand(taken[0], taken[1]), Operand(taken[2], taken[1 if shared else 3])
        return attend(Problem(queries, keys, values, problem.tables, pairs.within(blocks[index]), *problem[5:]))[:2]

    recompute = torch.is_grad_enabled() and blocks[-1].shape[1] > UNBLOCKED_TOKENS
    recompute = recompute and not torch._C._are_functorch_transforms_active()  # torch.func cannot checkpoint
    # Checkpointing finds the device whose random state it must replay among its arguments.
    anchor = next(x for x in problem.queries if x is not None)
    outputs = [
        checkpoint(lambda _, index: run(index), anchor, index, use_reentrant=False) if recompute else run(index)
        for index in reversed(range(len(blocks)))  # largest first, so that later blocks fit in the memory it frees
    ]
    dense, per_pair = (None if parts[0] is None else torch.cat(parts, 1) for parts in zip(*outputs[::-1], strict=True))
    return Attended(dense, per_pair)


def _take(pieces: tuple[Tensor, ...], spans: list[tuple[int, int]]) -> Tensor:
    parts = [
        pieces[index][..., max(start - index * PIECE, 0) : stop - index * PIECE, :]
        for start, stop in spans
        for index in range(start // PIECE, (stop - 1) // PIECE + 1)
    ]
    return torch.cat(parts, -2)
