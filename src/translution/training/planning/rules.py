"""The defaults of each family of models, by the time and the data that a run has. Imports no torch.

A new family adds a `Rule`, and a row of `BEST` if it is the best for its kind of data. docs/training.md has the runs
from which the figures come.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from translution.models.names import MODELS
from translution.training.options import Architecture, TrainOptions

Values = Mapping[str, Any]  # of options, by name

DEFAULT_SECONDS = 300
PAPER: Values = {
    **{"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.05, "clip": 1.0, "dropout": 0.0},
    **{"warmup": 0.05, "schedule": "cosine", "decay": 1.0},
}
_SHAPE = {*vars(Architecture()), "context"} - {"dropout"}


class Size(NamedTuple):
    options: Values
    steps: int = 0  # the fewest at which it beats the size before it
    data: int = 0  # and the fewest training examples, or tokens of running text


@dataclass(frozen=True)
class Rule:
    options: Values  # at every size
    sizes: tuple[Size, ...] = (Size({}),)  # from the quickest
    usual: int = 0  # the size of a run whose length is given in steps
    epochs: float = math.inf  # after which more would not help, so that a run with no --time stops
    fewest_steps: int = 200  # of such a run
    # The values that change for a run that sees its data so many times.
    repeating: Callable[[Values, float], Values] = lambda values, epochs: {}

    def without(self, names: set[str]) -> "Rule":
        def kept(values: Values) -> Values:
            return {name: value for name, value in values.items() if name not in names}

        sizes = tuple(size._replace(options=kept(size.options)) for size in self.sizes)
        return replace(self, options=kept(self.options), sizes=sizes)

    def at(self, dim: int) -> "Rule":
        """The rule for a width that is settled, with the rates of the nearest size."""
        near = min(self.sizes, key=lambda size: abs(math.log(size.options["dim"] / dim))).options
        return replace(self, sizes=(Size({**near, "heads": max(1, dim * near["heads"] // near["dim"])}),), usual=0)


def _size(dim: int, depth: int, heads: int, batch_size: int, lr: float, *least: int, **others: Any) -> Size:
    return Size({"dim": dim, "depth": depth, "heads": heads, "batch_size": batch_size, "lr": lr, **others}, *least)


_MUON: Values = {"optimizer": "muon", "warmup": 0.02, "schedule": "linear", "decay": 0.65}

LM = Rule(
    {**_MUON, "model": "lm-a"},
    (
        _size(64, 2, 1, 16, 1e-2, context=64, ngrams=0),
        _size(128, 4, 2, 16, 1e-2, 300, 200_000, context=128),
    ),
    usual=1,
    epochs=4,
)
ENCODER = Rule({**_MUON, "model": "encoder-a", "mixer": "depthwise"}, (_size(64, 2, 2, 32, 3e-3),), epochs=4)
VIT = Rule({**_MUON, "model": "vit-a", "mixer": "depthwise"}, (_size(64, 3, 2, 64, 3e-3),), epochs=30)
POINTS = Rule({**_MUON, "model": "points-a"}, (_size(64, 3, 4, 32, 3e-3),), epochs=200)

BEST = {"gpt": LM, "encoder": ENCODER, "vit": VIT, "points": POINTS}  # by the family that reads a kind of data
OWN = {"lm": LM}  # by the start of a model's name. Any other that is named gets the paper's recipe.


def rule_for(architecture: Architecture, family: str, saved: Values | None = None) -> Rule:
    """`saved` is the config of the model of --init."""
    if saved is not None:
        own = LM if (family, saved["block"]) == ("gpt", "lean") else None
        return own.at(saved["dim"]).without(_SHAPE) if own else Rule({}, epochs=BEST[family].epochs)
    if (name := architecture.model) is None:
        return BEST[family].at(architecture.dim) if architecture.dim else BEST[family]
    if own := OWN.get(name.partition("-")[0]):
        return own.at(architecture.dim or MODELS[name]["dim"]).without(_SHAPE - {"context"})
    return Rule({}, epochs=BEST[family].epochs)


def vocabulary(options: TrainOptions) -> int:
    """The most tokens of the BPE that a run learns if it is given no tokenizer, or 0 for bytes."""
    name = options.architecture.model
    return 4096 if name is None or name.partition("-")[0] in OWN else 0


def filled(options: TrainOptions, values: Values) -> TrainOptions:
    """The options, with these values for those that are unset."""
    held = options.hyperparameters() | vars(options.execution)
    return options.updated(**{name: value for name, value in values.items() if held[name] is None})


def with_recipe(options: TrainOptions) -> TrainOptions:
    """The options with the whole recipe of the model that they name, whatever the time and the data."""
    name = options.architecture.model
    if name in MODELS:
        rule = rule_for(options.architecture, MODELS[name]["family"]).without(_SHAPE)
        options = filled(options, {**rule.options, **rule.sizes[0].options})
    return filled(options, PAPER)
