"""The `native` back end: hands raw buffers to the C++ kernels in `csrc/`."""

import ctypes
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import translution
from translution.geometry import PairPlan

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_INVALID, _OUT_OF_RESOURCES = 1, 2
_SCALARS = {"Index": ctypes.c_int64, "double": ctypes.c_double}


@cache
def libraries() -> dict[str, ctypes.CDLL]:
    """The kernels for each instruction set that this processor runs, slowest first. OSError says why there are none."""
    # An editable install spreads the package over two folders.
    roots = [Path(root, "kernels") for root in translution.__path__]
    for folder in [Path(os.environ["TRANSLUTION_KERNELS"])] if "TRANSLUTION_KERNELS" in os.environ else roots:
        if (folder / "libbaseline.so").is_file():
            names = INSTRUCTION_SETS[: ctypes.CDLL(str(folder / "libbaseline.so")).processor_level() + 1]
            return {name: ctypes.CDLL(str(folder / f"lib{name}.so")) for name in names}
    raise OSError("the CPU kernels were not built; install GCC or Clang, then reinstall translution")


def instruction_set() -> str:
    """The fastest instruction set, or the one that TRANSLUTION_ISA names."""
    name = os.environ.get("TRANSLUTION_ISA") or [*libraries()][-1]
    if name not in libraries():
        raise ValueError(f"TRANSLUTION_ISA must be one of {', '.join(libraries())} on this processor, got {name!r}")
    return name


@cache
def kernels() -> ctypes.CDLL:
    return libraries()[instruction_set()]


@cache
def struct(name: str) -> Any:
    """The ctypes form of a struct in `csrc/`, built from its declarations. Members that are left out are zero."""
    declared = libraries()["baseline"].fields
    declared.restype = ctypes.c_char_p
    fields = []
    for declaration in declared(name.encode()).decode().split(";")[:-1]:
        kind, members = re.findall(r"(?:const )?(\w+)(.*)", declaration)[0]
        for pointer, member, count in re.findall(r"(\*?) ?(\w+)(?:\[(\d+)\])?", members):
            element: Any = ctypes.c_void_p if pointer else _SCALARS.get(kind) or struct(kind)
            fields.append((member, element * int(count) if count else element))
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def view(x: Tensor) -> tuple[int, tuple[int, ...]]:
    """A `View` of (batch, heads, tokens, width), or of (batch, tokens, width). The last axis must be contiguous."""
    strides = x.stride()
    return x.data_ptr(), strides[:3] if len(strides) == 4 else (strides[0], 0, strides[1])


def last_contiguous(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def token_major(like: Tensor) -> Tensor:
    """A new (batch, heads, tokens, head_dim) tensor whose heads can be joined without a copy."""
    _, heads, tokens, head_dim = like.shape
    return like.new_empty_strided(like.shape, (tokens * heads * head_dim, head_dim, heads * head_dim, 1))


@cache
def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it needs CPU tensors, got {device}"
    try:
        libraries()
    except OSError as error:
        return str(error)
    return None


class _Operands(NamedTuple):
    """One side's tensors, named as in `Side`."""

    x: Any = None
    table: Any = None
    sums: Any = None
    table_grad: Any = None


def _wide(x: Tensor) -> Tensor:
    """The kernels compute in float32, or in float64 if the activations are."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _inputs(x: Tensor, table: Tensor | None, backward: bool = False) -> _Operands:
    x = _wide(x)
    table = None if table is None else table.to(x.dtype)
    if not backward:
        return _Operands(x, table)
    return _Operands(x, table, torch.zeros_like(x), None if table is None else torch.empty_like(table))


def _gradients(side: _Operands, x: Tensor, table: Tensor | None) -> tuple[Tensor, Any]:
    return side.sums.to(x.dtype), None if table is None else side.table_grad.to(table.dtype)


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def _run(
    name: str,
    plan: PairPlan,
    heads: int,
    queries: _Operands,
    keys: _Operands,
    read: Tensor | None,
    write: Tensor | None,
) -> None:
    x, table = keys.x, queries.table if keys.table is None else keys.table
    query_side, key_side = (
        struct("Side")(tokens=tokens, **{name: address(tensor) for name, tensor in side._asdict().items()})
        for tokens, side in zip(plan.region.shape, (queries, keys), strict=True)
    )
    call = struct("Call")(batch=len(x), heads=heads, queries=query_side, keys=key_side, threads=torch.get_num_threads())
    call.rows, call.width_in, call.width_out = table.shape
    call.runs, call.run_count = plan.runs.ctypes.data, len(plan.runs)
    call.pairs_in, call.pairs_out = address(read), address(write)
    check(getattr(kernels(), name)(ctypes.byref(call), x.element_size()), x)


def check(status: int, x: Tensor) -> None:
    """Raises what a kernel's status stands for."""
    if status == _INVALID:
        raise ValueError(f"the plan does not fit the table and the input of shape {tuple(x.shape)}")
    if status == _OUT_OF_RESOURCES:
        raise MemoryError(f"the CPU kernels found no memory or threads for an input of shape {tuple(x.shape)}")


def scores_forward(plan: PairPlan, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int) -> Tensor:
    queries, keys = _inputs(xq, tq), _inputs(xk, tk)
    scores = keys.x.new_empty(len(xq), heads, *plan.region.shape)
    _run("scores_forward", plan, heads, queries, keys, None, scores)
    return scores.to(xq.dtype)


def scores_backward(
    plan: PairPlan, grad: Tensor, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    queries, keys = _inputs(xq, tq, backward=True), _inputs(xk, tk, backward=True)
    _run("scores_backward", plan, grad.shape[1], queries, keys, _wide(grad), None)
    (xq_grad, tq_grad), (xk_grad, tk_grad) = _gradients(queries, xq, tq), _gradients(keys, xk, tk)
    return xq_grad, xk_grad, tq_grad, tk_grad


def values_forward(plan: PairPlan, weights: Tensor, x: Tensor, table: Tensor) -> Tensor:
    keys = _inputs(x, table)
    out = keys.x.new_zeros(len(x), weights.shape[2], table.shape[2])
    _run("values_forward", plan, weights.shape[1], _Operands(sums=out), keys, _wide(weights), None)
    return out.to(x.dtype)


def values_backward(
    plan: PairPlan, grad: Tensor, weights: Tensor, x: Tensor, table: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    keys = _inputs(x, table, backward=True)
    weights_grad = keys.x.new_empty(weights.shape)
    _run("values_backward", plan, weights.shape[1], _inputs(grad, None), keys, _wide(weights), weights_grad)
    return weights_grad.to(weights.dtype), *_gradients(keys, x, table)
