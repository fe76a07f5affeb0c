"""Matrix products by the fastest route here. The route follows from the processor alone, so results repeat."""

from ctypes import byref
from functools import cache

import torch
from torch import Tensor

from translution.ops import library, native

_FEWEST = 2**17  # multiply-adds, below which a call of our kernel costs more than it saves


def has_bfloat16(device: torch.device) -> bool:
    """Whether PyTorch multiplies bfloat16 here with instructions made for it. ONEDNN_MAX_CPU_ISA=AVX2 forbids that."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    features = torch.cpu.get_capabilities()
    return any(map(features.get, ("avx512_bf16", "amx_bf16"))) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@cache
def own_is_faster() -> bool:
    """Whether this is an AMD processor, the only kind with SSE4a. MKL uses its fastest kernels only on Intel's."""
    built = library.unsupported(torch.device("cpu"), torch.float32) is None
    return built and bool(torch.cpu.get_capabilities().get("sse4a")) and library.instruction_set() != "baseline"


def multiply(
    left: Tensor,
    right: Tensor,
    base: Tensor | None = None,
    *,
    scale: float = 1.0,
    base_scale: float = 1.0,
    symmetric: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`scale · left @ right + base_scale · base`, for matrices or batches of them, with no gradient and no autocast.

    `base` is broadcast, and may be `out`. A result that is known to be `symmetric` may take half the time.
    """
    out = left.new_empty(*left.shape[:-1], right.shape[-1]) if out is None else out
    if left.is_cpu and left.dtype == torch.bfloat16 and not has_bfloat16(left.device):  # PyTorch's is 10 to 50× slower
        wide = left.float(), right.float(), None if base is None else base.float()
        return out.copy_(multiply(*wide, scale=scale, base_scale=base_scale))
    work = out.numel() * left.shape[-1]
    if work >= _FEWEST and native.takes("auto", native.FLOAT32, left, right, base, out) and own_is_faster():
        return own_multiply(left, right, base, scale, base_scale, symmetric, out)
    add = torch.addmm if left.ndim == 2 else torch.baddbmm
    return add(out if base is None else base, left, right, alpha=scale, beta=base_scale * (base is not None), out=out)


def own_multiply(
    left: Tensor, right: Tensor, base: Tensor | None, scale: float, base_scale: float, symmetric: bool, out: Tensor
) -> Tensor:
    """`multiply` in `matmul.h`."""
    *batch, rows, columns = out.shape
    if (left.shape, right.shape) != ((*batch, rows, steps := left.shape[-1]), (*batch, steps, columns)):
        raise ValueError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)} into {tuple(out.shape)}")
    left, right = (x if 1 in x.stride()[-2:] else x.clone(memory_format=torch.contiguous_format) for x in (left, right))
    base = None if base is None else native.last_contiguous(base.expand_as(out))
    views = [() if x is None else (x.data_ptr(), (0, *x.stride())[-3:]) for x in (left, right, base, out)]
    sizes = batch[0] if batch else 1, rows, columns, steps, native.threads_for(out.numel() * steps // 32)
    call = library.struct("MatmulCall")(*sizes, symmetric, scale, base_scale, *views)
    native.check(library.kernels().matmul(byref(call)), left)
    return out
