"""Scoring a model on a split, with the same result on any number of processes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from translution.data.kind import Split
from translution.training.step import count_targets
from translution.training.world import World


@torch.no_grad()
def score(
    model: nn.Module,
    split: Split,
    world: World,
    *,
    batch_size: int,
    precision: str = "float32",
    limit: int | None = None,
    between: Callable[[], object] = lambda: None,
) -> dict[str, Any]:
    """The metrics over a split, or over `limit` examples of it. `between` is called before each batch.

    Each process takes up to `batch_size` examples at a time. All make the same number of calls to the model, as a
    sharded one needs, and each example is counted once.
    """
    task, chosen = split.kind.task, _choose(len(split), limit)
    loss = counted = 0.0
    observed = torch.empty(0)
    was_training = model.training
    model.eval()
    try:
        for start in range(0, len(chosen), batch_size * world.size):
            between()
            places = range(len(chosen))[start : start + batch_size * world.size]
            places = places[world.share(len(places))]
            inputs, targets = split.examples([chosen[place] for place in places or [0]])
            with world.autocast(precision):
                summed, outputs = split.kind.scored(model, inputs, targets, world.device)
            rows = task.observe(outputs.float().cpu() if task.outputs else outputs, targets)
            observed = observed if start else rows.new_zeros(len(chosen), rows.shape[1])
            observed[places.start : places.stop] = rows[: len(places)]
            if places:
                counted += count_targets(targets)
                loss += summed.item()
    finally:
        model.train(was_training)

    loss, counted = world.sum(loss, counted)
    observed = world.sum_tensor(observed) if observed.numel() else observed
    return {"examples": len(chosen), "loss": loss / counted} | split.metrics(
        loss / counted, int(counted), observed, chosen
    )


def _choose(count: int, limit: int | None) -> Sequence[int]:
    """All indices, or a fixed sample. It is drawn at random because many splits are sorted by class."""
    if limit is None or limit >= count:
        return range(count)
    return np.sort(np.random.RandomState(0).permutation(count)[:limit]).tolist()
