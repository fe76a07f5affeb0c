"""The `triton` backend. This module imports without Triton, and `unsupported` then says so.

The form's gradients are four kernels: the first two in `by_row`, and the others in `by_token`.

    kernel            a program keeps                           and streams        computes
    pair_dots         up to 64 columns of one row's matrices    that row's pairs   scores; the weights' gradient
    table_gradient    the same columns, and their gradient      that row's pairs   a table's gradient
    weighted_sums     the sums of a few tokens over the batch   their partners     values
    input_gradient    the same                                  the same           an input's gradient

Per-pair vectors never reach global memory. Each sum has one owner, so backward recomputes projections: a step with
three tables is 14 matrix products for 9 useful ones, in at most 21 launches for any number of offsets. An owner with
much work is cut into segments, whose float32 partial sums are added in a fixed order. Scores have the batch innermost.
A width of 192 is three blocks of 64, with no padding, and α's three heads of 8 share one block of 32.
"""

from importlib import import_module
from typing import Any

import torch

from translution.ops.pairs.definition import Form

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in DTYPES:
        return f"it needs float32, bfloat16 or float16, got {dtype}"
    try:
        interpreted = import_module("translution.ops.pairs.triton.launch").INTERPRETED
    except ImportError as error:
        return f"it needs Triton 3.6 or later, which CUDA builds of torch bring ({error})"
    if interpreted:
        return "Triton's interpreter multiplies bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"it needs CUDA tensors, or TRITON_INTERPRET=1 set before Python starts, got {device}"
    if torch.version.hip is not None:  # ROCm's cards also call themselves "cuda", and have a capability
        return "it needs an NVIDIA card, got a ROCm build of torch"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"it needs compute capability 8.0 or later, got {capability[0]}.{capability[1]}"
    return None


def run(form: Form) -> list[Any]:
    return import_module("translution.ops.pairs.triton.launch").Call(form).gradients()
