"""The defaults of each family of models, by the time and the data that a run has. Imports no torch.

A new family adds a `Rule`, and a row of `BEST` if it is the best for its kind of data. docs/time.md has the runs
from which the figures come.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from translution.models.names import MODELS
from translution.training.options import Architecture, TrainOptions, seconds_in

Values = Mapping[str, Any]  # of options, by name

DEFAULT_SECONDS = 300
PAPER: Values = {
    **{"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.05, "clip": 1.0, "dropout": 0.0},
    **{"warmup": 0.05, "schedule": "cosine", "decay": 1.0},
}
_SHAPE = {*vars(Architecture()), "context"} - {"dropout"}  # what a model that is named or saved decides


class Size(NamedTuple):
    options: Values
    steps: int = 0  # the fewest at which it beats the size before it
    data: int = 0  # and the fewest training examples, or tokens of running text


@dataclass(frozen=True)
class Rule:
    options: Values  # at every size
    sizes: tuple[Size, ...] = (Size({}),)  # from the quickest
    usual: int = 0  # the size of a run whose length is given in steps
    # A run with no --time stops after so many epochs, for each bit of a label; but not before so many steps.
    epochs: float = math.inf
    fewest_steps: int = 0
    by_length: Callable[[Values, int, float], Values] = lambda values, steps, epochs: {}  # what changes with them
    vocab: Callable[[int, float], int] = lambda size, seconds: 0  # of a BPE, for so many bytes of text
    settled: frozenset[str] = frozenset()  # options on which the rule has no say

    def values(self, size: Size, given: Values, steps: int = 0, epochs: float = 0) -> dict[str, Any]:
        """The defaults at one size, beside the options that are `given`, and for a length if that is known."""
        values = {**self.options, **size.options}
        values |= self.by_length(values | dict(given), steps, epochs) if steps else {}
        return {name: value for name, value in values.items() if name not in self.settled}

    def without(self, names: set[str]) -> "Rule":
        return replace(self, settled=self.settled | names)

    def at(self, dim: int, share: float = 1) -> "Rule":
        """The rule for a width that is settled, with the batch of the nearest size and a `share` of its rate."""
        near = min(self.sizes, key=lambda size: abs(math.log(size.options["dim"] / max(1, dim)))).options
        heads = max(1, dim * near["heads"] // near["dim"])
        heads = next(count for count in range(heads, 0, -1) if count == 1 or dim % (2 * count) == 0)
        own = {"heads": heads, "lr": near["lr"] * share, "mlp_dim": None}
        return replace(self, sizes=(Size({**near, **own}),), usual=0)


def _size(dim: int, depth: int, heads: int, batch_size: int, lr: float, *least: int, **others: Any) -> Size:
    return Size({"dim": dim, "depth": depth, "heads": heads, "batch_size": batch_size, "lr": lr, **others}, *least)


def _vocab(wanted: int, most: int) -> int:
    return min(most, max(257, wanted // 128 * 128))


def _lm_by_length(values: Values, steps: int, epochs: float) -> Values:
    """The n-grams get a row for every four tokens that they meet between two emptyings."""
    tokens = steps * values["batch_size"] * values["context"] / max(1, epochs)
    rows = 2 ** min(18, max(10, round(math.log2(tokens / 4))))
    repeated = {"dropout": 0.1, "weight_decay": 0.3, "lr": float(f"{values['lr'] * 4 / epochs:.2g}")}
    return {"ngrams": rows, **(repeated if epochs > 5 else {})}


def _encoder_by_length(values: Values, steps: int, epochs: float) -> Values:
    surplus = min(epochs / 3, steps / 300)
    return {"dropout": 0.1, "lr": float(f"{values['lr'] / math.sqrt(surplus):.2g}")} if surplus > 1.5 else {}


_MUON: Values = {"optimizer": "muon", "warmup": 0.02, "schedule": "linear", "decay": 0.6}

LM = Rule(
    {**_MUON, "model": "lm-a", "weight_decay": 0.0, "clip": 0.0},
    (
        _size(32, 2, 2, 8, 0.01, context=128),
        _size(64, 3, 2, 8, 0.01, 300, 30_000, context=128),
        _size(64, 3, 2, 16, 0.01, 500, 250_000, context=128),
        _size(96, 3, 2, 16, 0.01, 900, 400_000, context=128),
        _size(128, 4, 2, 32, 0.008, 850, 1_000_000, context=128),
        _size(192, 4, 3, 32, 0.006, 1700, 3_000_000, context=128),
        _size(256, 6, 4, 32, 0.005, 1800, 8_000_000, context=256),
        _size(384, 8, 6, 64, 0.004, 4000, 30_000_000, context=256),
        _size(512, 12, 8, 64, 0.003, 8000, 100_000_000, context=512),
        _size(768, 12, 12, 128, 0.0025, 10_000, 300_000_000, context=512),
    ),
    usual=4,
    epochs=4,
    fewest_steps=100,
    by_length=_lm_by_length,
    vocab=lambda size, seconds: _vocab(size // 128, 4096 if seconds < 1800 else 8192),
)
ENCODER = Rule(
    {**_MUON, "model": "encoder-a", "mixer": "depthwise", "block": "lean", "metric": "loss"},  # accuracy is too noisy
    (
        _size(96, 1, 3, 32, 4e-4, mlp_dim=192),
        _size(128, 2, 4, 64, 1e-3, 2000, 40_000),
        _size(256, 4, 4, 128, 1e-3, 8000, 400_000),
    ),
    usual=1,
    epochs=3,
    fewest_steps=300,
    by_length=_encoder_by_length,
    vocab=lambda size, seconds: _vocab(size // 64, 8192),
)
VIT = Rule(
    {**_MUON, "model": "vit-a", "mixer": "depthwise"},
    (
        _size(48, 3, 2, 32, 6e-3),
        _size(48, 3, 2, 64, 6e-3, 1000, 1000),
        _size(96, 4, 3, 64, 4e-3, 2500, 5000),
        _size(192, 6, 3, 128, 3e-3, 6000, 20_000),
        _size(384, 12, 6, 256, 2e-3, 20_000, 200_000),
    ),
    usual=2,
    epochs=20,
    fewest_steps=1000,
)
POINTS = Rule(
    {**_MUON, "model": "points-a"},
    (
        _size(32, 2, 2, 16, 6e-3),
        _size(64, 3, 4, 16, 4e-3, 1000),
        _size(64, 3, 4, 32, 4e-3, 5000, 5000),
        _size(128, 4, 8, 32, 2e-3, 30_000, 5000),
        _size(256, 6, 16, 64, 1e-3, 100_000, 50_000),
    ),
    usual=1,
    epochs=200,
    fewest_steps=1000,
)

BEST = {"gpt": LM, "encoder": ENCODER, "vit": VIT, "points": POINTS}  # by the family that reads a kind of data
OWN = {"lm": LM}  # by the start of a model's name. Any other that is named gets the paper's recipe.


def rule_for(architecture: Architecture, family: str, saved: Values | None = None) -> Rule:
    """`saved` is the config of the model of --init."""
    best, name = BEST[family], architecture.model
    if saved is not None and (family, saved["block"]) == ("gpt", "lean"):
        return LM.at(saved["dim"], 0.25).without(_SHAPE)
    if saved is None and name is None:
        return best.at(architecture.dim) if architecture.dim else best
    if saved is None and name and (own := OWN.get(name.partition("-")[0])):
        return own.at(architecture.dim or MODELS[name]["dim"]).without(_SHAPE - {"context", "ngrams"})
    return Rule({}, epochs=best.epochs, fewest_steps=best.fewest_steps)


def vocab_for(options: TrainOptions, family: str, size: int) -> int:
    """The tokens of the BPE that a run learns from `size` bytes if it is given no tokenizer, or 0 for none."""
    return rule_for(options.architecture, family).vocab(size, seconds_in(options.recipe.time or DEFAULT_SECONDS))


def filled(options: TrainOptions, values: Values) -> TrainOptions:
    """The options, with these values for those that are unset."""
    held = options.hyperparameters() | vars(options.execution)
    return options.updated(**{name: value for name, value in values.items() if held[name] is None})


def with_recipe(options: TrainOptions) -> TrainOptions:
    """The options with the whole recipe of the model that they name, whatever the time and the data."""
    name = options.architecture.model
    if name in MODELS:
        rule = rule_for(options.architecture, MODELS[name]["family"]).without(_SHAPE)
        options = filled(options, rule.values(rule.sizes[0], {}))
    return filled(options, PAPER)
