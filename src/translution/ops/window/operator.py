"""Depthwise sums over a window of offsets, with the RoPE or the gate that follows them.

    window_sum(x, weight)_i = Σ_δ x_{i−δ} ⊙ weight[δ]

Tensors are (batch, tokens, channels). Each function is one native or Triton kernel, or else stock PyTorch.
"""

import math
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.geometry import Neighbours, Stencil
from translution.geometry.stencil import MAX_AXES
from translution.ops import dispatch, probe, rope
from translution.ops.fused import are_real, can_run, run_kernel, under_compile
from translution.ops.pairs import triton
from translution.ops.relative.definition import join_heads, split_heads
from translution.ops.window import window_kernel
from translution.ops.window.history import History

_CONVOLVE = (F.conv1d, F.conv2d, F.conv3d)
_KERNEL_DTYPES = (torch.float32, torch.float64)
_MOST_TRITON_TAPS = 64  # past this, the partial sums of the weight's gradient would outgrow the input


def convolve_and_rotate(
    x: Tensor,
    weight: Tensor | None,
    near: Neighbours,
    history: History | None,
    widths: tuple[int, ...],
    head_dim: int,
    backend: str,
) -> tuple[Tensor, ...]:
    """`x + window_sum(x, weight)`, cut along the channels into parts of these `widths`.

    Unless `head_dim` is 0, RoPE turns the heads of the first two parts. With a `history`, `x` is the new tokens.
    """
    tensors, suits = ((x,), len(near.grid) <= MAX_AXES) if weight is None else ((x, weight), near.pairs is None)
    kernel, seen = choose_kernel(backend, near.stencil, *tensors) if suits else None, near.grid[0]
    if history is not None:
        if kernel is window_kernel and _is_step(x, near):
            return history.step(x, weight, near, widths, head_dim)
        x, near = history.before(x, near)
    operator = _Convolve(near, widths, head_dim, seen - near.grid[0], backend, kernel)
    return run_kernel(operator, x, weight) if kernel else operator.stock(x, weight)


def add_gated_sum(
    base: Tensor, gate: Tensor, x: Tensor, weight: Tensor, near: Neighbours, history: History | None, backend: str
) -> Tensor:
    """`base + gate ⊙ window_sum(x, weight)`. `base` and `gate` cover the output tokens only."""
    kernel = choose_kernel(backend, near.stencil, x, weight, base, gate) if near.pairs is None else None
    if history is not None:
        if kernel is window_kernel and _is_step(x, near):
            return history.step(x, weight, near, (x.shape[2],), 0, base, gate)[0]
        x, near = history.before(x, near)
    operator = _Gate(near, backend, kernel)
    return (run_kernel(operator, base, gate, x, weight) if kernel else operator.stock(base, gate, x, weight))[0]


def choose_kernel(backend: str, stencil: Stencil, *tensors: Tensor) -> Any:
    """The module whose `forward` and `backward` take these tensors, or None."""
    if can_run(backend, *tensors, dtypes=_KERNEL_DTYPES):
        return window_kernel
    x = tensors[0]
    if not (backend == "triton" or (backend == "auto" and x.is_cuda)) or not are_real(*tensors):
        return None
    if math.prod(stencil.shape) > _MOST_TRITON_TAPS or x.shape[0] * x.shape[1] >= 2**30:
        return None
    usable = all(each.dtype in triton.DTYPES and each.device == x.device for each in tensors)
    return _checked_triton(x.device) if usable else None


@cache
def _checked_triton(device: torch.device) -> Any:
    """Triton's kernels, if they build on this device and agree there with stock PyTorch."""
    if (reason := triton.unsupported(device, torch.float32)) is None:
        kernel = import_module("translution.ops.window.triton")
        near = Neighbours(Stencil((1, 1), (1, 1), False, True), (3, 4), (0, 13))
        reason = probe.operator_disagreement(
            _Convolve(near, (16, 16), 16, 0, "torch", kernel), device, (2, 13, 32), (9, 32)
        )
        if reason is None:
            return kernel
    if device.type == "cuda":
        dispatch.warn_once("triton", reason)
    return None


def _is_step(x: Tensor, near: Neighbours) -> bool:
    return x.shape[1] == 1 == near.outputs[1] - near.outputs[0] and not torch.is_grad_enabled()


