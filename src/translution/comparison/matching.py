"""What a training step costs, and the options under which two models cost the same."""

from bisect import bisect_right
from typing import Any

import torch

from translution.bench import measure
from translution.models.build import build_empty
from translution.training.planning.pace import Rehearsal
from translution.training.setup import RunSetup, make_setup
from translution.training.speed.process import memory_kept
from translution.training.world import World

TIMING_SECONDS = 2.0
TIMING_SHARE = 0.25  # of one run, for measuring its pace
_WIDEST = 2**14


def count_parameters(setup: RunSetup) -> int:
    return build_empty(setup.config).count_parameters()


def with_parameters(setup: RunSetup, target: int) -> RunSetup:
    """`setup` at the width that comes nearest to `target` parameters, with the rest made up in its MLPs."""
    architecture = setup.options.architecture
    if architecture.init is not None:
        raise ValueError("--match parameters changes the width, which --init fixes")
    ratio, step = setup.config.mlp_dim / setup.config.dim, 2 * setup.config.heads  # RoPE needs even heads

    def at(dim: int, more: int = 0) -> RunSetup:
        return make_setup(setup.data, setup.options.updated(dim=dim, mlp_dim=max(1, round(ratio * dim)) + more))

    if count_parameters(setup) == target:
        return setup
    widths = range(step * len(setup.config.grid), _WIDEST, step)
    dim = widths[max(0, bisect_right(widths, target, key=lambda dim: count_parameters(at(dim))) - 1)]
    below = count_parameters(at(dim))
    if below > 1.1 * target:
        raise ValueError(f"at its narrowest it has {below:,} parameters, which cannot match {target:,}")
    if slope := count_parameters(at(dim, 1)) - below:
        return at(dim, max(0, round((target - below) / slope)))
    return min(at(dim), at(dim + step), key=lambda setup: abs(count_parameters(setup) - target))


def measure_cost(setup: RunSetup, rival: RunSetup | None, world: World) -> dict[str, Any]:
    """A step's seconds and peak bytes and, with a rival, its `pace`."""
    _trainer(setup, world)()  # whatever is loaded or compiled once is not this model's cost
    peak = measure.peak_bytes(lambda: _trainer(setup, world)(), world.device)
    with memory_kept():
        step, pace = _trainer(setup, world), None
        seconds = measure.median_seconds({"own": step}, world.device, TIMING_SECONDS)["own"]
        if rival is not None:
            budget = min(max(TIMING_SHARE * seconds * rival.steps, 4 * TIMING_SECONDS), 20 * TIMING_SECONDS)
            pace = measure.median_ratio(step, _trainer(rival, world), world.device, budget)
    return {"step_seconds": seconds, "peak_bytes": peak, "pace": pace}


def _trainer(setup: RunSetup, world: World) -> measure.Step:
    """Builds the model, takes a step so that the optimiser has its state, and returns what takes another."""
    step = Rehearsal(setup, world).step
    step()
    return step


def forget_compiled(setup: RunSetup) -> None:
    """All blocks share one function, and the compiler keeps only a few versions of each."""
    if setup.options.execution.compile:
        torch.compiler.reset()
