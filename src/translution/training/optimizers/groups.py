"""Which parameters share a rate, a decay and a rule."""

from typing import Any

from translution.models.base import Model
from translution.training.options import Recipe


def parameter_groups(model: Model, recipe: Recipe) -> list[dict[str, Any]]:
    """Groups for `Optimizer`."""
    decayed = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    return [{"params": decayed, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
