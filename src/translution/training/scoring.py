"""Scoring a model on a split, with the same result on any number of processes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from translution.data.kind import Split
from translution.tasks.translation import DECODED
from translution.training.setup import RunSetup, micro_batch_size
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
    calibrating: bool = False,
    decoding: bool = True,
) -> dict[str, Any]:
    """The metrics over a split, or over `limit` examples of it. `between` is called before each batch.

    Each process takes up to `batch_size` examples at a time. All make the same number of calls to the model, as a
    sharded one needs, and each example is counted once. When `calibrating`, the metrics are those of the outputs over
    the "temperature" that suits the split best. When `decoding`, each process also has a translator write them all.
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
            inputs, targets = split.examples(indices := [chosen[place] for place in places or [0]])
            with world.autocast(precision):
                summed, outputs = split.kind.scored(model, inputs, targets, world.device)
            outputs = outputs.float().cpu() if task.outputs else outputs
            rows = outputs if calibrating else split.observe(outputs, targets, indices)
            observed = observed if start else rows.new_zeros(len(chosen), rows.shape[1])
            observed[places.start : places.stop] = rows[: len(places)]
            if places:
                counted += count_targets(targets)
                loss += summed.item()
    finally:
        model.train(was_training)

    loss, counted = world.sum(loss, counted)
    observed = world.sum_tensor(observed) if observed.numel() else observed
    fitted = {}
    if calibrating:
        targets = torch.from_numpy(split.targets[chosen])  # type: ignore[attr-defined]
        fitted["temperature"] = task.temperature(observed, targets)
        outputs = observed / fitted["temperature"]
        loss, observed = task.loss(outputs, targets).item(), task.observe(outputs, targets)
    metrics = split.metrics(loss / counted, int(counted), observed, chosen)
    metrics |= split.decoded(model, chosen, world.device) if decoding else {}
    return {"examples": len(chosen), "loss": loss / counted, **metrics, **fitted}


def validate(
    setup: RunSetup, model: nn.Module, world: World, between: Callable[[], object] = lambda: None, limit: int = 0
) -> dict[str, Any]:
    """`score` on a run's validation split, as its options ask."""
    execution = setup.options.execution
    # Compiling for evaluation and its last, shorter batch would cost more than it saves.
    with torch.compiler.set_stance("force_eager") if execution.compile else nullcontext():
        return score(
            model,
            setup.data.splits["val"],
            world,
            batch_size=micro_batch_size(setup, world),
            limit=limit or execution.eval_examples,
            between=between,
            calibrating=setup.data.kind.calibrates
            or bool(setup.options.augmentation.smoothing and setup.data.kind.task.outputs),
            decoding=setup.metric in DECODED,
        )


def _choose(count: int, limit: int | None) -> Sequence[int]:
    """All indices, or a fixed sample. It is drawn at random because many splits are sorted by class."""
    if limit is None or limit >= count:
        return range(count)
    return np.sort(np.random.RandomState(0).permutation(count)[:limit]).tolist()
