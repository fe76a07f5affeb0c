"""From a batch as the data gives it to a model's logits."""

from typing import Any

import torch
from torch import Tensor, nn

from translution.data.points import Points
from translution.data.text import PADDING
from translution.models.encoder import Encoder
from translution.models.storage import unwrap
from translution.models.vit import ViT
from translution.tasks.base import IGNORED
from translution.training.world import World


def logits_and_targets(module: nn.Module, inputs: Any, targets: Tensor, world: World) -> tuple[Tensor, Tensor]:
    """A model is told of its padding, and an encoder computes no logits for the tokens that were left unmasked."""
    if isinstance(inputs, Points):
        return _point_outputs(module, inputs, world.device), targets.to(world.device)
    extra: dict[str, Any] = {}
    model = unwrap(module)
    if isinstance(model, ViT) and inputs.ndim == 3:  # sequences, whose padding is NaN
        present = ~inputs[:, 0, :: model.config.patch_size[0]].isnan()
        inputs = inputs.nan_to_num()
        if not present.all():
            extra["mask"] = present
    elif isinstance(model, Encoder):
        if (inputs == PADDING).any():
            extra["mask"] = inputs != PADDING
        if model.token_bias is not None:
            extra["only"] = targets != IGNORED
            targets = targets[extra["only"]]
    extra = {name: value.to(world.device) for name, value in extra.items()}
    inputs, targets = (tensor.to(world.device, non_blocking=tensor.is_pinned()) for tensor in (inputs, targets))
    return module(inputs, **extra), targets


def _point_outputs(module: nn.Module, points: Points, device: torch.device) -> Tensor:
    features, positions, present, cell = (tensor.to(device, copy=True) for tensor in points[:4])
    learning = torch.is_grad_enabled()
    with torch.set_grad_enabled(learning or points.forces):
        positions.requires_grad_(points.forces)
        outputs = module(features[present], positions[present], present.nonzero()[:, 0], cell=cell)
        if not points.forces:
            return outputs
        (gradient,) = torch.autograd.grad(outputs.sum(), positions, create_graph=learning)
    return torch.cat([outputs, -gradient.flatten(1).to(outputs.dtype)], 1)
