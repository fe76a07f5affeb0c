"""`window_sum`, and the choice of the path that computes it. `definition.py` says what it is."""

import math
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from translution.geometry.stencil import MAX_AXES, Stencil
from translution.ops import dispatch
from translution.ops.kernel import Maybe, bind, under_compile, warn_once
from translution.ops.native import FLOAT32_OR_64, takes, takes_mixed
from translution.ops.pairs.triton import DTYPES, unsupported
from translution.ops.window import definition, native
from translution.ops.window.definition import Window

_CONVOLVE = (F.conv1d, F.conv2d, F.conv3d)
_count_offsets = cache(lambda stencil: len(stencil.offsets))
_MOST_TRITON_TAPS = 64  # past this, the partial sums of the weight's gradient would outgrow the input


def window_sum(
    x: Tensor, weight: Maybe, window: Window, *, base: Maybe = None, gate: Maybe = None
) -> tuple[Tensor, ...]:
    return _window_sum(x, weight, base, gate, window)


def _stock(x: Tensor, weight: Maybe, base: Maybe, gate: Maybe, window: Window) -> tuple[Tensor, ...]:
    """Inductor fuses the definition's shifts, and would compile a convolution's backward pass anew for each length."""
    dispatch.check_native(window.backend, x)
    plain = window.backend == "reference" or window.sees is not None or window.documents is not None or under_compile()
    plain = plain or 0 in window.grid or len(window.grid) > MAX_AXES  # these have no convolution
    return definition.window_sum(x, weight, base, gate, window, definition.sum_by_shifts if plain else _convolve)


def _convolve(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    padded, stencil = definition.on_padded_grid(x, window).movedim(-1, 1), window.stencil
    if torch.compiler.is_compiling():  # with the channels last, an export from one example is tied to that batch
        padded = padded.contiguous()
    kernel = F.pad(weight, (0, 0, stencil.skipped, 0)).flip(0).T.reshape(-1, 1, *stencil.shape)
    return _CONVOLVE[len(window.grid) - 1](padded, kernel, groups=len(kernel)).flatten(2).mT


def has_kernel(x: Tensor, weight: Maybe, base: Maybe, gate: Maybe, window: Window) -> bool:
    if (weight is None and not window.head_dim) or window.sees is not None or len(window.grid) > MAX_AXES:
        return False
    tensors = x, weight, base, gate
    if not _wants_triton(x, window):
        return takes_mixed(window.backend, *tensors) or takes(window.backend, FLOAT32_OR_64, *tensors)
    if math.prod(window.stencil.shape) > _MOST_TRITON_TAPS or x.shape[0] * x.shape[1] >= 2**30:
        return False
    usable = all(each is None or (each.dtype in DTYPES and each.device == x.device) for each in tensors)
    return usable and _checked_triton(x.device) is not None


def _wants_triton(x: Tensor, window: Window) -> bool:
    return window.backend == "triton" or (window.backend == "auto" and x.is_cuda)


@cache
def _checked_triton(device: torch.device) -> Any:
    """Triton's kernels, if they build on this device and agree there with the definition."""
    window = Window(Stencil((1, 1), (1, 1), False, 1), (3, 4), (0, 13), (16, 16), 16)

    def tested(x: Tensor, weight: Tensor, *grads: Tensor) -> list[Tensor]:
        return [*kernels.forward(x, weight, None, None, window), *kernels.backward(grads, x, weight, None, window)[:2]]

    def trusted(x: Tensor, weight: Tensor, *grads: Tensor) -> list[Tensor]:
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda x: x):  # or a checkpoint would count these
            parts = definition.window_sum(x.requires_grad_(), weight.requires_grad_(), None, None, window)
            return [*parts, *torch.autograd.grad(parts, (x, weight), grads)]

    if (reason := unsupported(device, torch.float32)) is None:
        kernels, shapes = import_module("translution.ops.window.triton"), [(2, 13, 32), (9, 32), *[(2, 13, 16)] * 2]
        reason = dispatch.disagreement(tested, trusted, shapes, device, torch.float32)
    if reason is not None and device.type == "cuda":
        warn_once("triton", reason)
    return None if reason else kernels


def _forward(_: Any, x: Tensor, weight: Maybe, base: Maybe, gate: Maybe, window: Window) -> tuple[Tensor, ...]:
    shape = _count_offsets(window.stencil), sum(window.widths)
    if x.shape[2] != shape[1] or (weight is not None and weight.shape != shape):
        given = x.shape if weight is None else weight.shape
        raise ValueError(f"the window's weight and channels must have shape {shape}, got {tuple(given)}")
    outputs = x.shape[0], window.outputs[1] - window.outputs[0], shape[1]
    if gate is not None and (given := (gate if base is None or gate.shape != outputs else base).shape) != outputs:
        raise ValueError(f"base and gate must have shape {outputs}, got {tuple(given)}")
    if window.documents is not None and (window.documents.shape, window.documents.dtype) != (x.shape[:2], torch.long):
        raise ValueError(f"documents must be int64 of shape {tuple(x.shape[:2])}, got {tuple(window.documents.shape)}")
    return (_checked_triton(x.device) if _wants_triton(x, window) else native).forward(x, weight, base, gate, window)


def _backward(
    _: Any, grads: Any, x: Tensor, weight: Maybe, base: Maybe, gate: Maybe, window: Window
) -> tuple[Maybe, ...]:
    kernels = _checked_triton(x.device) if _wants_triton(x, window) else native
    x_grad, weight_grad, gate_grad = kernels.backward(grads, x, weight, gate, window)
    return x_grad, weight_grad, None if gate is None or base is None else grads[0], gate_grad


_window_sum = bind(4, _forward, _backward, _stock, has_kernel)
