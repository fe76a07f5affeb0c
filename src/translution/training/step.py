"""One optimiser step: the gradient of a batch, the learning rate, and the update."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor, nn

from translution.data.kind import Kind
from translution.tasks.base import IGNORED, cross_entropy
from translution.training.optimizers import Optimizer, rowwise
from translution.training.parallel import deferred_sync, unshard
from translution.training.speed.process import subnormals_flushed
from translution.training.world import World


class Gradient(NamedTuple):
    loss: float
    norm: float


def seed_dropout(seed: int, step: int, rank: int) -> None:
    """Makes a step's random draws depend on nothing before it, so that a checkpoint needs no generator's state."""
    digest = hashlib.blake2b(f"{seed} {step} {rank}".encode(), digest_size=7).digest()
    torch.manual_seed(int.from_bytes(digest))


def count_targets(targets: Tensor) -> int:
    """Ids that are not ignored, or else examples."""
    return int((targets != IGNORED).sum()) if targets.dtype == torch.int64 else len(targets)


def compute_gradient(
    module: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    world: World,
    *,
    pieces: int = 1,
    precision: str = "float32",
    kind: Kind | None = None,
) -> Gradient:
    """Leaves on the parameters the gradient of the mean loss over all targets of all processes.

    Each piece's summed loss is divided by that one count, so pieces and processes with unequal counts weigh right.
    The `kind` of data feeds the model and has the loss; without one, that is the cross-entropy of `module(inputs)`.
    """
    count = max(1.0, world.sum(count_targets(targets))[0])
    total = torch.zeros((), device=world.device)
    for index, (x, y) in enumerate(zip(inputs.tensor_split(pieces), targets.tensor_split(pieces), strict=True)):
        with deferred_sync(module, index < pieces - 1), subnormals_flushed(world.device):
            with world.autocast("float32" if kind and kind.second_order else precision):
                loss = kind.scored(module, x, y, world.device)[0] if kind else cross_entropy(module(x), y)
            (loss * (world.size / count)).backward()  # DDP and FSDP2 average over the processes
        total += loss.detach()
    for parameter in module.parameters():
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = rowwise.coalesced(parameter.grad)
    norm = unshard(nn.utils.get_total_norm(_gradients(module)))
    return Gradient(world.sum(total.item())[0] / count, norm.item())


def update(module: nn.Module, optimizer: Optimizer, *, lr: float, norm: float, clip: float) -> None:
    """Clips the gradient, whose norm is `norm`, steps, and frees the gradient."""
    with subnormals_flushed(next(module.parameters()).device):
        if 0 < clip < norm:
            torch._foreach_mul_(_gradients(module), clip / norm)
        optimizer.set_rate(lr)
        optimizer.step()
    optimizer.zero_grad()


def _gradients(module: nn.Module) -> list[Tensor]:
    grads = (parameter.grad for parameter in module.parameters())
    return [grad.values() if grad.is_sparse else grad for grad in grads if grad is not None]
