"""From a batch as the data gives it to a model's logits."""

from typing import Any

from torch import Tensor, nn

from translution.data.text import IGNORED, PADDING
from translution.models.encoder import Encoder
from translution.models.storage import unwrap
from translution.training.world import World


def logits_and_targets(module: nn.Module, inputs: Tensor, targets: Tensor, world: World) -> tuple[Tensor, Tensor]:
    """An encoder is told of its padding, and computes no logits for the tokens that were left unmasked."""
    extra: dict[str, Any] = {}
    if isinstance(unwrap(module), Encoder):
        if (inputs == PADDING).any():
            extra["mask"] = inputs != PADDING
        if targets.ndim == 2:
            extra["only"] = targets != IGNORED
            targets = targets[extra["only"]]
    extra = {name: value.to(world.device) for name, value in extra.items()}
    inputs, targets = (tensor.to(world.device, non_blocking=tensor.is_pinned()) for tensor in (inputs, targets))
    return module(inputs, **extra), targets