def window_sum(x: Tensor, weight: Tensor, near: Neighbours, backend: str) -> Tensor:
    """In stock PyTorch: a convolution, or the definition where a mask of pairs leaves none."""
    stencil, grid, (start, stop), pairs = near
    first, weight = int(stencil.class_token), weight.to(x.dtype)
    if backend == "reference" or pairs is not None or x.shape[1] == first:
        return _by_definition(x, weight, near)
    sides = [side for pair in zip(stencil.behind[::-1], stencil.ahead[::-1], strict=True) for side in pair]
    padded = F.pad(x[:, first:].unflatten(1, grid), (0, 0, *sides))
    if under_compile():
        # Inductor fuses these shifts, whereas a convolution's backward pass makes it compile each length anew.
        sums = padded.new_zeros(())
        for offset, row in zip(stencil.offsets, weight, strict=True):
            shifted = padded
            for axis, (step, behind, size) in enumerate(zip(offset, stencil.behind, grid, strict=True), 1):
                shifted = shifted.narrow(axis, behind - step, size)
            sums = sums + shifted * row
        sums = sums.flatten(1, -2)
    else:
        kernel = F.pad(weight, (0, 0, stencil.skipped, 0)).flip(0).T.reshape(-1, 1, *stencil.shape)
        sums = _CONVOLVE[len(grid) - 1](padded.movedim(-1, 1), kernel, groups=len(kernel)).flatten(2).mT
    return (F.pad(sums, (0, 0, 1, 0)) if first else sums)[:, start:stop]


def _by_definition(x: Tensor, weight: Tensor, near: Neighbours) -> Tensor:
    stencil, grid, (start, stop), pairs = near
    first, tokens = int(stencil.class_token), torch.arange(start, stop, device=x.device)
    strides = [max(math.prod(grid[axis + 1 :]), 1) for axis in range(len(grid))]
    total = x.new_zeros(len(x), stop - start, x.shape[2])
    for offset, row in zip(stencil.offsets, weight, strict=True):
        source, on_grid = tokens, tokens >= first
        for step, size, stride in zip(offset, grid, strides, strict=True):
            place = (tokens - first) // stride % max(size, 1) - step
            source, on_grid = source - step * stride, on_grid & (place >= 0) & (place < size)
        source = source * on_grid
        takes_part = on_grid if pairs is None else on_grid & pairs[:, tokens - start, source]
        total = total + x[:, source].where(takes_part[..., None], 0) * row
    return total


class _Convolve(NamedTuple):
    near: Neighbours
    widths: tuple[int, ...]
    head_dim: int
    position: int
    backend: str
    kernel: Any

    def stock(self, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        x, weight = inputs
        assert x is not None
        stencil, grid, (start, stop), _ = self.near
        y = x[:, start:stop] if weight is None else x[:, start:stop] + window_sum(x, weight, self.near, self.backend)
        parts = y.split_with_sizes(self.widths, 2)
        if not self.head_dim:
            return parts
        q, k = split_heads(parts[0], self.head_dim), split_heads(parts[1], self.head_dim)
        turned = rope.rotate(q, k, grid, stencil.class_token, self.position + start)
        return *map(join_heads, turned), *parts[2:]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, weight = inputs
        return self.kernel.forward(x, weight, self.near, self.widths, (self.head_dim, self.position))

    def backward(self, grads: tuple[Tensor, ...], *inputs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = inputs
        return self.kernel.backward(grads, x, weight, self.near, (self.head_dim, self.position))[:2]


class _Gate(NamedTuple):
    near: Neighbours
    backend: str
    kernel: Any

    def stock(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        base, gate, x, weight = inputs
        return (base + gate * window_sum(x.to(gate.dtype), weight, self.near, self.backend),)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        base, gate, x, weight = inputs
        return self.kernel.forward(x, weight, self.near, (x.shape[2],), base=base, gate=gate)

    def backward(self, grads: tuple[Tensor, ...], *inputs: Tensor) -> tuple[Tensor | None, ...]:
        _, gate, x, weight = inputs
        x_grad, weight_grad, gate_grad = self.kernel.backward(grads, x, weight, self.near, gate=gate)
        return grads[0], gate_grad, x_grad, weight_grad
