"""Each mixer's time and memory as the number of tokens grows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from translution.bench import layers, measure
from translution.bench.cases import Case
from translution.layers.core.base import Mixer
from translution.layers.core.tables import TranslutionBase
from translution.layers.registry import create_mixer

LONG_FORMS = ("alpha:max_distance=64", "translution:sharing=clip,radius=4")
SLOWEST_STEP = 1.0  # seconds; a mixer past it is not run on more tokens
HEAVIEST = 2**30  # bytes of weights


def build(case: Case, device: torch.device | str) -> Mixer:
    return create_mixer(case.mixer, case.dim, case.heads, case.grid, causal=case.causal, device=device)


def run_scaling(
    cases: Sequence[Case], lengths: Sequence[int], *, backend: str, device: torch.device, dtype: torch.dtype
) -> Iterator[dict[str, Any]]:
    """A row for each case at each length, until it grows too slow or too large. Each layer is built for its length."""
    for case in cases:
        for tokens in sorted(set(lengths)):
            sized = case._replace(grid=(tokens,))
            if sum(weight.nbytes for weight in build(sized, "meta").parameters()) > HEAVIEST:
                break
            row = _row(sized, backend, device, dtype)
            yield row
            if row["seconds"] > SLOWEST_STEP:
                break


def _row(case: Case, backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    torch.manual_seed(0)
    layer = build(case, device)
    x = torch.randn(case.batch, *case.grid, case.dim, device=device, requires_grad=True)
    step = layers.training_step(layer, x, torch.randn_like(x, dtype=dtype))
    if isinstance(layer, TranslutionBase):
        layer.backend = backend
        layers.check(layer, x, dtype)
    elif not all(gradient.isfinite().all() for gradient in step()):
        raise FloatingPointError(f"{case.mixer} has a gradient that is not finite on {case.label}")
    return {
        "mixer": case.mixer,
        "tokens": case.grid[0],
        "parameters": sum(weight.numel() for weight in layer.parameters()),
        "bytes": layers.memory_beyond_weights(step, layer, device),
        "seconds": measure.median_seconds({"layer": step}, device, 0.2)["layer"],
    }
