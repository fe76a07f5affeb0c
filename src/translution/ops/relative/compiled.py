"""The path for a long input under `torch.compile`: all its blocks in one custom op, so that one graph fits any length.

The backward op computes each block again and differentiates it there, so no tokens × tokens tensor is kept.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from translution.geometry import Geometry, Pairs, Region, query_blocks
from translution.geometry.blocks import block_size
from translution.ops.fused import under_compile
from translution.ops.pairs.planning import locate, located
from translution.ops.pairs.primitives import register
from translution.ops.relative import attention, dense, pairwise
from translution.ops.relative.definition import Attended, Operand, Problem, Tables

# The op's first ten inputs have gradients. Of each, the axes that its queries and its keys lie along.
_AXES = {"q": (-2, None), "xq": (-2, None), "k": (None, -2), "xk": (None, -2), "v": (None, -2), "xv": (None, -2)}
_AXES |= {"tq": (None, None), "tk": (None, None), "tv": (None, None), "bias": (-2, -1)}
_OPTIONS = "Tensor? mask, Tensor? seed, int heads, float scale, float dropout, ScalarType? autocast, str host"

Index = tuple[Any, ...]


def supports(problem: Problem) -> bool:
    if not under_compile() or problem.need_weights:
        return False
    return block_size(problem.pairs.reach, problem.pairs.region) is not None


def attend(problem: Problem) -> Attended:
    (v, xv), pairs, tables = problem.values, problem.pairs, problem.tables or Tables(0, None, None, None)
    kind = next(x for x in (v, xv) if x is not None).device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    seed = torch.randint(2**62, (), device="cpu") if problem.dropout else None
    inputs = *problem.queries, *problem.keys, v, xv, *tables[1:], pairs.bias
    options = pairs.mask, seed, tables.heads, problem.scale, problem.dropout, autocast, pairs.reach.text
    out = _blocks(*inputs, *options, *locate(pairs.geometry, pairs.region), problem.backend)
    cut = _dense_width(problem.queries.dense, v, tables.heads)
    return Attended(None if v is None else out[..., :cut], None if xv is None else out[..., cut:])


def _dense_width(q: Tensor | None, v: Tensor | None, heads: int) -> int:
    return 0 if v is None else (heads if q is None else q.shape[1]) * v.shape[3]


def _new_output(*arguments: Any) -> Tensor:
    """Both parts of the result side by side, as (batch, queries, width)."""
    q, xq, _, _, v, xv, _, _, tv, _, _, _, heads, _, _, autocast, *_ = arguments
    queries, values = xq if q is None else q, xv if v is None else v
    width = _dense_width(q, v, heads) + (0 if xv is None else (xv if tv is None else tv).shape[2])
    dtype = values.dtype if values.dtype == torch.float64 else autocast or values.dtype
    return values.new_empty(queries.shape[0], queries.shape[-2], width, dtype=dtype)


def _index(x: Tensor, axes: tuple[int | None, int | None], queries: slice, keys: slice | Tensor) -> Index:
    """A block's part of an input. A bias or a mask may broadcast along either axis."""
    index: list[Any] = [slice(None), slice(None)]
    for axis, part in zip(axes, (queries, keys), strict=True):
        if axis is not None and x.shape[axis] != 1:
            index[axis] = part
    return ..., *index


def _each_block(arguments: Sequence[Any]) -> Iterator[tuple[slice, list[Index], Any]]:
    """Each block's queries, its index into each input that is present, and its result as a function of those parts."""
    inputs, (mask, seed, heads, scale, dropout, autocast, host, *where, backend) = arguments[:10], arguments[10:]
    (geometry, region), reach = located(*where), Geometry.parse(host)
    device = next(x for x in inputs if x is not None).device

    def run(block: Region, allowed: Tensor | None, *parts: Tensor) -> Tensor:
        present = iter(parts)
        q, xq, k, xk, v, xv, *tables, bias = [None if x is None else next(present) for x in inputs]
        operands, pairs = (Operand(q, xq), Operand(k, xk), Operand(v, xv)), Pairs(geometry, block, allowed, bias, reach)
        problem = Problem(*operands, Tables(heads, *tables) if heads else None, pairs, scale, dropout, backend)
        path = attention.attend_block if not heads else dense.attend if dense.supports(problem) else pairwise.attend
        with torch.autocast(device.type, autocast, autocast is not None, cache_enabled=False):
            return torch.cat([x for x in path(problem)[:2] if x is not None], 2)

    with _seeded(seed, device):
        for block in query_blocks(reach, region):
            queries = slice(*(end - region.queries[0] for end in block.queries))
            spans = [(start - region.keys[0][0], stop - region.keys[0][0]) for start, stop in block.keys]
            keys = slice(*spans[0]) if len(spans) == 1 else torch.cat([torch.arange(*s, device=device) for s in spans])
            allowed = None if mask is None else mask[_index(mask, _AXES["bias"], queries, keys)]
            each = zip(inputs, _AXES.values(), strict=True)
            yield (
                queries,
                [_index(x, axes, queries, keys) for x, axes in each if x is not None],
                partial(run, block, allowed),
            )


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """Dropout draws the same numbers in both passes."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, seed is not None, device_type=device.type if others else "cuda"):
        if seed is not None:
            state = torch.Generator(device).manual_seed(int(seed)).get_state()
            torch.get_device_module(device).set_rng_state(state, device) if others else torch.set_rng_state(state)
        yield


def _forward(*arguments: Any) -> Tensor:
    out, inputs = _new_output(*arguments), [x for x in arguments[:10] if x is not None]
    with torch.no_grad():
        for queries, indices, run in _each_block(arguments):
            out[:, queries] = run(*(x[index] for x, index in zip(inputs, indices, strict=True)))
    return out


def _backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """Autograd is off inside an op, but `torch.func` works there."""
    inputs = [x for x in arguments[:10] if x is not None]
    sums = [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]
    for queries, indices, run in _each_block(arguments):
        out, differentiate, *_ = torch.func.vjp(run, *(x[index] for x, index in zip(inputs, indices, strict=True)))
        for total, index, part in zip(sums, indices, differentiate(grad[:, queries].to(out.dtype)), strict=True):
            total[index] += part
    return [total.to(x.dtype) for total, x in zip(sums, inputs, strict=True)]


_blocks = register(
    "attention_blocks",
    ", ".join([*(f"Tensor? {name}" for name in _AXES), _OPTIONS]),
    10,
    _forward,
    _backward,
    _new_output,
)
