"""A small problem on which one backend must agree with another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from translution.geometry import Geometry, plan_pairs
from translution.ops.errors import KernelError

# Relative to a result's largest entry. Float32 may be multiplied as TF32, which has float16's ten bits.
TOLERANCE = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_BATCH, _HEADS, _WIDTH = 16, 2, 64
_NAMES = ("scores", "values", *(f"gradient of {name}" for name in ("xq", "xk", "tq", "tk", "weights", "x", "table")))


def disagreement(tested: Any, trusted: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """What `tested` gets wrong in `dtype`, or None. It leaves the global random state alone."""
    geometry, generator = Geometry.create(2, class_token=True), torch.Generator().manual_seed(0)
    plan = plan_pairs(geometry, geometry.all_pairs(geometry.grid))

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    def results(backend: Any, x: Tensor, y: Tensor, weights: Tensor) -> list[Tensor]:
        return [
            backend.scores_forward(plan, x, y, tq, tk, _HEADS),
            backend.values_forward(plan, weights, x, tq),
            *backend.scores_backward(plan, weights, x, y, tq, tk),
            *backend.values_backward(plan, y, weights, x, tq),
        ]

    inputs = draw(_BATCH, 3, _WIDTH), draw(_BATCH, 3, _WIDTH), draw(_BATCH, _HEADS, 3, 3)
    tq, tk = draw(2, geometry.rows, _WIDTH, _WIDTH).float() / 8
    with torch.autocast(device.type, enabled=False):
        try:
            found = results(tested, *inputs)
        except KernelError as error:
            return str(error)
        expected = results(trusted, *(x.float() for x in inputs))
    return _first_difference(_NAMES, found, expected, dtype)


def operator_disagreement(operator: Any, device: torch.device, *shapes: tuple[int, ...]) -> str | None:
    """What a `fused.Operator`'s kernel gets wrong on float32 inputs of these shapes, or None."""
    generator = torch.Generator().manual_seed(0)
    unhooked = saved_tensors_hooks(Tensor.detach, lambda x: x)  # or a checkpoint would count these as its own
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), unhooked:
        inputs = [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]
        outputs = operator.stock(*(x.requires_grad_() for x in inputs))
        expected = [x.detach().to(device) for x in (*outputs, *torch.autograd.grad(outputs, inputs, outputs))]
        inputs, grads = [x.detach().to(device) for x in inputs], expected[: len(outputs)]
        try:
            found = [*operator.forward(*inputs), *operator.backward(grads, *inputs)]
        except KernelError as error:
            return str(error)
    return _first_difference(["result"] * len(outputs) + ["gradient"] * len(inputs), found, expected, torch.float32)


def _first_difference(
    names: Sequence[str], found: list[Tensor], expected: list[Tensor], dtype: torch.dtype
) -> str | None:
    errors = torch.stack([(a - b).abs().max() / b.abs().max() for a, b in zip(found, expected, strict=True)])
    for name, off in zip(names, errors.tolist(), strict=True):
        if not off <= TOLERANCE[dtype]:
            return f"in {dtype}, its {name} differed from the portable backend's by {off:.1e} of the largest entry"
    return None
