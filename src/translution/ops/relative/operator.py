"""`relative_attention`, and the choice of the path that computes it. `definition.py` says what it is."""

from collections.abc import Callable
from functools import partial

import torch

from translution.geometry import Pairs
from translution.ops.relative import attention, compiled, definition, dense, far_field, pairwise, step
from translution.ops.relative.blockwise import in_blocks
from translution.ops.relative.definition import Attended, Operand, Problem, Tables

PATHS: dict[str, Callable[[Problem], Attended]] = {
    "definition": partial(in_blocks, definition.attend),
    "onnx": definition.attend,
    "attention": attention.attend,
    "decoding step": step.attend,
    "far field": far_field.attend,
    "compiled blocks": compiled.attend,
    "dense kernel": partial(in_blocks, dense.attend),
    "pairwise": partial(in_blocks, pairwise.attend),
}


def relative_attention(
    queries: Operand,
    keys: Operand,
    values: Operand,
    tables: Tables | None,
    pairs: Pairs,
    *,
    scale: float,
    dropout: float = 0.0,
    backend: str = "auto",
    need_weights: bool = False,
) -> Attended:
    """What `definition.attend` computes, by the fastest path that applies. The result names that path."""
    problem = Problem(queries, keys, values, tables, pairs, scale, dropout, backend, need_weights)
    path = _choose_path(problem)
    dense_part, per_pair, weights, _ = PATHS[path](problem)
    return Attended(dense_part, per_pair, weights if need_weights else None, path)


def _choose_path(problem: Problem) -> str:
    if problem.tables is None and not problem.need_weights and problem.backend != "reference":
        return "compiled blocks" if attention.builds_mask(problem.pairs) and compiled.supports(problem) else "attention"
    if (torch.compiler.is_compiling() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export():
        return "onnx"
    if problem.backend == "reference":
        return "definition"
    if step.supports(problem):
        return "decoding step"
    if far_field.supports(problem):
        return "far field"
    if compiled.supports(problem):
        return "compiled blocks"
    return "dense kernel" if dense.supports(problem) else "pairwise"
