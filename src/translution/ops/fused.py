"""Runs a kernel in place of stock PyTorch calls, wherever nothing could tell the two apart."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from translution.ops import dispatch, library
from translution.ops.errors import KernelError

_PLAIN = (Tensor, nn.Parameter)
_CPU = torch.device("cpu")


class Operator(Protocol):
    """A function of tensors in three forms. The last two are the kernel's."""

    def stock(self, *inputs: Any) -> tuple[Tensor, ...]: ...

    def forward(self, *inputs: Any) -> tuple[Tensor, ...]: ...

    def backward(self, grads: tuple[Tensor, ...], *inputs: Any) -> tuple[Tensor | None, ...]: ...


def can_run(backend: str, *tensors: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> bool:
    """Whether these are real data of one dtype for the native kernels."""
    if backend not in ("auto", "native") or not are_real(*tensors):
        return False
    dtype = tensors[0].dtype
    for x in tensors:
        if x.dtype != dtype or not x.is_cpu:
            return False
    return dtype in dtypes and library.unsupported(_CPU, dtype) is None


def are_real(*tensors: Tensor) -> bool:
    """Whether these hold data, with nothing tracing or transforming them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_transformed():
        return False
    for x in tensors:  # noqa: SIM110 - a generator costs more than this loop, at every step of decoding
        if type(x) not in _PLAIN or not x.numel():
            return False
    return True


def under_compile() -> bool:
    """Whether `torch.compile` is tracing, and not an export. In torch 2.11, `is_exporting()` is true for both."""
    return torch.compiler.is_compiling() and not getattr(torch.compiler, "_is_exporting_flag", True)


def _is_transformed() -> bool:
    """Whether `torch.func`, a dispatch mode such as the FLOP counter, or forward-mode differentiation is at work."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    )


def check_available(backend: str, x: Tensor) -> None:
    """Raises if the kernels were asked for by name and cannot run, and warns once if "auto" finds none on a CPU."""
    wanted = backend == "native" or (backend == "auto" and x.is_cpu)
    if wanted and not torch.compiler.is_compiling() and library.unsupported(x.device, x.dtype):
        dispatch.resolve(backend, x.device, x.dtype)


def run_kernel(operator: Operator, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """For tensors that `are_real`."""
    try:
        return _Kernel.apply(operator, *inputs) if torch.is_grad_enabled() else operator.forward(*inputs)
    except KernelError as error:
        dispatch.warn_of_failed_build(error)
    return operator.stock(*inputs)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        ctx.operator = operator
        ctx.save_for_backward(*inputs)
        return operator.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        differentiable, saved = torch.is_grad_enabled(), ctx.saved_tensors
        batched = not all(map(torch._C._has_storage, grads))
        if not differentiable and not batched and are_real(*grads):
            try:
                return None, *ctx.operator.backward(grads, *saved)
            except KernelError as error:
                dispatch.warn_of_failed_build(error)
        # Second derivatives and batched gradients go through the stock calls. Fresh views keep apart inputs that were
        # computed from each other.
        with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
            inputs = [None if x is None else x.view_as(x).requires_grad_() for x in saved]
            present = [x for x in inputs if x is not None]
            found = iter(torch.autograd.grad(ctx.operator.stock(*inputs), present, grads, create_graph=differentiable))
        return None, *(None if x is None else next(found) for x in inputs)
