"""Times each Triton kernel with each tile: those in use, and a few that might replace them."""

from typing import Any

import torch
from torch import Tensor

from gpu_figures.targets import Figures, Setup
from translution.bench import layers
from translution.bench.cases import Case
from translution.ops.pairs.triton import tuning
from translution.ops.pairs.triton.tiles import TILES, Tile

CANDIDATES = {
    "narrow": (Tile(256, 8, 3), Tile(256, 4, 3), Tile(128, 4, 7), Tile(32, 1, 5)),
    "wide": (Tile(128, 8, 7, hold=False), Tile(128, 4, 3, kept=1), Tile(64, 8, 3, kept=6)),
}


def trials(setup: Setup) -> list[tuple[Case, Tile]]:
    return [
        (case, tile)
        for case, kind in ((setup.full, "wide"), (setup.alpha, "narrow"), (setup.wide, "wide"))
        for tile in dict.fromkeys([*(tile for listed in TILES[kind].values() for tile in listed), *CANDIDATES[kind]])
    ]


def _build(setup: Setup, case: Case) -> tuple[Any, Tensor]:
    torch.manual_seed(0)
    layer = layers.build(case, "triton", setup.device)
    return layer, torch.randn(case.batch, layer.geometry.tokens(case.grid), case.dim, device=setup.device)


def _step(setup: Setup, layer: Any, x: Tensor) -> None:
    with layers.precision(setup.device, setup.dtype):
        y = layer(x)
    y.sum().backward()


def warm(setup: Setup, case: Case, tile: Tile) -> None:
    """Compiles what `time_tile` will launch."""
    with tuning.trying(tile):
        _step(setup, *_build(setup, case))
    torch.cuda.empty_cache()


def time_tile(setup: Setup, case: Case, tile: Tile) -> Figures:
    """Seconds for one call of each kernel that fits with this tile, after the layer has passed its check with it."""
    layer, x = _build(setup, case)
    seconds: dict[tuning.Job, float] = {}
    with tuning.trying(tile):
        error = layers.check(layer, x.requires_grad_(), setup.dtype)
    with tuning.trying(tile, seconds):
        _step(setup, layer, x)
    times = {
        f"{job.kernel} for the {'scores' if all(job.tables) and job.tables else 'values'}": spent
        for job, spent in seconds.items()
    }
    return {"error": error, "seconds": times}
