"""The path for a long input under `torch.compile`: all its blocks in one custom op, so that one graph fits any length.

The backward op computes each block again and differentiates it there, so no tokens × tokens tensor is kept.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from translution.geometry import Geometry, Pairs, Region
from translution.geometry.pairs import block_size, query_blocks
from translution.ops.kernel import Op, bind, under_compile
from translution.ops.pairs.planning import located
from translution.ops.relative import attention, dense, pairwise
from translution.ops.relative.definition import Attended, Problem

# The op's inputs that have gradients. Of each, what lies along its last two axes: queries, keys, or neither.
_AXES = {"q": "q-", "k": "k-", "v": "k-", "xq": "q-", "xk": "k-", "xv": "k-", "tq": "--", "tk": "--", "tv": "--"}
_AXES["bias"] = "qk"
_MASKS = "Tensor? mask, Tensor? documents"
_OPTIONS = "Tensor? seed, int heads, float scale, float dropout, ScalarType? autocast, str host"


def supports(problem: Problem) -> bool:
    pairs = problem.pairs
    return under_compile() and not problem.need_weights and block_size(pairs.reach, pairs.region) is not None


def attend(problem: Problem) -> Attended:
    (pairs, heads, scale), v, xv = problem[:3], problem.v, problem.xv
    kind = (xv if v is None else v).device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    seed = torch.randint(2**62, (), device="cpu") if problem.dropout else None
    options = seed, heads, scale, problem.dropout, autocast, pairs.reach.text, *pairwise.where(problem)
    out = _blocks(*problem.tensors, pairs.bias, pairs.mask, pairs.documents, *options)
    cut = 0 if v is None else heads * v.shape[3]
    return Attended(None if v is None else out[..., :cut], None if xv is None else out[..., cut:])


def _new_output(*arguments: Any) -> Tensor:
    """Both parts of the result side by side, as (batch, queries, width)."""
    q, _, v, xq, _, xv, _, _, tv, _, _, _, _, heads, _, _, autocast, *_ = arguments
    queries, values = xq if q is None else q, xv if v is None else v
    width = (0 if v is None else heads * v.shape[3]) + (0 if xv is None else tv.shape[2])
    dtype = values.dtype if values.dtype == torch.float64 else autocast or values.dtype
    return values.new_empty(queries.shape[0], queries.shape[-2], width, dtype=dtype)


def _index(x: Tensor, axes: str, along: dict[str, Any]) -> tuple[Any, ...]:
    """A block's part of an input. A bias or a mask may broadcast along either axis."""
    return ..., *(along["-" if size == 1 else axis] for axis, size in zip(axes, x.shape[-2:], strict=True))


def _each_block(arguments: Sequence[Any]) -> Iterator[tuple[slice, list[tuple[Any, ...]], Any]]:
    """Each block's queries, its index into each input that is present, and its result as a function of those parts."""
    *inputs, mask, documents, seed, heads, scale, dropout, autocast, host = arguments[:18]
    *where, backend = arguments[18:]
    (geometry, region), reach = located(*where), Geometry.parse(host)
    device = next(x for x in inputs if x is not None).device

    def run(block: Region, allowed: Tensor | None, *parts: Tensor) -> Tensor:
        present = iter(parts)
        *tensors, bias = [None if x is None else next(present) for x in inputs]
        problem = Problem._make(
            [Pairs(geometry, block, allowed, bias, reach, documents), heads, scale, *tensors, dropout, backend, False]
        )
        path = attention if not problem.has_tables else dense if dense.supports(problem) else pairwise
        with torch.autocast(device.type, autocast, autocast is not None, cache_enabled=False):
            return torch.cat([x for x in path.attend(problem)[:2] if x is not None], 2)

    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, seed is not None, device_type=device.type if others else "cuda"):
        if seed is not None:  # dropout draws the same numbers in both passes
            state = torch.Generator(device).manual_seed(int(seed)).get_state()
            torch.get_device_module(device).set_rng_state(state, device) if others else torch.set_rng_state(state)
        for block in query_blocks(reach, region):
            queries = slice(*(end - region.queries[0] for end in block.queries))
            spans = [(start - region.keys[0][0], stop - region.keys[0][0]) for start, stop in block.keys]
            keys = slice(*spans[0]) if len(spans) == 1 else torch.cat([torch.arange(*s, device=device) for s in spans])
            along = {"q": queries, "k": keys, "-": slice(None)}
            indices = [_index(x, axes, along) for x, axes in zip(inputs, _AXES.values(), strict=True) if x is not None]
            yield queries, indices, partial(run, block, None if mask is None else mask[_index(mask, "qk", along)])


@torch.no_grad()
def _forward(_: Any, *arguments: Any) -> Tensor:
    out, inputs = _new_output(*arguments), [x for x in arguments[:10] if x is not None]
    for queries, indices, run in _each_block(arguments):
        out[:, queries] = run(*(x[index] for x, index in zip(inputs, indices, strict=True)))
    return out


def _backward(_: Any, grads: tuple[Tensor], *arguments: Any) -> list[Tensor | None]:
    """Autograd is off inside an op, but `torch.func` works there."""
    inputs = [x for x in arguments[:10] if x is not None]
    sums = [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]
    for queries, indices, run in _each_block(arguments):
        out, differentiate, *_ = torch.func.vjp(run, *(x[index] for x, index in zip(inputs, indices, strict=True)))
        for total, index, part in zip(sums, indices, differentiate(grads[0][:, queries].to(out.dtype)), strict=True):
            total[index] += part
    return [None if x is None else sums.pop(0).to(x.dtype) for x in arguments[:10]]


_SCHEMA = ", ".join([*(f"Tensor? {name}" for name in _AXES), _MASKS, _OPTIONS, pairwise.WHERE])
_blocks = bind(10, _forward, _backward, Op("attention_blocks", _SCHEMA, _new_output))
