"""Trains a model of points and PyTorch Geometric's SchNet on QM9 for the same processor time, on one thread.

    pip install ".[atoms]" torch_geometric
    python examples/qm9_against_schnet.py DATA

DATA holds train.xyz.gz and val.xyz.gz. Every model sees the same batches, loss, optimiser and neighbour search. Its
learning rate is chosen in shorter runs, on 1,000 molecules held out of the training file, so val.xyz.gz is a test set.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch_geometric.nn import SchNet

from translution import create_model
from translution.data.labelled import LabelledSplit
from translution.data.options import DataOptions
from translution.data.pipeline import open_data
from translution.ops.points.neighbours import find_pairs

CUTOFF, BATCH_SIZE, HELD_OUT, WARM_UP = 5.0, 32, 1000, 0.05


def radius_graph(positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    """SchNet's own search needs pyg-lib, which pip does not have."""
    query, key, offsets = find_pairs(positions, batch, None, CUTOFF, pair_bytes=0)
    other = query != key
    return torch.stack([key[other], query[other]]), CUTOFF * offsets[other].norm(dim=1)


def schnet(width: int, depth: int) -> nn.Module:
    return SchNet(width, width, depth, cutoff=CUTOFF, interaction_graph=radius_graph)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "translution": lambda: create_model("points-a", cutoff=CUTOFF),
    "attention": lambda: create_model("points-a", cutoff=CUTOFF, mixer="attention"),
    "schnet": lambda: schnet(128, 6),  # its published size
    "schnet-small": lambda: schnet(64, 3),
}


def error(model: nn.Module, split: LabelledSplit, rows: Tensor) -> Tensor:
    points, targets = split.examples(rows.tolist())
    present = points.present
    elements = points.features[present] + 1  # SchNet keeps 0 for padding
    return (model(elements, points.positions[present].float(), present.nonzero()[:, 0]) - targets).abs()


def train(name: str, split: LabelledSplit, rows: Tensor, lr: float, seconds: float, seed: int) -> tuple[nn.Module, int]:
    """Linear warm-up and cosine decay, by the share of the time that is spent."""
    torch.manual_seed(seed)
    model, order = MODELS[name](), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01, fused=True)
    epochs = (rows[torch.randperm(len(rows), generator=order)].split(BATCH_SIZE) for _ in itertools.count())
    start = time.process_time()
    for step, batch in enumerate(itertools.chain.from_iterable(epochs)):
        if (spent := (time.process_time() - start) / seconds) >= 1:
            return model.eval(), step
        optimizer.param_groups[0]["lr"] = lr * min(spent / WARM_UP, (1 + math.cos(math.pi * spent)) / 2)
        error(model, split, batch).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the batches never end")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--rates", type=float, nargs="+", default=[0.001, 0.002, 0.004])
    parser.add_argument("--search-minutes", type=float, default=2, help="for each rate")
    parser.add_argument("--minutes", type=float, default=30, help="for the run at the best rate; 0 leaves it out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the tails of SchNet's Gaussians would slow its products on Intel processors
    data = open_data(options.data, DataOptions(label_column="U0_atomization"))
    training, test, in_mev = data.splits["train"], data.splits["val"], 1000 * data.kind.task.target_std[0]
    rows = torch.arange(len(training))

    def score(name: str, lr: float, minutes: float, seed: int, *, final: bool) -> float:
        model, steps = train(name, training, rows if final else rows[HELD_OUT:], lr, 60 * minutes, seed)
        split, scored = (test, torch.arange(len(test))) if final else (training, rows[:HELD_OUT])
        with torch.no_grad():
            mae = in_mev * torch.cat([error(model, split, part) for part in scored.split(100)]).mean().item()
        run = f"{name}, learning rate {lr:g}, seed {seed}, {minutes:g} minutes, {steps:,} steps"
        print(f"{run}: {'test' if final else 'validation'} MAE {mae:.1f} meV", flush=True)
        return math.inf if math.isnan(mae) else mae

    for name in options.models:
        best = options.rates[0]
        if len(options.rates) > 1:
            best = min(options.rates, key=lambda lr: score(name, lr, options.search_minutes, 0, final=False))
        for seed in options.seeds * bool(options.minutes):
            score(name, best, options.minutes, seed, final=True)


if __name__ == "__main__":
    main()
