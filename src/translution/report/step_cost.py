"""What loading and clipping add to a training step: `python -m translution.report.step_cost DATA`."""

import statistics
import sys
import time

import torch
import torch.nn.functional as F

from translution.data.batches import TrainBatches
from translution.data.options import Augment
from translution.models.build import build_empty
from translution.training.options import TrainOptions
from translution.training.plan import Plan, make_plan
from translution.training.step import compute_gradient, make_optimizer, seed_dropout, update
from translution.training.world import World


def step_cost(plan: Plan, augment: Augment, *, steps: int = 15) -> tuple[float, float, float]:
    """Median seconds of the loop's step and of its loading, and the median ratio of the step to a bare one.

    A bare step is forward, backward and AdamW on a batch in memory. The two take turns, so that a change in the
    machine's speed falls on both.
    """
    world, recipe = World(torch.device("cpu")), plan.options.recipe
    model = build_empty(plan.config).to_empty(device=world.device).init_weights()
    optimizer = make_optimizer(model, recipe, world.device)
    batches = TrainBatches(plan.data.split("train"), batch_size=plan.batch_size, seed=0, augment=augment)
    found = []
    for step in range(steps + 1):
        began = time.perf_counter()
        inputs, targets = batches.get(step)
        loaded = time.perf_counter()
        seed_dropout(0, step, 0)
        norm = compute_gradient(model, inputs, targets, world).norm
        update(model, optimizer, lr=recipe.lr / 10, norm=norm, clip=recipe.clip)
        stepped = time.perf_counter()
        F.cross_entropy(model(inputs).movedim(-1, 1), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append((stepped - began, loaded - began, (stepped - began) / (time.perf_counter() - stepped)))
    whole, loading, ratio = map(statistics.median, zip(*found[1:], strict=True))  # the first step warms up
    return whole, loading, ratio


def main(path: str) -> None:
    plan, cases = make_plan(path, TrainOptions()), {"no augmentation": Augment()}
    if len(plan.config.grid) == 2:
        cases["the paper's augmentations"] = Augment(crop=True, flip=True, rand_augment=True, mixup=0.8, cutmix=1.0)
    for name, augment in cases.items():
        whole, loading, ratio = step_cost(plan, augment)
        print(f"{name}: {whole * 1e3:.0f} ms a step, {loading * 1e3:.0f} ms of it loading, {ratio:.2f} of a bare step")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m translution.report.step_cost DATA")
    main(sys.argv[1])
