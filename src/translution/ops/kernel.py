"""The one binding of a native or Triton kernel to autograd, `torch.compile` and `torch.func`."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = Callable[..., Any]
Maybe = Tensor | None

# Plans keep tensors on the device between calls, which a CUDA graph of the compiler's would free or overwrite.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_PLAIN = (Tensor, nn.Parameter)
_library = torch.library.Library("translution", "DEF")
_first_failure: list[str] = []  # so that other kernels failing for the same cause give no more warnings


class KernelError(RuntimeError):
    """A kernel did not compile, or does not fit the device. The inputs are untouched."""


class Memo(NamedTuple):
    """What a kernel's two passes share. They get None in its place inside a custom op, and with gradients off."""

    needed: Sequence[bool]  # which arguments need a gradient
    kept: list[Any]  # tensors that the forward pass adds, for the backward pass to read


class Op(NamedTuple):
    name: str  # exported programs store it
    schema: str  # the arguments. The result is one tensor.
    fake: Function  # that tensor, with no values


def bind(
    count: int,
    forward: Function,
    backward: Function,
    stand_in: Function | Op | None,
    suits: Function = lambda first, *others: first is None or not first.is_meta,
) -> Function:
    """A kernel as a differentiable function of `count` tensors or Nones, and then any options.

    Args:
        forward: from `(memo, *arguments)` to a tensor or a tuple of them.
        backward: from `(memo, grads, *arguments)` to a gradient or None for each of the `count`.
        stand_in: what compilers, tracers, `torch.func` and second derivatives get, as they cannot look into a kernel.
            Usually it is the definition in stock PyTorch, which also runs unless the kernel `suits` the arguments.
            Where that costs too much, an `Op` makes the kernel one opaque call, with first derivatives only.
            With None the caller has asked `are_real`, and `backward` is itself differentiable.
    """
    stock: Any = stand_in
    stock_backward: Function = partial(_vjp, stand_in)
    if isinstance(stand_in, Op):
        stock, stock_backward = _register(stand_in, count, forward, backward)

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            results = forward(memo := Memo(ctx.needs_input_grad, []), *arguments)
            ctx.save_for_backward(*arguments[:count], *memo.kept)
            ctx.set_materialize_grads(stock is not None)
            ctx.options = arguments[count:]
            return results

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            saved, rest = ctx.saved_tensors, [None] * len(ctx.options)
            tensors, memo = saved[:count], Memo(ctx.needs_input_grad, [*saved[count:]])
            batched = not all(grad is None or torch._C._has_storage(grad) for grad in grads)
            if stock is None or (not torch.is_grad_enabled() and not batched and are_real(*grads)):
                try:
                    return *backward(memo, grads, *tensors, *ctx.options), *rest
                except KernelError as error:
                    warn_of_failed_build(error)
            return *_in_places(stock_backward(grads, tensors, ctx.options), tensors), *rest

    def call(*arguments: Any) -> Any:
        if stock is not None and not (are_real(*arguments[:count]) and suits(*arguments)):
            return stock(*arguments)
        try:
            return Node.apply(*arguments) if torch.is_grad_enabled() else forward(None, *arguments)
        except KernelError as error:
            warn_of_failed_build(error)
        return stock(*arguments)

    return call


def are_real(*tensors: Maybe) -> bool:
    """Whether these hold data, with no compiler, tracer, `torch.func`, dispatch mode or forward mode at work."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    for x in tensors:  # a generator costs more than this loop, at every step of decoding
        if x is not None and (type(x) not in _PLAIN or not x.numel()):
            return False
    return not torch._C._len_torch_dispatch_stack() and forward_ad._current_level < 0


def under_compile() -> bool:
    """Whether `torch.compile` is tracing, and not an export. In torch 2.11, `is_exporting()` is true for both."""
    return torch.compiler.is_compiling() and not getattr(torch.compiler, "_is_exporting_flag", True)


def warn_of_failed_build(error: KernelError) -> None:
    _first_failure[:] = _first_failure or [str(error)]
    warn_once("triton", _first_failure[0])


@cache
def warn_once(name: str, reason: str) -> None:
    message = f"translution is using its slower, portable backend, as {name!r} cannot run: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _in_places(grads: Sequence[Maybe], tensors: Sequence[Maybe]) -> list[Maybe]:
    found = iter(grads)
    return [None if x is None else next(found) for x in tensors]


def _vjp(stock: Any, grads: Sequence[Tensor], tensors: Sequence[Any], options: Sequence[Any]) -> Sequence[Tensor]:
    """The gradients of the tensors that are present. Fresh views keep apart those computed from each other."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
        inputs = [None if x is None else x.view_as(x).requires_grad_() for x in tensors]
        results = stock(*inputs, *options)
        parts = [results] if isinstance(results, Tensor) else results, inputs, grads
        outputs, present, upstream = ([x for x in part if x is not None] for part in parts)
        return torch.autograd.grad(outputs, present, upstream, create_graph=differentiable)


def _register(op: Op, count: int, forward: Function, backward: Function) -> tuple[Any, Any]:
    """Defines the op, and the op that lists the gradients of the tensors that are present."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.options = inputs[count:]

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        return *_in_places(gradients(grad, *tensors, *ctx.options), tensors), *[None] * len(ctx.options)

    gradients = _define(
        f"{op.name}_backward(Tensor grad, {op.schema}) -> Tensor[]",
        lambda grad, *arguments: [x for x in backward(None, (grad,), *arguments) if x is not None],
        lambda grad, *arguments: [x.new_empty(x.shape) for x in arguments[:count] if x is not None],
        lambda ctx, inputs, output: None,
        partial(_refuse, "second"),
    )
    run = _define(f"{op.name}({op.schema}) -> Tensor", partial(forward, None), op.fake, save, differentiate)
    return run, lambda grads, tensors, options: gradients(*grads, *tensors, *options)


def _refuse(kind: str, *_: Any) -> None:
    raise RuntimeError(f"only backend='reference' has {kind} derivatives")


def _define(schema: str, body: Function, fake: Function, save: Function, derivative: Function) -> Function:
    """`torch.func` cannot use a derivative that is registered with an op, so it gets the same one as a `Function`."""
    name = _library.define(schema, tags=_TAGS)
    _library.impl(name, body, "CompositeExplicitAutograd")
    op = getattr(torch.ops.translution, name).default
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_autograd(op, derivative, setup_context=save, lib=_library)

    class Transformable(torch.autograd.Function):
        setup_context: Any = staticmethod(save)
        backward: Any = staticmethod(derivative)
        jvp: Any = staticmethod(partial(_refuse, "forward-mode"))

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return result if isinstance(result := op(*inputs), Tensor) else tuple(result)

        @staticmethod
        def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
            """One example at a time, as each has its own gradient of a table."""
            pairs = zip(inputs, axes, strict=True)
            columns = [x.unbind(axis) if isinstance(axis, int) else [x] * info.batch_size for x, axis in pairs]
            results = [*map(call, *columns)]
            if isinstance(results[0], Tensor):
                return torch.stack(results), 0
            return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), 0

    def call(*inputs: Any) -> Any:
        if torch.jit.is_tracing():  # it would fail on an assertion
            raise RuntimeError("torch.jit.trace cannot trace a layer with tables; use torch.export.export")
        for x in inputs:
            if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:  # the op would drop it
                _refuse("forward-mode")
        transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
        return Transformable.apply(*inputs) if transformed else op(*inputs)

    return call
