"""The primitives' derivatives, for autograd and for `torch.func`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def register_derivatives(
    op: Any, backward_op: Any, count: int, library: torch.library.Library
) -> Callable[..., Tensor]:
    """Gives `op`, whose first `count` inputs are tensors or None, its gradients. Returns what to call it by."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.options = inputs[count:]

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        grads = iter(call_backward(grad, *tensors, *ctx.options))
        return *(None if x is None else next(grads) for x in tensors), *(None for _ in ctx.options)

    call_backward = _differentiable(backward_op, lambda ctx, inputs, output: None, _refuse_second_derivative, library)
    return _differentiable(op, save, differentiate, library)


def refuse_second_derivative(grads: Sequence[Tensor | None], *inputs: Tensor | None) -> Sequence[Tensor | None]:
    """Ties a kernel's gradients to its inputs, so that differentiating them raises instead of giving zero."""
    return _FirstDerivatives.apply(len(grads), *grads, *inputs) if torch.is_grad_enabled() else grads


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("only backend='reference' has second derivatives")


class _FirstDerivatives(torch.autograd.Function):
    backward: Any = staticmethod(_refuse_second_derivative)

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple([None if x is None else x.detach() for x in tensors[:count]])


def refuse_forward_mode(*_: Any) -> None:
    raise RuntimeError("only backend='reference' has forward-mode derivatives")


def _differentiable(op: Any, save: Any, backward: Any, library: torch.library.Library) -> Callable[..., Any]:
    """`torch.func` cannot use a formula that is registered with an op, so it gets the same one as a `Function`."""
    torch.library.register_autograd(op, backward, setup_context=save, lib=library)

    class Transformable(torch.autograd.Function):
        setup_context: Any = staticmethod(save)
        jvp: Any = staticmethod(refuse_forward_mode)

        @staticmethod
        def forward(*inputs: Any) -> Any:
            result = op(*inputs)
            return result if isinstance(result, Tensor) else tuple(result)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            return backward(ctx, *grads)

        @staticmethod
        def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
            """One example at a time, as each has its own gradient of a table."""
            results = [
                call(
                    *(
                        x.select(axis, index) if isinstance(axis, int) else x
                        for x, axis in zip(inputs, axes, strict=True)
                    )
                )
                for index in range(info.batch_size)
            ]
            if isinstance(results[0], Tensor):
                return torch.stack(results), 0
            return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), 0

    def call(*inputs: Any) -> Any:
        transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
        return Transformable.apply(*inputs) if transformed else op(*inputs)

    return call
