"""What `train` says that it understood, before its first step."""

from pathlib import Path

from translution.data.description import Description, ImageDescription, PointDescription, SequenceDescription
from translution.data.points import symbols
from translution.data.split import LabelledSplit
from translution.layers.registry import describe_mixers
from translution.layers.spec import format_value
from translution.tasks.metrics import shown
from translution.training.best import read_best
from translution.training.folder import BEST
from translution.training.setup import RunSetup
from translution.training.world import World


def understood(setup: RunSetup, parameters: int, world: World) -> list[str]:
    config, description, (train, val) = setup.config, setup.data.description, map(setup.data.split, ("train", "val"))
    if isinstance(train, LabelledSplit):
        task = train.description.task.summary(train.targets)
    else:
        which = "each" if description.kind == "masked" else "the next"
        task = f"language modelling, which predicts {which} {train.description.task.unit}"
    tokens = f"{format_value(config.grid)} tokens, " * (description.kind != "points")
    where = world.device.type + (f" ({world.size} processes, {setup.options.execution.parallel})" * (world.size > 1))
    return [
        *setup.notes,
        f"task: {task}",
        f"input: {_input(description)}",
        f"{config.family} with {describe_mixers(config.mixers)}: dim {config.dim}, depth {config.depth}, "
        f"{tokens}{parameters:,} parameters",
        f"{len(train):,} training and {len(val):,} validation examples; "
        f"{setup.steps:,} steps of {setup.batch_size} on {where}",
    ]


def best_so_far(run: Path) -> list[str]:
    if (best := read_best(run)) is None:
        return []
    return [
        f"{run / BEST} has the weights of step {best['step']:,}: {shown(best['metric'], best['val'][best['metric']])}"
    ]


def _input(description: Description) -> str:
    if isinstance(description, ImageDescription | SequenceDescription):
        size, channels = format_value(description.image_size), f"{description.channels} channel"
        channels += "s" * (description.channels > 1)
        if isinstance(description, SequenceDescription):
            return f"sequences of up to {size} steps, with {channels}"
        canvas = f", each of {format_value(description.object_size)} on a {description.canvas} canvas"
        noun = "images" if len(description.image_size) == 2 else "volumes"
        return f"{noun} of {size}, with {channels}{canvas * bool(description.canvas)}"
    if isinstance(description, PointDescription):
        held = f"atoms of {symbols(description.elements)}" if description.elements else ""
        held = held or f"points on {description.axes} axes, with {len(description.mean)} more channels"
        return f"{held}; cutoff {description.cutoff:g}, symmetry {description.symmetry}, pool {description.pool}"
    length = f"{description.context:,} {description.tokenizer.unit}s"
    return f"texts of up to {length}" if description.kind == "labelled" else f"windows of {length}"
