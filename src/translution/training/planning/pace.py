"""What a run's steps, validations and saves take on this machine, from a few of each on a model that is thrown away."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from translution.models.build import build_empty
from translution.training.memory import check_fits
from translution.training.optimizers import make_optimizer
from translution.training.options import MAX_STEPS
from translution.training.parallel import materialise, replicate, save_weights
from translution.training.scoring import validate
from translution.training.setup import RunSetup, micro_batch_size
from translution.training.step import compute_gradient, update
from translution.training.world import World

_FEWEST_STEPS = 3


class Rehearsal:
    """Every process must make the same calls, and all get the same figures."""

    def __init__(self, setup: RunSetup, world: World) -> None:
        self.setup, self.world, recipe, execution = setup, world, setup.options.recipe, setup.options.execution
        self._model = build_empty(setup.config, backend=execution.backend)
        with world.together():
            check_fits(self._model, setup.options, world, micro_batch_size(setup, world))
        materialise(self._model, execution, world, seed=recipe.seed)
        self._optimizer = make_optimizer(self._model, recipe, world.device)
        self._module = replicate(self._model.train(), execution, world)
        self._batches = setup.batches.stream(
            0, MAX_STEPS, rows=world.share(setup.batch_size), workers=execution.workers
        )
        self._times: list[float] = []

    def step(self) -> None:
        """Takes one, at a rate of zero."""
        recipe: Any = self.setup.options.recipe
        options: Any = {"pieces": self.setup.options.execution.accumulate, "precision": recipe.precision}
        _, norm = compute_gradient(self._module, *next(self._batches), self.world, **options, kind=self.setup.data.kind)
        update(self._model, self._optimizer, lr=0.0, norm=norm, clip=recipe.clip)

    def step_seconds(self, seconds: float = 0) -> float:
        """From steps that take about `seconds` in all. The first ones also load, compile and allocate."""
        while len(self._times) < _FEWEST_STEPS or sum(self._times[1:]) < seconds:
            self._times.append(self._timed(self.step))
        return statistics.fmean(self._times[1 + len(self._times) // 5 :])

    def example_seconds(self) -> float:
        """For each example of a validation."""
        count = min(len(self.setup.data.splits["val"]), 2 * self.setup.batch_size)
        return self._timed(lambda: validate(self.setup, self._model, self.world, limit=count)) / count

    def saving_seconds(self) -> float:
        """For one copy of the weights."""
        with TemporaryDirectory() as folder:
            return self._timed(lambda: save_weights(self._model, Path(folder), self.world))

    def _timed(self, work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return self.world.mean(time.perf_counter() - began)
