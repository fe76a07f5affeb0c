"""Hands a window sum to the Triton kernels in `by_window`. The functions are those of `native`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from translution.geometry.stencil import MAX_AXES, Stencil
from translution.ops import rope
from translution.ops.kernel import KernelError, Maybe
from translution.ops.pairs.triton.launch import launch
from translution.ops.pairs.triton.tiles import Constants, ceil_div, power_of_two
from translution.ops.pairs.upload import is_capturing
from translution.ops.window import by_window
from translution.ops.window.definition import Window, result_dtype

# Lines, most lanes, warps, and the most taps that are unrolled.
TILES = {"window_sums": (32, 32, 4, 9), "window_gradients": (64, 32, 4, 1)}
_PLAIN_HEAD = 64  # how channels are cut without RoPE


class Form(Constants):
    def __init__(self, stencil: Stencil, widths: tuple[int, ...], head_dim: int, tile: tuple[int, ...]) -> None:
        self.channels, self.head, self.taps = sum(widths), head_dim or _PLAIN_HEAD, len(stencil.offsets)
        self.lines, self.lanes = tile[0], min(power_of_two(ceil_div(self.head, 2)), tile[1])
        self.splits = ceil_div(self.head, 2 * self.lanes)  # blocks in a head
        self.blocks = self.splits * sum(ceil_div(width, self.head) for width in widths)
        self.unroll = self.taps if self.taps <= tile[3] else 1
        self.skipped, self.class_token, self.rank = stencil.skipped, stencil.prefix, len(stencil.shape)
        _, self.taps1, self.taps2 = stencil.shape + (1,) * (MAX_AXES - self.rank)
        self.ahead0, self.ahead1, self.ahead2 = stencil.ahead + (0,) * (MAX_AXES - self.rank)


_form = lru_cache(maxsize=256)(Form)
_failures: dict[tuple[str, Form], str] = {}  # Triton would try a failed compile again at every call


def forward(x: Tensor, weight: Maybe, base: Maybe, gate: Maybe, window: Window) -> tuple[Tensor, ...]:
    shape = len(x), window.outputs[1] - window.outputs[0]
    dtype = result_dtype(x, base, gate)
    parts = tuple([x.new_empty((*shape, width), dtype=dtype) for width in window.widths])
    _launch("window_sums", shape[0] * shape[1], x, weight, window, parts, base, gate)
    return parts


def backward(grads: Sequence[Tensor], x: Tensor, weight: Maybe, gate: Maybe, window: Window) -> tuple[Maybe, ...]:
    lines, x_grad, sums = x.shape[0] * x.shape[1], x.new_empty(x.shape), None
    parts = tuple([grad.contiguous() for grad in grads])
    if weight is not None:
        sums = x.new_empty((ceil_div(lines, TILES["window_gradients"][0]), *weight.shape), dtype=torch.float32)
    _launch("window_gradients", lines, x, weight, window, parts, gate, x_grad, sums)
    gate_grad = None if gate is None else forward(x, weight, None, parts[0], window)[0]
    return x_grad, None if sums is None else sums.sum(0), gate_grad


def _launch(kernel: str, lines: int, x: Tensor, weight: Maybe, window: Window, parts: Any, *operands: Any) -> None:
    (stencil, grid, (start, stop), widths, head_dim, position), tile = window[:6], TILES[kernel]
    w = _form(stencil, widths, head_dim, tile)
    if _failures and (kernel, w) in _failures:
        raise KernelError(_failures[kernel, w])
    turns = None
    if head_dim > 1:
        make: Any = _turns.__wrapped__ if is_capturing(x.device) else _turns  # a graph must own what it reads
        turns = make((0, *grid[1:]), stencil.prefix, position + start, stop - start, head_dim // 2, x.device)
    tensors = [None if each is None else each.contiguous() for each in (x, weight, turns, window.documents, *operands)]
    sizes = *x.shape[:2], start, stop - start, *grid, *(1,) * (MAX_AXES - len(grid))
    programs = ceil_div(lines, w.lines) * w.blocks
    try:
        launch(getattr(by_window, kernel), programs, *tensors, parts, widths, *sizes, w, num_warps=tile[2])
    except KernelError as error:
        _failures[kernel, w] = str(error)
        raise


@lru_cache(maxsize=8)
def _turns(grid: tuple[int, ...], prefix: int, start: int, count: int, half: int, device: torch.device) -> Tensor:
    angles = rope.angles(grid, prefix, start, count, half, torch.empty(0, dtype=torch.float64, device=device))
    return torch.stack([angles.cos(), angles.sin()], 1).float()
