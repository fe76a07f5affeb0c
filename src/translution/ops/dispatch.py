"""Chooses the backend. One check serves both the automatic and the named choice."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from translution.geometry import Geometry, plan_pairs
from translution.ops import library
from translution.ops.kernel import KernelError, warn_once
from translution.ops.pairs import portable, triton
from translution.ops.pairs.definition import JOBS, Form

BACKENDS = ("auto", "reference", "torch", "native", "triton")
# Relative to a result's largest entry. Float32 may be multiplied as TF32, which has float16's ten bits.
TOLERANCE = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FASTEST = {"cpu": "native", "cuda": "triton"}

Computation = Callable[..., Sequence[Tensor | None]]


def resolve(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that `name` stands for on this device. One that was asked for by name and cannot run raises."""
    chosen = _FASTEST.get(device.type, "torch") if name == "auto" else name
    if chosen == "triton":
        reason = triton.unsupported(device, dtype) or _first_use(device, dtype)
    else:
        reason = library.unsupported(device, dtype) if chosen == "native" else None
    if reason is None:
        return chosen
    if name != "auto":
        raise RuntimeError(f"backend={name!r} cannot run: {reason}")
    warn_once(chosen, reason)
    return "torch"


def check_native(name: str, x: Tensor) -> None:
    """Raises if the CPU kernels were asked for by name and cannot run, and warns once if "auto" finds none."""
    if (name == "native" or (name == "auto" and x.is_cpu)) and not torch.compiler.is_compiling():
        resolve(name, x.device, x.dtype)


def disagreement(
    tested: Computation, trusted: Computation, shapes: list[tuple[int, ...]], device: torch.device, dtype: torch.dtype
) -> str | None:
    """What `tested` gets wrong on random inputs, or None. It leaves the global random state alone."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False), torch.no_grad():
        inputs = [(draw(shape) / 4).to(device, dtype) for shape in shapes]
        try:
            results = zip(tested(*inputs), trusted(*(x.float() for x in inputs)), strict=True)
        except KernelError as error:
            return str(error)
        errors = [(a - b).abs().max() / b.abs().max() for a, b in results if a is not None and b is not None]
    if (off := torch.stack(errors).max().item()) <= TOLERANCE[dtype]:
        return None
    return f"in {dtype}, a result differed from the portable backend's by {off:.1e} of the largest entry"


@cache
def _first_use(device: torch.device, dtype: torch.dtype) -> str | None:
    """Triton's kernels are compiled here, by whichever Triton, for whichever card, so they are checked here too."""
    return disagreement_on_pairs(triton.run, device, dtype)


def disagreement_on_pairs(tested: Computation, device: torch.device, dtype: torch.dtype) -> str | None:
    """What a backend's `run` gets wrong in any job, or None."""
    geometry = Geometry.create(2, class_token=True)
    plan = plan_pairs(geometry, geometry.all_pairs(geometry.grid))

    def every_job(run: Computation, weights: Tensor, xq: Tensor, xk: Tensor, tq: Tensor, tk: Tensor) -> list[Tensor]:
        forms = [
            Form(job, plan, 2, (weights, xq, xk, tq.float() if "scores" in job else None, tk.float())) for job in JOBS
        ]
        return [x for form in forms for x in run(form) if x is not None]

    shapes = [(16, 2, 3, 3), *[(16, 3, 64)] * 2, *[(geometry.rows, 64, 64)] * 2]
    return disagreement(partial(every_job, tested), partial(every_job, portable.run), shapes, device, dtype)
