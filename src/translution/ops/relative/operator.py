"""`relative_attention`, the choice of the path that computes it, and the blocks that a long input runs in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from translution.geometry.pairs import UNBLOCKED_TOKENS, query_blocks
from translution.ops.relative import attention, compiled, definition, dense, far_field, packed, pairwise, step
from translution.ops.relative.definition import Attended, Problem

PIECE = 256  # tokens


def relative_attention(problem: Problem) -> Attended:
    """What `definition.attend` computes, by the fastest path that applies."""
    if not problem.has_tables and not problem.need_weights and problem.backend != "reference":
        if not attention.builds_mask(problem.pairs) or attention.has_kernel(problem):
            return attention.attend(problem)
        return compiled.attend(problem) if compiled.supports(problem) else in_blocks(attention.attend, problem)
    if (torch.compiler.is_compiling() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export():
        return definition.attend(problem)
    if problem.backend == "reference":
        return in_blocks(definition.attend, problem)
    if packed.supports(problem):
        return packed.attend(relative_attention, problem)
    for path in (step, far_field, compiled):
        if path.supports(problem):
            return path.attend(problem)
    return in_blocks(dense.attend if dense.supports(problem) else pairwise.attend, problem)


def in_blocks(attend: Callable[[Problem], Attended], problem: Problem) -> Attended:
    """Joins `attend`'s results over the blocks of the problem's region.

    Where blocks reach many keys, backward recomputes them one at a time, so that no tokens × tokens tensor is kept.
    """
    if packed.supports(problem):
        return packed.attend(partial(in_blocks, attend), problem)
    pairs, (q, k, v, xq, xk, xv, *_) = problem.pairs, problem.tensors
    blocks = [pairs.region] if problem.need_weights else query_blocks(pairs.reach, pairs.region)
    if blocks == [pairs.region] or not blocks:
        return attend(problem)
    lengths, origin = [block.shape[0] for block in blocks], pairs.region.keys[0][0]
    queries = {name: x.split(lengths, -2) for name, x in (("q", q), ("xq", xq)) if x is not None}
    # The gradient of a slice is as large as the whole, which would be quadratic over all blocks. A piece's is not.
    keys = {"k": k, "v": v, "xk": xk, "xv": None if xv is xk else xv}  # in the full layer those two are one
    pieces = {name: x.split(PIECE, -2) for name, x in keys.items() if x is not None}

    def run(_: Tensor, index: int) -> tuple[Any, ...]:
        """Checkpointing finds the device whose random state it must replay in the first argument."""
        spans = [(start - origin, stop - origin) for start, stop in blocks[index].keys]
        parts: dict[str, Any] = {name: _take(x, spans) for name, x in pieces.items()}
        parts |= {name: x[index] for name, x in queries.items()} | ({"xv": parts.get("xk")} if xv is xk else {})
        return attend(problem._replace(pairs=pairs.within(blocks[index]), **parts))[:2]

    recompute = torch.is_grad_enabled() and blocks[-1].shape[1] > UNBLOCKED_TOKENS
    recompute = recompute and not torch._C._are_functorch_transforms_active()  # torch.func cannot checkpoint
    some = xq if q is None else q
    outputs = [
        checkpoint(run, some, index, use_reentrant=False) if recompute else run(some, index)
        for index in reversed(range(len(blocks)))  # largest first, so that later blocks fit in the memory it frees
    ]
    return Attended(*[None if parts[0] is None else torch.cat(parts, 1) for parts in zip(*outputs[::-1], strict=True)])


def _take(pieces: tuple[Tensor, ...], spans: list[tuple[int, int]]) -> Tensor:
    parts = [
        pieces[index][..., max(start - index * PIECE, 0) : stop - index * PIECE, :]
        for start, stop in spans
        for index in range(start // PIECE, (stop - 1) // PIECE + 1)
    ]
    return torch.cat(parts, -2)
