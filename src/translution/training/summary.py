"""What `train` says that it understood, before its first step."""

import math
import shlex
from pathlib import Path

from translution.layers.registry import describe_mixers
from translution.layers.spec import format_value
from translution.models.config import PyramidConfig
from translution.runs.folder import LAST
from translution.tasks.metrics import shown
from translution.training.options import TrainOptions
from translution.training.saving.best import read_best
from translution.training.setup import RunSetup
from translution.training.world import World


def repeating_flags(options: TrainOptions) -> str:
    """The flags under which any machine would take the same steps."""
    usual, words = TrainOptions().hyperparameters(), []
    validation = {name: getattr(options.execution, name) for name in ("eval_every", "eval_examples")}
    for name, value in (options.hyperparameters() | validation).items():
        if name != "time" and value != usual.get(name):
            shown = format_value(value) if isinstance(value, tuple) else str(value)
            words += [f"--{name.replace('_', '-')}", *[shown] * (value is not True)]
    return shlex.join(words)


def understood(setup: RunSetup, parameters: int, world: World) -> list[str]:
    config, (train, val) = setup.config, map(setup.data.split, ("train", "val"))
    tokens = f"{format_value(config.grid)} tokens, " * (math.prod(config.grid) > 1)
    if isinstance(config, PyramidConfig):
        tokens = f"maps of {format_value(config.grids[0])} to {format_value(config.grid)}, "
    where = world.device.type + (f" ({world.size} processes, {setup.options.execution.parallel})" * (world.size > 1))
    return [
        *setup.notes,
        *setup.data.kind.summary(train),
        f"{config.family} with {describe_mixers(config.mixers)}: dim {config.dim}, depth {config.depth}, "
        f"{tokens}{parameters:,} parameters",
        f"{train.epoch:,} training and {len(val):,} validation examples; "
        f"{setup.steps:,} steps of {setup.batch_size} in {setup.options.recipe.precision} on {where}",
        *([f"to repeat this run: {repeating_flags(setup.repeated_by)}"] if setup.repeated_by else []),
    ]


def which_weights(run: Path, step: int) -> list[str]:
    if (best := read_best(run)) is None or best["step"] == step:
        return []
    found = shown(best["metric"], best["val"][best["metric"]])
    return [f"the run answers with the weights of step {best['step']:,}, for their {found}; {run / LAST} has the last"]
