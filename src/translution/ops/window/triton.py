"""Hands the tensors of `ops/window.py` to the kernels in `by_window`. The functions are those of `window_kernel`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from translution.geometry import Neighbours, Stencil
from translution.geometry.stencil import MAX_AXES
from translution.ops import rope as rotary
from translution.ops.errors import KernelError
from translution.ops.pairs.triton.launch import launch
from translution.ops.pairs.triton.tiles import ceil_div, power_of_two
from translution.ops.pairs.upload import is_capturing
from translution.ops.window import by_window
from translution.ops.window.window_kernel import check_gating, check_weight

# Lines, most lanes, warps, and the most taps that are unrolled.
TILES = {"window_sums": (32, 32, 4, 9), "window_gradients": (64, 32, 4, 1)}
_PLAIN_HEAD = 64  # how channels are cut without RoPE


@dataclass(frozen=True)
class Form:
    """A kernel's compile-time constants."""

    channels: int
    head: int
    lines: int
    lanes: int
    splits: int  # blocks in a head
    blocks: int
    taps: int
    unroll: int
    skipped: int
    class_token: int
    rank: int
    taps1: int
    taps2: int
    ahead0: int
    ahead1: int
    ahead2: int


_failures: dict[tuple[str, Form], str] = {}  # Triton would try a failed compile again at every call


def forward(
    x: Tensor,
    weight: Tensor | None,
    near: Neighbours,
    widths: tuple[int, ...],
    rope: tuple[int, int] = (0, 0),
    *,
    base: Tensor | None = None,
    gate: Tensor | None = None,
) -> tuple[Tensor, ...]:
    shape = len(x), near.outputs[1] - near.outputs[0]
    check_gating((*shape, *widths), base, gate)
    dtype = x.dtype if gate is None else gate.dtype if base is None else torch.promote_types(base.dtype, gate.dtype)
    parts = tuple([x.new_empty((*shape, width), dtype=dtype) for width in widths])
    _launch("window_sums", shape[0] * shape[1], x, weight, near, rope, (base, gate), parts)
    return parts


def backward(
    grads: Sequence[Tensor],
    x: Tensor,
    weight: Tensor | None,
    near: Neighbours,
    rope: tuple[int, int] = (0, 0),
    gate: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    lines, x_grad, sums = x.shape[0] * x.shape[1], x.new_empty(x.shape), None
    parts = tuple([grad.contiguous() for grad in grads])
    if weight is not None:
        sums = x.new_empty((ceil_div(lines, TILES["window_gradients"][0]), *weight.shape), dtype=torch.float32)
    _launch("window_gradients", lines, x, weight, near, rope, (gate, x_grad, sums), parts)
    gate_grad = None if gate is None else forward(x, weight, near, (x.shape[2],), gate=parts[0])[0]
    return x_grad, None if sums is None else sums.sum(0), gate_grad


def _launch(
    kernel: str,
    lines: int,
    x: Tensor,
    weight: Tensor | None,
    near: Neighbours,
    rope: tuple[int, int],
    operands: tuple[Tensor | None, ...],
    parts: tuple[Tensor, ...],
) -> None:
    (stencil, grid, (start, stop), _), (head_dim, position), tile = near, rope, TILES[kernel]
    widths = tuple([part.shape[2] for part in parts])
    w = _form(stencil, widths, head_dim, tile)
    check_weight((w.taps, w.channels), x, weight)
    if _failures and (kernel, w) in _failures:
        raise KernelError(_failures[kernel, w])
    turns = None
    if head_dim > 1:
        make: Any = _turns.__wrapped__ if is_capturing(x.device) else _turns  # a graph must own what it reads
        turns = make((0, *grid[1:]), stencil.class_token, position + start, stop - start, head_dim // 2, x.device)
    tensors = [None if each is None else each.contiguous() for each in (x, weight, turns, *operands)]
    sizes = *x.shape[:2], start, stop - start, *grid, *(1,) * (MAX_AXES - len(grid))
    programs = ceil_div(lines, w.lines) * w.blocks
    try:
        launch(getattr(by_window, kernel), programs, *tensors, parts, widths, *sizes, w, num_warps=tile[2])
    except KernelError as error:
        _failures[kernel, w] = str(error)
        raise


@lru_cache(maxsize=8)
def _turns(grid: tuple[int, ...], class_token: bool, start: int, count: int, half: int, device: torch.device) -> Tensor:
    angles = rotary.angles(grid, class_token, start, count, half, device, torch.float64)
    return torch.stack([angles.cos(), angles.sin()], 1).float()


@lru_cache(maxsize=256)
def _form(stencil: Stencil, widths: tuple[int, ...], head_dim: int, tile: tuple[int, ...]) -> Form:
    head, taps, missing = head_dim or _PLAIN_HEAD, len(stencil.offsets), MAX_AXES - len(stencil.shape)
    lanes = min(power_of_two(ceil_div(head, 2)), tile[1])
    splits = ceil_div(head, 2 * lanes)
    shape, ahead = stencil.shape + (1,) * missing, stencil.ahead + (0,) * missing
    return Form(
        channels=sum(widths),
        head=head,
        lines=tile[0],
        lanes=lanes,
        splits=splits,
        blocks=splits * sum(ceil_div(width, head) for width in widths),
        taps=taps,
        unroll=taps if taps <= tile[3] else 1,
        skipped=stencil.skipped,
        class_token=int(stencil.class_token),
        rank=len(stencil.shape),
        taps1=shape[1],
        taps2=shape[2],
        ahead0=ahead[0],
        ahead1=ahead[1],
        ahead2=ahead[2],
    )
