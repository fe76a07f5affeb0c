"""An exponential moving average of the weights, which is validated in their place."""

import torch
from torch import Tensor

from translution.models.base import Model
from translution.models.build import build_empty
from translution.training.options import TrainOptions
from translution.training.parallel import materialise
from translution.training.world import World

_EARLY = 5  # until a run is that many spans long, the span is that part of it


class Average:
    """Its `model` starts as a copy of the one that trains, and is sharded alike. BatchNorm's statistics follow too."""

    def __init__(self, model: Model, options: TrainOptions, world: World) -> None:
        self.span = options.recipe.average or 1
        self.model = build_empty(model.config, backend=options.execution.backend)
        materialise(self.model, options.execution, world, seed=options.recipe.seed)
        self._pairs = [*zip(_tensors(self.model), _tensors(model), strict=True)]
        self.update(0)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """After `step` updates of the weights."""
        share = 1 / max(1, min(self.span, step / _EARLY))
        for mean, weight in self._pairs:
            if share < 1 and mean.is_floating_point():
                mean.lerp_(weight, share)
            else:
                mean.copy_(weight)


def _tensors(model: Model) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]
