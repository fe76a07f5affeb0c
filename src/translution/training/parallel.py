"""From a model on the meta device to one that trains: weights, checkpointed and compiled blocks, DDP or FSDP2.

Every change is made in place, so the model's keys stay those of a plain one.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from translution.models.base import Model
from translution.models.storage import save_state
from translution.training.options import Execution
from translution.training.speed.fusing import fuse
from translution.training.world import World

HEADS = "head.", "mirror_head."  # the weights that give the logits


def is_sharded(execution: Execution, world: World) -> bool:
    return world.size > 1 and execution.parallel == "fsdp"


def materialise(model: Model, execution: Execution, world: World, *, seed: int) -> None:
    """Draws the first weights and puts them, or this process's shards of them, on the device.

    One block at a time is drawn whole on the CPU, so a seed gives the same weights on any device and any number of
    processes, and a sharded model never exists whole.
    """
    place: Any = partial(nn.Module.to, device=world.device)
    if is_sharded(execution, world):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(world.device.type, (world.size,))
        place = partial(fully_shard, mesh=mesh, reshard_after_forward=True)

    torch.manual_seed(seed)
    for block in model.blocks:
        block.apply(_initialise)
        if execution.compile:  # inside the checkpoint, which the compiler would skip with all that it calls
            block.forward = torch.compile(block.forward)
        if execution.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        place(block)
    for child in model.children():
        if child is not model.blocks:
            child.apply(_initialise)
    _initialise(model)
    place(model)
    # A compiler fuses for itself, and forces take second derivatives.
    if world.device.type == "cpu" and not execution.compile and model.config.family != "points":
        fuse(model)


def _initialise(module: Any) -> None:
    module.to_empty(device="cpu", recurse=False)
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def replicate(model: Model, execution: Execution, world: World) -> nn.Module:
    """What the training step calls: the model itself, or DDP around it."""
    if world.size == 1 or is_sharded(execution, world):
        return model
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def share_buffers(model: Model, world: World) -> None:
    """Each process keeps BatchNorm's statistics of its own examples. The first's are saved, so they are scored too."""
    for buffer in model.buffers() if world.size > 1 else ():
        torch.distributed.broadcast(buffer, 0)


@contextmanager
def deferred_sync(module: nn.Module, defer: bool) -> Iterator[None]:
    """Spares DDP the exchange of gradients that are still accumulating. FSDP2 exchanges them to keep them sharded."""
    if defer and isinstance(module, DistributedDataParallel):
        with module.no_sync():
            yield
    else:
        yield


def unshard(tensor: Any) -> Tensor:
    """A sharded tensor gathered, for which every process must call; any other as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gather(tensors: Mapping[str, Tensor], world: World) -> dict[str, Tensor]:
    """The whole tensors on the first process's CPU, and none on the others. Only one at a time is whole on a device."""
    gathered = {}
    for name, tensor in tensors.items():
        tensor = unshard(tensor.detach())
        if world.first:
            gathered[name] = tensor.cpu().contiguous()
    return gathered


def save_weights(model: Model, folder: Path, world: World, temperature: float = 1) -> None:
    """Writes config.json and model.safetensors, with the head divided by `temperature`. Every process must call."""
    weights = gather(model.state_dict(), world)
    weights |= {name: weight / temperature for name, weight in weights.items() if name.startswith(HEADS)}
    with world.together():
        if world.first:
            save_state(model.config, weights, folder)


@torch.no_grad()
def fill(target: Any, source: Tensor) -> Tensor:
    """Copies a whole tensor into `target`, or the part of it that this process holds."""
    if hasattr(target, "full_tensor"):
        from torch.distributed.tensor import distribute_tensor

        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    return target.copy_(source)
