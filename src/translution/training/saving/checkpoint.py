"""Checkpoints: one file with the weights, any average, the optimiser's moments and the step, whole and never sharded.

Batches, dropout and the rate are functions of the seed and the step, so only early stopping has more state. The file
has its own copy of the weights, because it and model.safetensors cannot be replaced in one step.
"""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from translution.atomic import replacing
from translution.formats import Format
from translution.models.base import Model
from translution.models.storage import checksum
from translution.runs.folder import CHECKPOINT, RUN, STAGING
from translution.training.average import Average
from translution.training.optimizers import MOMENTS, new_moment
from translution.training.parallel import fill, gather
from translution.training.planning.stopwatch import Stopwatch
from translution.training.saving.best import Patience, save_answering
from translution.training.world import World

FORMAT = Format("translution-checkpoint")


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    clock: Stopwatch = field(default_factory=Stopwatch)
    patience: Patience = field(default_factory=Patience)


def save_checkpoint(
    model: Model,
    optimizer: torch.optim.Optimizer,
    average: Average | None,
    folder: Path,
    world: World,
    at: Position,
    buffers: dict[str, torch.Tensor],
) -> None:
    """Writes the checkpoint and then the model, so that no kill leaves an unfinished run's weights without one.

    `buffers` take the place of the model's, which the gradient of the next step has already changed.
    """
    weights = gather(model.state_dict() | buffers, world)
    tensors = {f"weight.{name}": weight for name, weight in weights.items()}
    tensors |= gather(average.model.state_dict(prefix="average."), world) if average else {}
    for name, parameter in model.named_parameters():
        state = optimizer.state.get(parameter, {})
        tensors |= gather({f"{key}.{name}": state[key] for key in chain(*MOMENTS) if key in state}, world)
    header = FORMAT.header() | {"step": str(at.step)}
    header |= {name: repr(value) for name, value in asdict(at.clock).items()}
    header["patience"] = json.dumps(asdict(at.patience))
    with world.together():
        if world.first:
            with replacing(folder / CHECKPOINT, STAGING) as path:
                try:
                    save_file(tensors, path, metadata=header | {"checksum": f"{at.step}-{checksum(tensors.values())}"})
                except SafetensorError as error:
                    raise OSError(f"could not write {folder / CHECKPOINT}: {error}") from error
                shutil.copymode(folder / RUN, path)  # safetensors ignores the umask
            save_answering(model.config, weights, folder)


def load_checkpoint(
    model: Model, optimizer: torch.optim.Optimizer, average: Average | None, folder: Path, begun_at: int = 0
) -> Position:
    """Restores the model and the optimiser, which was made at step `begun_at`, however they are sharded."""
    path = folder / CHECKPOINT
    with _opened(path) as file:
        header, keys = file.metadata(), set(file.keys())
    FORMAT.version_of(path, header)
    try:
        step, seconds = int(header["step"]), float(header["seconds"])
        clock = Stopwatch(seconds, float(header.get("cpu_seconds", math.nan)))
        patience = Patience(**json.loads(header.get("patience", "{}")))
    except (KeyError, ValueError, TypeError) as error:
        raise _damaged(path, f"is damaged: expected a step and seconds in its header, got {header}") from error

    def stored() -> Iterator[torch.Tensor]:
        for key in keys:
            with _opened(path) as file:
                yield file.get_tensor(key)

    if "checksum" in header and header["checksum"] != f"{step}-{checksum(stored())}":
        raise _damaged(path, "is damaged: its values are not those that were saved")

    def restore(target: torch.Tensor, key: str) -> torch.Tensor:
        with _opened(path) as file:  # once a tensor, or the mapped pages would add up to a second copy of the state
            if key not in keys or tuple(file.get_slice(key).get_shape()) != target.shape:
                raise ValueError(f"{path} is not this run's: expected {key} of shape {tuple(target.shape)}")
            return fill(target, file.get_tensor(key))

    for key, mean in average.model.state_dict(prefix="average.").items() if average else ():
        restore(mean, key)
    for name, buffer in model.named_buffers():
        restore(buffer, f"weight.{name}")
    for name, parameter in model.named_parameters():
        restore(parameter, f"weight.{name}")
        for moments in MOMENTS:
            if f"{moments[0]}.{name}" in keys:
                state = {key: restore(new_moment(parameter, key), f"{key}.{name}") for key in moments}
                where = parameter.device if optimizer.defaults["fused"] else "cpu"
                optimizer.state[parameter] = {
                    "step": torch.tensor(step - begun_at, dtype=torch.float32, device=where),
                    **state,
                }
    return Position(step, clock, patience)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise _damaged(path, f"is truncated or is not a safetensors file: {error}") from error


def _damaged(path: Path, fault: str) -> ValueError:
    return ValueError(
        f"{path} {fault}. Restore it, carry the saved weights into a new run with --init {path.parent}, or start "
        "again with --overwrite"
    )
