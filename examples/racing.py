"""What the races at equal time share. It is imported, not run.

All entries first take steps in turns, which gives each its number of steps whatever the machine's drift. The validation
split chooses each size's rate, in shorter runs, and then the size. That is trained with each seed and scored on the
test split. With `--timed-on cpu --device cuda`, a GPU takes the steps that the CPU would have time for. Nothing in the
log is run again, so the two may be in different machines.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from translution.bench.measure import median_seconds
from translution.data.batches import TrainBatches
from translution.training.options import Recipe
from translution.training.planning.schedule import rate
from translution.training.speed.process import memory_kept
from translution.training.step import compute_gradient, update
from translution.training.world import World, choose_device

TIMING = 2.0  # seconds for each model

# A NamedTuple with an `entry`, `precision`, `timed_on`, `lr`, `steps` and `seed`. With no steps it stands for a pace.
Trial = Any


class Learner:
    """A subclass sets `model`, `optimizer` and `batches`, and scores the model."""

    model: nn.Module
    optimizer: Any
    batches: TrainBatches
    decay = 0.6

    def __init__(self, trial: Trial, device: str) -> None:
        torch.manual_seed(trial.seed)
        self.trial, self.world = trial, World(choose_device(device))

    def step(self, batch: Any, lr: float) -> None:
        options: Any = {"kind": self.batches.split.kind, "precision": self.trial.precision}
        norm = compute_gradient(self.model.train(), batch[0].contiguous(), batch[1], self.world, **options).norm
        update(self.model, self.optimizer, lr=lr, norm=norm, clip=0)

    def train(self) -> None:
        """By the schedule of `translution train`."""
        recipe = Recipe(lr=self.trial.lr, warmup=0.02, schedule="linear", decay=self.decay)
        for step in range(self.trial.steps):
            self.step(self.batches.get(step), rate(step, self.trial.steps, recipe))
            self.after(step + 1)

    def after(self, steps: int) -> None:
        pass

    def scores(self) -> dict[str, float]:
        """With "val" and "test" among them."""
        raise NotImplementedError


class Race:
    def __init__(self, learner: Callable[[Trial, str], Learner], log: Path, device: str | None = None) -> None:
        self.learner, self.log, self.device = learner, log, device

    def logged(self, trial: Trial) -> dict[str, Any] | None:
        """The last record of the trial."""
        records = map(json.loads, self.log.read_text().splitlines()[::-1] if self.log.exists() else ())
        return next((record for record in records if trial == tuple(map(record.get, trial._fields))), None)

    def add(self, trial: Trial, **figures: float) -> dict[str, Any]:
        with self.log.open("a") as file:
            print(json.dumps(record := trial._asdict() | figures), file=file)
        return record

    def paces(self, models: Sequence[Trial]) -> dict[Trial, float]:
        """Seconds a step, without loading its batch. If the log lacks one model, all are timed again."""
        if not all(map(self.logged, models)):
            learners = {model: self.learner(model._replace(lr=0.01), model.timed_on) for model in models}
            steps: Any = {model: partial(own.step, own.batches.get(0), 1e-4) for model, own in learners.items()}
            device = next(iter(learners.values())).world.device
            median_seconds(steps, device, 0)  # which compiles
            for model, seconds in median_seconds(steps, device, TIMING * len(steps)).items():
                self.add(model, pace=seconds)
        return {model: (self.logged(model) or {})["pace"] for model in models}

    def result(self, trial: Trial) -> dict[str, Any]:
        if record := self.logged(trial):
            return record
        with torch.compiler.set_stance("default" if self.device in (None, trial.timed_on) else "force_eager"):
            (learner := self.learner(trial, self.device or trial.timed_on)).train()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return self.add(trial, **{name: round(value, 4) for name, value in learner.scores().items()})

    def short_score(self, share: float, trial: Trial) -> float:
        return self.result(trial._replace(steps=round(share * trial.steps)))["val"]

    def run(self, models: Sequence[Trial], args: argparse.Namespace, best: Callable[..., Any]) -> None:
        """`best` is `min` or `max`."""
        with memory_kept(), torch._dynamo.config.patch(recompile_limit=64):
            full = [model._replace(steps=round(args.seconds / pace)) for model, pace in self.paces(models).items()]
            short = partial(self.short_score, args.search)
            for entry in dict.fromkeys(model.entry for model in models):
                sizes = [[trial._replace(lr=lr) for lr in args.rates] for trial in full if trial.entry == entry]
                tuned = [best(own, key=short) if len(own) > 1 else own[0] for own in sizes]
                chosen = best(tuned, key=lambda trial: self.result(trial)["val"])
                tests = [self.result(chosen._replace(seed=seed))["test"] for seed in range(args.seeds)]
                about = f"{entry}, {chosen.dim} × {chosen.depth}, {chosen.steps} steps at {chosen.lr}"
                print(f"{about}: {statistics.mean(tests):.4f} on the test split, of {tests}")


def parser_for(about: str | None, entries: Sequence[str], sizes: list[str], **shared: Any) -> argparse.ArgumentParser:
    """`shared` are further flags with their defaults."""
    rules = (__doc__ or "").partition("\n")[2]
    parser = argparse.ArgumentParser(
        description=f"{about}{rules}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--entries", nargs="+", choices=entries, default=[*entries])
    parser.add_argument("--sizes", nargs="+", default=sizes, help="each a dim and a depth")
    parser.add_argument("--rates", nargs="+", type=float, default=[0.005, 0.01, 0.02])
    parser.add_argument("--search", type=float, default=0.4, help="the share of the steps in which rates are compared")
    for name, default in (shared | {"seconds": 60.0, "seeds": 3, "precision": "float32", "timed_on": "cpu"}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    parser.add_argument("--device", help="which trains; by default the one that is timed")
    parser.add_argument("--log", type=Path, default=Path("trials.jsonl"))
    return parser
