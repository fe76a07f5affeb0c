"""Trains an lm, its controls and LFM2 for the same time on the same tokens, and scores them in bits per byte.

    pip install . transformers
    python examples/lm_against_lfm2.py DATA --seconds 60

DATA holds a train, a valid and a test text.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import racing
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
from translution.training.planning.schedule import forgets
from translution.training.scoring import score
from translution.training.speed.fusing import fuse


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
    steps: int = 0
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


class Learner(racing.Learner):
    def __init__(self, trial: Trial, device: str, data: Data) -> None:
        super().__init__(trial, device)
        self.data, (self.model, self.optimizer) = data, ENTRIES[trial.entry](trial, self.world.device)
        self.batches = TrainBatches(data.split("train"), batch_size=trial.batch_size, seed=trial.seed)

    def after(self, steps: int) -> None:
        epoch = self.data.split("train").epoch / self.trial.batch_size
        if getattr(self.model, "ngrams", None) and forgets(steps, self.trial.steps, epoch):
            self.model.ngrams.weight.detach().zero_()

    def scores(self) -> dict[str, float]:
        """Bits per byte; and the loss on test passages when they come a second time, over that of the first time."""
        run = partial(score, self.model.eval(), world=self.world, batch_size=64)
        scores = {name: run(self.data.split(name))["bits_per_byte"] for name in ("val", "test")}
        half, device = self.trial.context // 2, self.world.device
        ids = self.data.split("test").examples(range(64))[0][:, :half].repeat(1, 2).to(device)
        places = torch.arange(2 * half, device=device)
        parts = [((places + 1) % half > 0) & part for part in (places < half, places >= half)]
        new, again = (self.model(ids, targets=ids.roll(-1, 1).where(part, -100)) for part in parts)
        return scores | {"repeat": (again / new).item()}


def main() -> None:
    shared = {"batch_size": 16, "context": 128, "vocab": 4096, "ngrams": 2**18}
    args = racing.parser_for(__doc__, [*ENTRIES], ["64x3", "96x3"], **shared).parse_args()
    data = open_data(args.data, DataOptions(tokenizer=f"bpe:{args.vocab}", context=args.context))
    given = args.batch_size, args.context, data.kind.tokenizer.vocab, args.ngrams, args.precision, args.timed_on
    models = [Trial(entry, *map(int, size.split("x")), *given) for entry in args.entries for size in args.sizes]
    racing.Race(partial(Learner, data=data), args.log, args.device).run(models, args, min)


if __name__ == "__main__":
    main()
