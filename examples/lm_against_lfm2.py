"""Trains an lm, its controls and LFM2 for the same time on the same tokens, and scores them in bits per byte.

    pip install . transformers
    python examples/lm_against_lfm2.py DATA --seconds 60

DATA holds a train, a valid and a test text. All entries first take steps in turns, which gives each its number of steps
whatever the machine's drift. Compiling and reading batches are not timed. The validation split chooses each size's rate,
in shorter runs, and then the size. That is trained with each seed and scored on the test split.

With `--timed-on cpu --device cuda`, a GPU takes the steps that the CPU would have time for. Both come from the log
where it has them, so they may be in two machines.
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Lfm2Config, Lfm2ForCausalLM

from translution import create_model
from translution.bench.measure import median_seconds
from translution.data.batches import TrainBatches
from translution.data.options import DataOptions
from translution.data.pipeline import Data, open_data
from translution.training.optimizers import Optimizer, make_optimizer
from translution.training.optimizers.groups import BETAS, RATES
from translution.training.options import Recipe
from translution.training.planning.schedule import forgets, rate
from translution.training.scoring import score
from translution.training.speed.fusing import fuse
from translution.training.speed.process import memory_kept
from translution.training.step import compute_gradient, update
from translution.training.world import World, choose_device

SEARCH = 0.4  # of the steps, in which rates are compared
TIMING = 2.0  # seconds for each model


class Trial(NamedTuple):
    entry: str
    dim: int
    depth: int
    batch_size: int
    context: int
    vocab: int
    ngrams: int
    precision: str
    timed_on: str
    lr: float = 0
    steps: int = 0  # none in the record of a pace
    seed: int = 0

    @property
    def heads(self) -> int:
        return max(2, self.dim // 64)


def ours(
    trial: Trial, device: torch.device, *, one_rate: bool = False, optimizer: Any = "muon", **changes: Any
) -> tuple[nn.Module, Optimizer]:
    sizes = {key: getattr(trial, key) for key in ("dim", "depth", "heads", "context", "vocab", "ngrams")}
    fuse(model := create_model("lm-a", device=device, **sizes | changes))
    made = make_optimizer(model, Recipe(optimizer=optimizer, lr=trial.lr, weight_decay=0), device)
    for group in made.param_groups if one_rate else ():
        group["rate"] = 1
    return model, made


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


def lfm2(trial: Trial, device: torch.device) -> tuple[nn.Module, Optimizer]:
    """It is compiled, and gets an lm's Muon, rates, first embeddings and first head."""
    model = LFM2(trial).to(device)
    layers, embedding, head = model.inner.model.layers, model.inner.model.embed_tokens, model.inner.lm_head
    nn.init.normal_(embedding.weight)
    nn.init.zeros_(head.weight)
    matrices = {module.weight: False for module in layers.modules() if isinstance(module, nn.Linear)}
    rest = [weight for weight in model.parameters() if weight not in {*matrices, embedding.weight, head.weight}]
    parts = {"matrices": [*matrices], "embedding": [embedding.weight], "head": [head.weight], "rest": rest}
    groups = [{"params": own, "rate": RATES.get(part, 1)} for part, own in parts.items()]
    model.forward = torch.compile(model.forward, dynamic=False)
    return model, Optimizer(groups, matrices.items(), lr=trial.lr, betas=BETAS, eps=1e-10, weight_decay=0, fused=True)


ENTRIES: dict[str, Callable[[Trial, torch.device], tuple[nn.Module, Any]]] = {
    "lm": ours,
    "lfm2": lfm2,
    "rope": partial(ours, mixer="attention:position=rope"),
    "primer": partial(ours, mixer="attention:position=rope,taps=4"),
    "no-near": partial(ours, mixer="depthwise"),
    "no-ngrams": partial(ours, ngrams=0),
    "one-rate": partial(ours, one_rate=True),
    "adamw": partial(ours, optimizer="adamw"),
    "paper-block": partial(ours, block="paper"),  # which has one rate too
}


