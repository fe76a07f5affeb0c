"""A timed run's end, as foreseen from its pace, and how to move it."""

import time
from dataclasses import dataclass
from typing import Any

from translution.training.planning.schedule import turns
from translution.training.world import World

TOLERANCE = 0.05  # of the budget


@dataclass(frozen=True)
class Budget:
    seconds: float
    began: float  # by `time.monotonic`
    world: World

    def left(self) -> float:
        return self.seconds - self.world.mean(time.monotonic() - self.began)


@dataclass(frozen=True)
class Forecast:
    budget: Budget
    each: float  # seconds of validation and checkpoints, for each step
    last: float  # seconds of the last validation and of saving
    most: int  # steps

    def steps(self, pace: float) -> int:
        """How many more fit, at `pace` seconds a step."""
        return max(1, int((self.budget.left() - self.last) / (pace + self.each)))

    def revised(self, recipe: Any, step: int, pace: float) -> dict[str, Any]:
        """The options that keep the time, if those of `recipe` would not. `step` is one of the schedule's `turns`.

        Under them every earlier step has the rate that it had, so the run is the one that they would have given.
        """
        pace = self.budget.world.mean(pace)
        steps = min(self.most, step + self.steps(pace))
        if abs(steps - recipe.steps) * (pace + self.each) < TOLERANCE * self.budget.seconds:
            return {}
        if step > turns(recipe.steps, recipe)[0]:
            return {"steps": steps, "planned_steps": recipe.steps}
        shares = {"warmup": round(recipe.warmup * recipe.steps) / steps, "decay": min(recipe.decay, 1 - step / steps)}
        return {"steps": steps} | {name: round(share, len(str(steps)) + 1) for name, share in shares.items()}
