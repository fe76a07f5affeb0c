"""Trains an lm, its controls and LFM2 for the same time on the same tokens, and scores them in bits per byte.

    pip install . transformers
    python examples/lm_against_lfm2.py DATA --seconds 60

DATA holds a train, a valid and a test text. The validation split chooses each size's rate, in shorter runs, and then
the size. That is trained with each seed and scored on the test split. Compiling and reading batches are not timed.
"""

import argparse
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Lfm2Config, Lfm2ForCausalLM

from translution import create_model
from translution.data.batches import TrainBatches
from translution.data.options import DataOptions
from translution.data.pipeline import Data, open_data
from translution.training.optimizers import Optimizer, make_optimizer
from translution.training.optimizers.groups import BETAS, RATES
from translution.training.options import Recipe
from translution.training.scoring import score
from translution.training.speed.fusing import fuse
from translution.training.speed.process import memory_kept
from translution.training.step import compute_gradient, update
from translution.training.world import World

WARM_UP, DECAY, SEARCH = 0.02, 0.6, 0.4  # shares of the time
WORLD = World(torch.device("cpu"))


class Trial(NamedTuple):
    entry: str
    dim: int
    depth: int
    lr: float
    seed: int
    seconds: float
    batch_size: int
    context: int
    vocab: int
    ngrams: int

    @property
    def heads(self) -> int:
        return max(2, self.dim // 64)


def ours(trial: Trial, *, one_rate: bool = False, **changes: Any) -> tuple[nn.Module, Optimizer]:
    sizes = {key: getattr(trial, key) for key in ("dim", "depth", "heads", "context", "vocab", "ngrams")}
    fuse(model := create_model("lm-a", **sizes | changes))
    optimizer = make_optimizer(model, Recipe(optimizer="muon", lr=trial.lr, weight_decay=0), WORLD.device)
    for group in optimizer.param_groups if one_rate else ():
        group["rate"] = 1
    return model, optimizer


class LFM2(nn.Module):
    """Its attention stands where an lm's does, and its MLP has as many weights, or else `hidden` units."""

    takes_documents = False

    def __init__(self, trial: Trial, hidden: int | None = None) -> None:
        super().__init__()
        plan = create_model("lm-a", depth=trial.depth, device="meta").config.mixers
        config = Lfm2Config(
            vocab_size=trial.vocab,
            hidden_size=trial.dim,
            intermediate_size=hidden or 16 * math.ceil(trial.dim / 6),
            block_auto_adjust_ff_dim=False,
            num_hidden_layers=trial.depth,
            num_attention_heads=trial.heads,
            num_key_value_heads=trial.heads,
            layer_types=["conv" if spec.name == "near" else "full_attention" for spec in plan],
            tie_word_embeddings=False,
            pad_token_id=None,
        )
        self.inner = Lfm2ForCausalLM(config)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        logits = self.inner(ids, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def lfm2(trial: Trial) -> tuple[nn.Module, Optimizer]:
    """It is compiled, and gets an lm's Muon, rates, first embeddings and first head."""
    model = LFM2(trial)
    layers, embedding, head = model.inner.model.layers, model.inner.model.embed_tokens, model.inner.lm_head
    nn.init.normal_(embedding.weight)
    nn.init.zeros_(head.weight)
    matrices = {module.weight: False for module in layers.modules() if isinstance(module, nn.Linear)}
    rest = [weight for weight in model.parameters() if weight not in {*matrices, embedding.weight, head.weight}]
    parts = {"matrices": [*matrices], "embedding": [embedding.weight], "head": [head.weight], "rest": rest}
    groups = [{"params": own, "rate": RATES.get(part, 1)} for part, own in parts.items()]
    model.forward = torch.compile(model.forward, dynamic=False)
    return model, Optimizer(groups, matrices.items(), lr=trial.lr, betas=BETAS, eps=1e-10, weight_decay=0, fused=True)


ENTRIES: dict[str, Callable[[Trial], tuple[nn.Module, Any]]] = {
    "lm": ours,
    "lfm2": lfm2,
    "rope": partial(ours, mixer="attention:position=rope"),
    "primer": partial(ours, mixer="attention:position=rope,taps=4"),
    "no-near": partial(ours, mixer="depthwise"),
    "no-ngrams": partial(ours, ngrams=0),
    "one-rate": partial(ours, one_rate=True),
}


def train(trial: Trial, data: Data) -> tuple[nn.Module, int]:
    """Warm-up, a flat stretch and linear decay, by the share of the time that is spent."""
    torch.manual_seed(trial.seed)
    model, optimizer = ENTRIES[trial.entry](trial)
    batches = TrainBatches(data.split("train"), batch_size=trial.batch_size, seed=trial.seed)
    spent = 0.0
    for step in itertools.count():
        if (share := spent / trial.seconds) >= 1:
            return model, step
        inputs, targets = batches.get(step)
        start = time.perf_counter()
        norm = compute_gradient(model.train(), inputs.contiguous(), targets, WORLD, kind=data.kind).norm
        update(model, optimizer, lr=trial.lr * min(1, share / WARM_UP, (1 - share) / DECAY), norm=norm, clip=0)
        spent += (time.perf_counter() - start) * (step > 0)  # the first step compiles, and has a rate of 0
    raise AssertionError


def result(trial: Trial, data: Data, log: Path) -> dict[str, Any]:
    """From the log, if an earlier call finished this trial."""
    for record in map(json.loads, log.read_text().splitlines() if log.exists() else ()):
        if trial == tuple(record[key] for key in Trial._fields):
            return record
    with memory_kept():
        return logged(trial, *train(trial, data), data, log)


@torch.no_grad()
def loss_on_a_repeat(model: nn.Module, data: Data) -> float:
    """The loss on test passages of half the context when they come a second time, over that of the first time."""
    ids = data.split("test").examples(range(64))[0][:, : (half := data.kind.context // 2)].repeat(1, 2)
    first = torch.arange(2 * half) < half
    counted = (torch.arange(2 * half) + 1) % half > 0
    new, again = (model.eval()(ids, targets=ids.roll(-1, 1).where(counted & part, -100)) for part in (first, ~first))
    return (again / new).item()


@torch.compiler.set_stance("force_eager")
def logged(trial: Trial, model: nn.Module, steps: int, data: Data, log: Path) -> dict[str, Any]:
    scores = {name: score(model, data.split(name), WORLD, batch_size=16) for name in ("val", "test")}
    record = trial._asdict() | {"steps": steps} | {name: round(own["bits_per_byte"], 4) for name, own in scores.items()}
    record["repeat"] = round(loss_on_a_repeat(model, data), 3)
    with log.open("a") as file:
        print(json.dumps(record), file=file)
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=[*ENTRIES])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--sizes", nargs="+", default=["64x3", "96x3"], help="each a dim and a depth")
    parser.add_argument("--rates", nargs="+", type=float, default=[0.005, 0.01, 0.02])
    parser.add_argument("--seeds", type=int, default=3)
    for name, default in {"batch-size": 16, "context": 128, "vocab": 4096, "ngrams": 2**18}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--log", type=Path, default=Path("lm-trials.jsonl"), help="trials in it are not run again")
    args = parser.parse_args()

    data = open_data(args.data, DataOptions(tokenizer=f"bpe:{args.vocab}", context=args.context))
    shared = args.seconds, args.batch_size, args.context, data.kind.tokenizer.vocab, args.ngrams
    run, short = partial(result, data=data, log=args.log), SEARCH * args.seconds
    for entry in args.entries:
        sizes = [[Trial(entry, *map(int, size.split("x")), lr, 0, *shared) for lr in args.rates] for size in args.sizes]
        tuned = [min(own, key=lambda trial: run(trial._replace(seconds=short))["val"]) for own in sizes]
        best = min(tuned, key=lambda trial: run(trial)["val"])
        tests = [run(best._replace(seed=seed))["test"] for seed in range(args.seeds)]
        print(
            f"{entry}, {best.dim} × {best.depth} at {best.lr}: {statistics.mean(tests):.3f} bits per byte, of {tests}"
        )


if __name__ == "__main__":
    main()