class Learner:
    def __init__(self, trial: Trial, data: Data, device: str) -> None:
        torch.manual_seed(trial.seed)
        self.trial, self.data, self.world = trial, data, World(choose_device(device))
        self.model, self.optimizer = ENTRIES[trial.entry](trial, self.world.device)
        self.batches = TrainBatches(data.split("train"), batch_size=trial.batch_size, seed=trial.seed)

    def step(self, batch: tuple[Tensor, Tensor], lr: float) -> None:
        options: Any = {"kind": self.data.kind, "precision": self.trial.precision}
        norm = compute_gradient(self.model.train(), batch[0].contiguous(), batch[1], self.world, **options).norm
        update(self.model, self.optimizer, lr=lr, norm=norm, clip=0)

    def train(self) -> None:
        """By the schedule of `translution train`."""
        steps, epoch = self.trial.steps, self.data.split("train").epoch / self.trial.batch_size
        recipe = Recipe(lr=self.trial.lr, warmup=0.02, schedule="linear", decay=0.6)
        for step in range(steps):
            self.step(self.batches.get(step), rate(step, steps, recipe))
            if getattr(self.model, "ngrams", None) and forgets(step + 1, steps, epoch):
                self.model.ngrams.weight.detach().zero_()

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def scores(self) -> dict[str, float]:
        """Bits per byte; and the loss on test passages when they come a second time, over that of the first time."""
        run = partial(score, self.model.eval(), world=self.world, batch_size=64)
        scores = {name: run(self.data.split(name))["bits_per_byte"] for name in ("val", "test")}
        half, device = self.trial.context // 2, self.world.device
        ids = self.data.split("test").examples(range(64))[0][:, :half].repeat(1, 2).to(device)
        places = torch.arange(2 * half, device=device)
        parts = [((places + 1) % half > 0) & part for part in (places < half, places >= half)]
        new, again = (self.model(ids, targets=ids.roll(-1, 1).where(part, -100)) for part in parts)
        return {name: round(value, 4) for name, value in (scores | {"repeat": (again / new).item()}).items()}


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def get(self, trial: Trial) -> dict[str, Any] | None:
        """The last record of the trial."""
        records = map(json.loads, self.path.read_text().splitlines()[::-1] if self.path.exists() else ())
        return next((record for record in records if trial == tuple(map(record.get, Trial._fields))), None)

    def add(self, trial: Trial, **figures: float) -> dict[str, Any]:
        with self.path.open("a") as file:
            print(json.dumps(record := trial._asdict() | figures), file=file)
        return record


def paces(models: list[Trial], data: Data, log: Log) -> dict[Trial, float]:
    """Seconds a step. If the log lacks one model, all are timed again."""
    if not all(map(log.get, models)):
        learners = {model: Learner(model._replace(lr=0.01), data, model.timed_on) for model in models}
        steps: Any = {model: partial(own.step, own.batches.get(0), 1e-4) for model, own in learners.items()}
        device = next(iter(learners.values())).world.device
        median_seconds(steps, device, 0)  # which compiles
        for model, seconds in median_seconds(steps, device, TIMING * len(steps)).items():
            log.add(model, pace=seconds)
    return {model: log.get(model)["pace"] for model in models}


def result(trial: Trial, data: Data, log: Log, device: str) -> dict[str, Any]:
    if record := log.get(trial):
        return record
    with torch.compiler.set_stance("default" if device == trial.timed_on else "force_eager"):
        (learner := Learner(trial, data, device)).train()
    return log.add(trial, **learner.scores())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=[*ENTRIES])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--sizes", nargs="+", default=["64x3", "96x3"], help="each a dim and a depth")
    parser.add_argument("--rates", nargs="+", type=float, default=[0.005, 0.01, 0.02])
    parser.add_argument("--seeds", type=int, default=3)
    shared = {"batch-size": 16, "context": 128, "vocab": 4096, "ngrams": 2**18, "precision": "float32", "timed-on": "cpu"}
    for name, default in shared.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--device", help="which trains; by default the one that is timed")
    parser.add_argument("--log", type=Path, default=Path("lm-trials.jsonl"), help="what it holds is not run again")
    args = parser.parse_args()

    data, log = open_data(args.data, DataOptions(tokenizer=f"bpe:{args.vocab}", context=args.context)), Log(args.log)
    given = args.batch_size, args.context, data.kind.tokenizer.vocab, args.ngrams, args.precision, args.timed_on
    models = [Trial(entry, *map(int, size.split("x")), *given) for entry in args.entries for size in args.sizes]
    run = partial(result, data=data, log=log, device=args.device or args.timed_on)
    with memory_kept(), torch._dynamo.config.patch(recompile_limit=64):
        full = [model._replace(steps=round(args.seconds / pace)) for model, pace in paces(models, data, log).items()]
        for entry in args.entries:
            sizes = [[trial._replace(lr=lr) for lr in args.rates] for trial in full if trial.entry == entry]
            tuned = [min(own, key=lambda t: run(t._replace(steps=round(SEARCH * t.steps)))["val"]) for own in sizes]
            best = min(tuned, key=lambda trial: run(trial)["val"])
            tests = [run(best._replace(seed=seed))["test"] for seed in range(args.seeds)]
            about = f"{entry}, {best.dim} × {best.depth}, {best.steps} steps at {best.lr}"
            print(f"{about}: {statistics.mean(tests):.3f} bits per byte, of {tests}")


if __name__ == "__main__":
    main()
