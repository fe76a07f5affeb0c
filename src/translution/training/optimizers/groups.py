"""Which parameters share a rate, a decay and a rule."""

from typing import Any

from translution.models.base import Model
from translution.models.config import PyramidConfig
from translution.training.optimizers.muon import MOMENTUM, hidden_matrices
from translution.training.options import Recipe

# An lm's rates, as multiples of that of its blocks' matrices. The scheme is modded-nanogpt's and nanochat's.
RATES = {"embedding": 15.0, "ngrams": 4.0, "head": 1.25, "rest": 2.0}
CLASSIFIER_RATES = {"embedding": 1.0, "ngrams": 0.15, "head": 1.0, "rest": 1.0}  # an encoder's embedding starts small
CONVS2S_RATES = {"embedding": 3.0, "head": 1.25, "rest": 1.0}
TRANSLATOR_MOMENTUM = 0.9
BETAS = (0.8, 0.99)
TABLES = ("embedding", "ngrams")  # of which a step reads few rows


def pyramid_rates(*, segments: bool) -> tuple[dict[str, float], float]:
    """Its rates, and Muon's momentum."""
    head, rest, momentum = (1.0, 1.0, 0.8) if segments else (0.4, 2.0, 0.9)
    return {"head": head, "mirror_head": head, "rest": rest}, momentum


def parameter_groups(model: Model, recipe: Recipe) -> list[dict[str, Any]]:
    """Groups for `Optimizer`."""
    if model.lean and model.config.family == "gpt":
        return _lean_groups(model, recipe, RATES)
    if model.lean and model.config.family == "seq2seq":
        return _lean_groups(model, recipe, RATES, TRANSLATOR_MOMENTUM)
    if model.config.family == "convs2s":
        return _lean_groups(model, recipe, CONVS2S_RATES, TRANSLATOR_MOMENTUM)
    if model.lean and getattr(model.config, "classes", None):
        return _lean_groups(model, recipe, CLASSIFIER_RATES)
    if isinstance(model.config, PyramidConfig):
        return _lean_groups(model, recipe, *pyramid_rates(segments=model.config.pool == "none"))
    decayed = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    return [{"params": decayed, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]


def _lean_groups(
    model: Model, recipe: Recipe, rates: dict[str, float], momentum: float = MOMENTUM
) -> list[dict[str, Any]]:
    """Only the matrices decay."""
    matrices = dict(hidden_matrices(model))
    parts: dict[str, list[Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter not in matrices:
            part = name.partition(".")[0]
            parts.setdefault(part if part in rates else "rest", []).append(parameter)
    adam = {"betas": BETAS, "eps": 1e-10, "weight_decay": 0.0}  # a rare token's gradients are tiny
    rest = {"params": parts.pop("rest"), "rate": rates["rest"], "betas": BETAS, "weight_decay": 0.0}
    groups = [adam | {"params": own, "rate": rates[part], "rowwise": part in TABLES} for part, own in parts.items()]
    hidden = {"params": [*matrices], "betas": BETAS, "momentum": momentum, "weight_decay": recipe.weight_decay}
    return [hidden, rest, *groups]
