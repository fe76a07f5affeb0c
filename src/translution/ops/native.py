"""Tensors as the C++ kernels in `csrc/` take them."""

import torch
from torch import Tensor

from translution.ops import library

FLOAT32, FLOAT32_OR_64 = (torch.float32,), (torch.float32, torch.float64)
FLOAT32_OR_BFLOAT16 = torch.float32, torch.bfloat16
_CPU = torch.device("cpu")


def takes(backend: str, dtypes: tuple[torch.dtype, ...], first: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels were built and are wanted, and these tensors are on the CPU, all in one of `dtypes`."""
    dtype = first.dtype
    for x in (first, *others):
        if x is not None and (x.dtype != dtype or not x.is_cpu):
            return False
    return backend in ("auto", "native") and dtype in dtypes and library.unsupported(_CPU, dtype) is None


def takes_mixed(backend: str, *tensors: Tensor | None) -> bool:
    """As `takes`, for a kernel that reads each operand as either float32 or bfloat16."""
    for x in tensors:
        if x is not None and (x.dtype not in FLOAT32_OR_BFLOAT16 or not x.is_cpu):
            return False
    return backend in ("auto", "native") and library.unsupported(_CPU, torch.float32) is None


def threads_for(entries: int) -> int:
    """A second thread costs more than a few thousand entries do."""
    return torch.get_num_threads() if entries >= 2**14 else 1


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def view(x: Tensor) -> tuple[int, tuple[int, ...], bool]:
    """A `View` of (batch, heads, tokens, width), or of (batch, tokens, width). The last axis must be contiguous."""
    strides = x.stride()
    return x.data_ptr(), strides[:3] if len(strides) == 4 else (strides[0], 0, strides[1]), x.dtype == torch.bfloat16


def views_from(buffers: list[Tensor], token: int) -> list[tuple[int, tuple[int, ...]]]:
    """The `View`s of float32 tensors that start at this token."""
    return [(start + 4 * token * strides[2], strides) for start, strides, _ in map(view, buffers)]


def last_contiguous(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def token_major(like: Tensor) -> Tensor:
    """A new (batch, heads, tokens, head_dim) tensor whose heads can be joined without a copy."""
    _, heads, tokens, head_dim = like.shape
    return like.new_empty_strided(like.shape, (tokens * heads * head_dim, head_dim, heads * head_dim, 1))


def check(status: int, x: Tensor) -> None:
    """Raises what a kernel's `Status` stands for."""
    if status == 1:
        raise ValueError(f"the plan does not fit the table and the input of shape {tuple(x.shape)}")
    if status:
        raise MemoryError(f"the CPU kernels found no memory or threads for an input of shape {tuple(x.shape)}")
