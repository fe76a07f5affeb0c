"""Checks one layer against the float64 reference, then times its forward and backward beside its rivals."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from translution.bench import measure, rivals
from translution.bench.cases import Case
from translution.geometry import plan_pairs, query_blocks
from translution.layers.attention import Attention
from translution.layers.core.tables import TranslutionBase
from translution.layers.depthwise import DepthwiseTranslution
from translution.layers.registry import build_mixer, resolve_mixers
from translution.ops import dispatch
from translution.ops.window.definition import Window
from translution.ops.window.operator import has_kernel

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 1e-2}
CHECKED_QUERIES = 16
GATHER_LIMIT = 2e8  # elements in the gathered matrices and the per-pair vectors of one table

Layer = TranslutionBase | DepthwiseTranslution | Attention


def build(case: Case, backend: str, device: torch.device) -> Layer:
    (spec,) = resolve_mixers(case.mixer, 1)
    with device:
        layer = build_mixer(spec, case.dim, case.heads, case.grid, causal=case.causal, class_token=case.class_token)
    if not isinstance(layer, Layer) or (isinstance(layer, TranslutionBase) and not layer.relative):
        raise ValueError(
            f"bench times 'depthwise', 'attention', and 'translution' and 'alpha' with at least one table, "
            f"got {case.mixer!r}"
        )
    layer.backend = backend
    return layer


def precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)


def check(layer: Layer, x: Tensor, dtype: torch.dtype, documents: Tensor | None = None) -> float:
    """The largest relative error in the output and in any gradient. It raises if that is past the tolerance.

    The layer runs on the whole input. The reference is too expensive for that, so the loss covers only the last
    queries of the first and the last sample.
    """
    samples, tokens = sorted({0, len(x) - 1}), x.shape[1]
    start = max(tokens - (CHECKED_QUERIES if tokens < 1024 else 2), 0)
    home = torch.device("cpu") if x.device.type == "mps" else x.device  # Apple's GPUs have no float64
    exact = copy.deepcopy(layer).to(home).double()
    exact.backend = "reference"
    exact_x = x.detach()[samples].to(home).double().requires_grad_()
    wanted = exact(
        exact_x, queries=(start, tokens), documents=None if documents is None else documents[samples].to(home)
    )
    upstream = torch.randn_like(wanted)
    expected = [wanted, *torch.autograd.grad(wanted, [exact_x, *exact.parameters()], upstream)]
    with precision(x.device, dtype):
        y = layer(x, documents=documents)[samples, start:]
    x_grad, *grads = torch.autograd.grad(y, [x, *layer.parameters()], upstream.to(y))
    pairs = zip([y, x_grad[samples], *grads], expected, strict=True)
    errors = torch.stack([(found.to(home) - true).abs().max() / true.abs().max().clamp(1e-6) for found, true in pairs])
    if not (error := errors.max().item()) <= TOLERANCE[dtype]:
        raise RuntimeError(f"{layer} is off from the reference by {error:.1e}, past {TOLERANCE[dtype]:.0e}")
    return error


def useful_flops(layer: TranslutionBase, batch: int) -> float:
    """6 · batch · pairs · in · out for each table: one product forward and two backward."""
    geometry = layer.geometry
    blocks = query_blocks(geometry, geometry.all_pairs(geometry.grid))
    pairs = sum(plan_pairs(geometry, block).pair_count for block in blocks)
    return 6.0 * batch * pairs * sum(table[0].numel() for table in _tables(layer))


def _tables(layer: TranslutionBase) -> list[Tensor]:
    return [table for table in (layer.q_table, layer.k_table, layer.v_table) if table is not None]


def training_step(
    module: nn.Module, x: Tensor, upstream: Tensor, forward: Callable[[Tensor], Tensor] | None = None
) -> Callable[[], tuple[Tensor, ...]]:
    """Forward, in the precision of `upstream`, and backward. The step returns the gradients."""
    learned = [weight for weight in module.parameters() if weight.requires_grad]

    def step() -> tuple[Tensor, ...]:
        with precision(x.device, upstream.dtype):
            y = (forward or module)(x)
        return torch.autograd.grad(y, [x, *learned], upstream)

    return step


def memory_beyond_weights(step: measure.Step, layer: nn.Module, device: torch.device) -> int | None:
    """A step's peak, less the gradients of the weights."""
    peak = measure.peak_bytes(step, device)
    return None if peak is None else max(peak - sum(weight.nbytes for weight in layer.parameters()), 0)


def _backend_used(layer: Layer, x: Tensor, dtype: torch.dtype) -> str:
    if layer.backend == "reference":
        return "reference"
    if isinstance(layer, TranslutionBase):
        return dispatch.resolve(layer.backend, x.device, dtype)
    window = Window(layer.stencil, layer.geometry.grid, (0, 1), (), layer.head_dim, backend=layer.backend)
    if not has_kernel(x.to(dtype), None, None, None, window):
        return "torch"
    return "native" if x.is_cpu else "triton"


def run_case(
    case: Case, *, backend: str, device: torch.device, dtype: torch.dtype, seconds: float, gather: bool = True
) -> dict[str, Any]:
    """One row of figures. Times are in seconds; memory is in bytes, beyond the weights and their gradients."""
    torch.manual_seed(0)
    layer = build(case, backend, device)
    tokens = layer.geometry.tokens(case.grid)
    x = torch.randn(case.batch, tokens, case.dim, device=device, requires_grad=True)
    upstream = torch.randn_like(x, dtype=dtype)
    error = check(layer, x, dtype)

    matmul, matmul_flops = measure.matmul_step(device, dtype)
    rival, forward = rivals.multihead_attention(case.dim, case.heads, case.causal, device)
    attention = training_step(rival, x, upstream, forward)
    steps = {"layer": training_step(layer, x, upstream), "attention": attention, "matmul": matmul}
    if fastest := measure.peak_step(device):
        steps["peak"] = fastest[0]
    peak = memory_beyond_weights(steps["layer"], layer, device)
    attention_peak = memory_beyond_weights(attention, rival, device)
    times = measure.median_seconds(steps, device, seconds)
    rate = matmul_flops / times["matmul"]
    row = {
        "mixer": case.mixer,
        "input": case.label,
        "backend": _backend_used(layer, x, dtype),
        "parameters": sum(weight.numel() for weight in layer.parameters()),
        "error": error,
        "seconds": times["layer"],
        "bytes": peak,
        "matmul_flops_per_second": rate,
        "share_of_matmul": None,
        "peak_flops_per_second": fastest and fastest[1] / times["peak"],
        "share_of_peak": None,
        "times_attention": times["layer"] / times["attention"],
        "times_attention_bytes": peak / attention_peak if peak is not None and attention_peak else None,
    }
    if not isinstance(layer, TranslutionBase):
        return row
    if not any(axis.sharing in ("clip", "log") for axis in layer.geometry.axes):  # these skip most of the products
        achieved = useful_flops(layer, case.batch) / times["layer"]
        row["share_of_matmul"] = achieved / rate
        row["share_of_peak"] = achieved / (fastest[1] / times["peak"] if fastest else rate)
    _, width_in, width_out = _tables(layer)[0].shape
    gathered = tokens**2 * (width_in + 2 * case.batch) * width_out
    if gather and layer.relative == "qkv" and gathered < GATHER_LIMIT:
        step = training_step(rivals.PerPairGather(layer), x, upstream)
        row["gather_bytes"] = memory_beyond_weights(step, layer, device)
        row["gather_seconds"] = measure.median_seconds({"gather": step}, device, 0)["gather"]
    return row
