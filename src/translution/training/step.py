"""One optimiser step: the gradient of a batch, the learning rate, and the update."""

import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from translution.data.kind import Kind
from translution.models.base import Model
from translution.tasks.base import IGNORED, cross_entropy
from translution.training.muon import Muon, hidden_matrices
from translution.training.options import Recipe
from translution.training.parallel import deferred_sync, unshard
from translution.training.world import World


class Gradient(NamedTuple):
    loss: float
    norm: float


def make_optimizer(model: Model, recipe: Recipe, device: torch.device) -> torch.optim.AdamW:
    """AdamW or Muon. Fused, AdamW makes one pass over memory and no temporary the size of a table."""
    decayed = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups = [{"params": decayed, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
    fused = device.type in ("cpu", "cuda", "mps", "xpu") or None
    if recipe.optimizer == "muon":
        return Muon(groups, hidden_matrices(model), lr=recipe.lr, fused=fused)
    return torch.optim.AdamW(groups, lr=recipe.lr, fused=fused)


def rate(step: int, steps: int, recipe: Recipe) -> float:
    """The learning rate after `step` finished updates: linear warm-up to `lr`, then cosine decay."""
    warm = round(recipe.warmup * steps)
    if step < warm:
        return recipe.lr * (step + 1) / warm
    return recipe.lr * (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2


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
        with deferred_sync(module, index < pieces - 1):
            with world.autocast("float32" if kind and kind.second_order else precision):
                loss = kind.loss(module, x, y, world.device) if kind else cross_entropy(module(x), y)
            (loss * (world.size / count)).backward()  # DDP and FSDP2 average over the processes
        total += loss.detach()
    gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
    norm = unshard(nn.utils.get_total_norm(gradients))
    return Gradient(world.sum(total.item())[0] / count, norm.item())


def update(module: nn.Module, optimizer: torch.optim.Optimizer, *, lr: float, norm: float, clip: float) -> None:
    """Clips the gradient, whose norm is `norm`, steps, and frees the gradient."""
    if 0 < clip < norm:
        torch._foreach_mul_([p.grad for p in module.parameters() if p.grad is not None], clip / norm)
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
