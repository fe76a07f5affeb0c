"""The learning rate at each step."""

import math
from dataclasses import replace
from typing import Any

from translution.training.options import Recipe

REWARMED = 0.5  # of the rate, when a finished run trains on for as long again or longer


def turns(steps: int, recipe: Any) -> tuple[int, int]:
    """The steps at which the decay begins, and at which it is half over."""
    flat = max(round(recipe.warmup * steps), round((1 - recipe.decay) * steps))
    return flat, (flat + steps) // 2


def foreseen(step: int, steps: int, recipe: Recipe) -> int:
    """The run's length, as it stood after `step` updates."""
    planned = recipe.planned_steps
    return planned if planned and step <= turns(planned, recipe)[1] else steps


def rate(step: int, steps: int, recipe: Recipe, begun_at: int = 0) -> float:
    """The rate after `step` finished updates: it warms up linearly, stays flat, and decays towards zero.

    A run that had finished at `begun_at` warms up again, the less the fewer steps are added, so that the new decay
    can win back what the warm-up undoes.
    """
    own: Any = recipe
    if begun_at:
        peak = own.lr * REWARMED * min(1, steps / begun_at - 1)
        return rate(step - begun_at, steps - begun_at, Recipe(lr=peak, warmup=0.05, schedule="linear", decay=1))
    if planned := own.planned_steps:
        turn, first = turns(planned, own)[1], replace(own, planned_steps=None)
        return rate(min(step, turn), planned, first) * ((steps - step) / (steps - turn) if step > turn else 1)
    warm = round(own.warmup * steps)
    if step < warm:
        return own.lr * (step + 1) / warm
    if step < (flat := turns(steps, own)[0]):
        return own.lr
    if own.schedule == "linear":
        return own.lr * (steps - step) / (steps - flat)
    return own.lr * (1 + math.cos(math.pi * (step - flat) / (steps - flat))) / 2


def forgets(step: int, steps: int, epoch: float, begun_at: int = 0) -> bool:
    """Whether a table of n-grams is emptied after `step` updates, with `epoch` steps in an epoch.

    It learns a text by heart in one reading, and on the second the model would come to trust it blindly. So it starts
    each epoch afresh, unless too few steps are left to fill it; a run that trains on makes up for such an epoch.
    """
    spared = step == begun_at + 1 and begun_at > epoch and begun_at % epoch < epoch / 2
    return (spared or step // epoch > (step - 1) // epoch) and steps - step >= epoch / 2
