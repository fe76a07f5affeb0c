"""The path for packed documents that no kernel knows of: each runs alone, so no pair across two is ever computed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from translution.geometry import Pairs
from translution.geometry.documents import each_alone
from translution.geometry.pairs import UNBLOCKED_TOKENS
from translution.ops.kernel import are_real
from translution.ops.relative.definition import Attended, Problem

FEWEST_TOKENS = 256  # up to here a mask costs less. A GPU waits for longer inputs, as reading the ids stalls it.


def supports(problem: Problem) -> bool:
    pairs = problem.pairs
    if pairs.documents is None or problem.need_weights or pairs.bias is not None or problem.backend == "reference":
        return False
    if not are_real(*problem.tensors) or not pairs.is_square or pairs.documents.is_meta:
        return False
    return pairs.region.shape[1] > (FEWEST_TOKENS if pairs.documents.is_cpu else UNBLOCKED_TOKENS)


def attend(inner: Callable[[Problem], Attended], problem: Problem) -> Attended:
    geometry, mask = problem.pairs.geometry, problem.pairs.mask
    documents: Any = problem.pairs.documents

    def run(parts: list[Any], mask: Tensor | None) -> tuple[Any, ...]:
        region = geometry.all_pairs((next(x for x in parts if x is not None).shape[-2],))
        mask = None if mask is None else mask[:, None, None] if mask.ndim == 2 else mask[:, None]
        return inner(Problem._make([Pairs(geometry, region, mask), *problem[1:3], *parts, *problem[9:]]))[:2]

    mask = None if mask is None else mask[:, 0, 0] if mask.shape[2] == 1 else mask[:, 0]
    return Attended(*each_alone(run, documents, problem.tensors[:6], mask, geometry.causal))
