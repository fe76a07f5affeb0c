"""The names, flags and formats that users' programs rely on. Lines may join surface.txt, but none may leave it."""

import inspect
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from pathlib import Path

import torch

import translution
from translution.cli import COMMANDS
from translution.layers.registry import mixer_defaults
from translution.models.names import FAMILY_DEFAULTS

FORMATS = [
    "models.storage",
    "interop.adapters",
    "interop.folders.marks",
    "runs.data",
    "runs.folder",
    "training.saving.checkpoint",
    "training.saving.best",
    "inference.exporting",
    "comparison.results",
    "cli.bench",
]
MODEL_MEMBERS = ["forward", "attention_maps", "count_parameters", "init_weights", "any_length", "blocks", "config"]
MIXER_MEMBERS = ["supports", "wants_positions", "wants_class_token", "dim", "heads", "head_dim", "causal", "tokens"]
MIXER_MEMBERS += ["takes_documents"]
OWN_MEMBERS = {"gpt": ["generate", "stream"], "pyramid": ["whiten"], "seq2seq": ["translate"], "convs2s": ["translate"]}
INNER_KEYWORDS = (
    "cache=None",
    "queries=",
    "last_only=",
    "extras=",
)  # of `forward`: they serve generation, and may change


def signature(name, function):
    for parameter in inspect.signature(function).parameters.values():
        star = {parameter.KEYWORD_ONLY: "*, ", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = (
            "" if parameter.default is parameter.empty or callable(parameter.default) else f"={parameter.default!r}"
        )
        yield f"{name}({star}{parameter.name}{default})"


def flags(options):
    for option in fields(options):
        if is_dataclass(option.default_factory):
            yield from flags(option.default_factory)
        else:
            yield option.name + ("" if option.default is MISSING else f"={option.default}".replace("\n", "\\n"))


def members(name, thing, names):
    for member in names:
        yield f"{name}.{member}"
        if inspect.ismethod(method := getattr(thing, member)):
            lines = signature(f"{name}.{member}", method)
            yield from (line for line in lines if not any(keyword in line for keyword in INNER_KEYWORDS))


def surface():
    for name in translution.__all__:
        yield name
        yield from signature(name, getattr(translution, name))
    for name, (module, _) in COMMANDS.items():
        own = set(flags(import_module(f"translution.cli.{module}").Options))
        shared = set(flags(import_module("translution.cli.train").Options)) if name == "compare" else set()
        assert shared <= own
        yield from (f"translution {name}: {flag}" for flag in sorted(own - shared))
    for name in translution.list_mixers():
        yield f"mixer {name}"
        yield from (f"mixer {name}: {key}={value}" for key, value in mixer_defaults(name).items())
    yield from (f"model {name}" for name in translution.list_models())
    for layer in (translution.Translution, translution.AlphaTranslution, translution.DepthwiseTranslution):
        yield from members(layer.__name__, layer(4, 2, 3), ["forward", "attention_weights"])
    yield from members("PointTranslution", translution.PointTranslution(4, 2, 1.0), ["forward"])
    for wrapper in (translution.AsMultiheadAttention, translution.ChannelsFirst):
        yield from members(wrapper.__name__, wrapper(translution.Translution(4, 2, 3)), ["forward", "layer"])
    yield from members("TokenMixer", translution.TokenMixer(4, 2, 3), ["forward", "mix", *MIXER_MEMBERS])
    for family, defaults in FAMILY_DEFAULTS.items():
        yield from (f"{family}: {key}={value}" for key, value in defaults.items())
        with torch.device("meta"):
            model = translution.create_model(f"{family}-a", depth=1)
        yield from members(family, model, MODEL_MEMBERS + OWN_MEMBERS.get(family, []))
    for name in FORMATS:
        for stored in (
            value for key, value in vars(import_module(f"translution.{name}")).items() if key.endswith("FORMAT")
        ):
            yield from (f"format {stored.name}: version {version}" for version in range(1, stored.version + 1))


def test_the_public_surface_is_the_pinned_one():
    pinned = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
    assert [*surface()] == pinned
