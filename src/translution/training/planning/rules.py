"""Which family's defaults a run follows. A new family adds a `Rule` to `recipes.py`, and a row here."""

from typing import Any

from translution.models.names import MODELS
from translution.training.options import Architecture, TrainOptions, seconds_in
from translution.training.planning.recipes import (
    CONVS2S,
    ENCODER,
    LM,
    POINTS,
    POTENTIAL,
    PYRAMID,
    SEGMENTER,
    SEQ2SEQ,
    VIT,
)
from translution.training.planning.rule import Rule, Values

DEFAULT_SECONDS = 300
PAPER: Values = {
    **{"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.05, "clip": 1.0, "dropout": 0.0},
    **{"warmup": 0.05, "schedule": "cosine", "decay": 1.0},
}
_SHAPE = {*vars(Architecture()), "context"} - {"dropout"}  # what a model that is named or saved decides

# By a kind of data's `best`, or else by the family that reads it.
BEST = {
    "convs2s": CONVS2S,
    "gpt": LM,
    "encoder": ENCODER,
    "vit": VIT,
    "pyramid": PYRAMID,
    "segmenter": SEGMENTER,
    "seq2seq": SEQ2SEQ,
    "points": POINTS,
    "potential": POTENTIAL,
}
# By the start of a model's name. Any other that is named gets the paper's recipe.
OWN = {"lm": LM, "pyramid": PYRAMID, "seq2seq": SEQ2SEQ, "convs2s": CONVS2S, "points": POINTS}


def rule_for(architecture: Architecture, family: str, best: str = "", saved: Values | None = None) -> Rule:
    """For a kind of data of that `family` and `best`. `saved` is the config of the model of --init."""
    name, usual = architecture.model, VIT if family == "vit" and _asks_for_a_vit(architecture) else BEST[best or family]
    if saved is None and name is None:
        return usual.at(architecture.dim) if architecture.dim else usual
    start = str(name).partition("-")[0] if saved is None else _start_of(saved)
    if (own := SEGMENTER if best == "segmenter" else OWN.get(start)) is None:
        usual = BEST[family]
        return Rule({}, epochs=usual.epochs, fewest_steps=usual.fewest_steps)
    if saved is not None:
        return own.at(saved["dim"], 0.25).without(_SHAPE)
    return own.at(architecture.dim or MODELS[str(name)]["dim"]).without(_SHAPE - {"context", "ngrams", "views"})


def _asks_for_a_vit(architecture: Architecture) -> bool:
    own = architecture.patch_size, architecture.stem, architecture.positions, architecture.norm
    return any(own) or architecture.pool in ("auto", "class")


def _start_of(saved: Values) -> str:
    return "lm" if (saved["family"], saved.get("block")) == ("gpt", "lean") else saved["family"]


def vocab_for(options: TrainOptions, family: str, size: int) -> int:
    """The tokens of the BPE that a run learns from `size` bytes if it is given no tokenizer, or 0 for none."""
    return rule_for(options.architecture, family).vocab(size, seconds_in(options.recipe.time or DEFAULT_SECONDS))


def filled(options: TrainOptions, values: Values) -> TrainOptions:
    """The options, with these values for those that are unset."""
    held = options.hyperparameters() | vars(options.execution)
    return options.updated(**{name: value for name, value in values.items() if held[name] is None})


def with_recipe(options: TrainOptions, data: Any = None) -> TrainOptions:
    """The options with the whole recipe of the model that they name, whatever the time and the amount of data.

    With no `data`, what depends on it is left open.
    """
    if (name := options.architecture.model) in MODELS:
        best = data.kind.best if data else ""
        rule = rule_for(options.architecture, data.kind.family if data else MODELS[name]["family"], best).without(
            _SHAPE
        )
        values = rule.values(rule.sizes[0], {})
        later = {"batch_size", *vars(options.augmentation)}
        values = (
            data.kind.suited(data.splits["train"], values)
            if data
            else {key: values[key] for key in values.keys() - later}
        )
        options = filled(options, values)
    return filled(options, PAPER)
