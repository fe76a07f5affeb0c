"""The mixers by name. A mixer's options are read from its constructor, so listing it here is all that it needs."""

import inspect
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from translution.mixers.alpha import AlphaTranslution
from translution.mixers.attention import Attention
from translution.mixers.base import Mixer
from translution.mixers.full import Translution
from translution.mixers.spec import MixerSpec, parse_mixers, parse_value

MIXERS: dict[str, Callable[..., Mixer]] = {
    "attention": Attention,
    "alpha": AlphaTranslution,
    "translution": Translution,
}

# What the host model decides for all its blocks. A mixer string cannot set these.
_HOST_OPTIONS = ("head_dim", "causal", "class_token", "dropout", "device", "dtype")


def list_mixers() -> list[str]:
    """The names that a mixer string may start with."""
    return sorted(MIXERS)


def _keywords(name: str) -> dict[str, Any]:
    if name not in MIXERS:
        raise ValueError(f"unknown mixer {name!r}; expected one of {', '.join(list_mixers())}")
    parameters = inspect.signature(MIXERS[name]).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def mixer_defaults(name: str) -> dict[str, Any]:
    """Every option that a mixer string may set, with its default."""
    return {key: default for key, default in _keywords(name).items() if key not in _HOST_OPTIONS}


def resolve(spec: MixerSpec) -> MixerSpec:
    """Checks a spec's name and options, reads values given as text, and fills in every default."""
    options = mixer_defaults(spec.name)
    for key, value in spec.options.items():
        if key not in options:
            hint = f" ({key} is set by the model)" if key in _HOST_OPTIONS else ""
            raise ValueError(f"mixer {spec.name!r} has no option {key!r}{hint}; expected one of {', '.join(options)}")
        if isinstance(value, list):
            value = tuple(value)
        try:
            options[key] = parse_value(key, value, options[key]) if isinstance(value, str) else value
        except ValueError as error:
            raise ValueError(f"mixer {spec.name!r} got {key}={value}: {error}") from None
    return MixerSpec(spec.name, options)


def resolve_mixers(mixer: str | Sequence[str], depth: int) -> tuple[MixerSpec, ...]:
    """One resolved spec for each of `depth` blocks. A lone mixer serves them all; a hybrid must name each."""
    specs = [resolve(spec) for spec in parse_mixers(mixer)]
    if isinstance(mixer, str) and len(specs) == 1 and "*" not in mixer:
        return tuple(specs) * depth
    if len(specs) != depth:
        raise ValueError(
            f"mixer {mixer!r} names {len(specs)} block(s) but the depth is {depth}; "
            f"name {depth}, or set the depth to {len(specs)}"
        )
    return tuple(specs)


def describe_mixers(specs: Sequence[MixerSpec]) -> str:
    """The shortest mixer string for these blocks."""
    runs = []
    for spec, group in groupby(specs):
        defaults = mixer_defaults(spec.name)
        changed = {key: value for key, value in spec.options.items() if value != defaults[key]}
        runs.append((MixerSpec(spec.name, changed), len(list(group))))
    return "+".join(f"{spec}*{count}" if count > 1 and len(runs) > 1 else str(spec) for spec, count in runs)


def create_mixer(
    spec: MixerSpec, dim: int, heads: int, grid: int | Sequence[int], *, backend: str = "auto", **host: Any
) -> Mixer:
    """Builds one mixer. `backend` goes to those that have a choice of back ends and whose spec names none."""
    options = dict(resolve(spec).options)
    if options.get("backend") == "auto":
        options["backend"] = backend
    return MIXERS[spec.name](dim, heads, grid, **host, **options)
