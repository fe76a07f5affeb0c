"""The mixers by name. A mixer's options are read from its constructor, so listing it here is all that it needs."""

import inspect
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch

from translution.layers.core.base import ABILITIES, Grid, Mixer
from translution.layers.core.token_mixer import TokenMixer
from translution.layers.point import PointTranslution
from translution.layers.spec import MixerSpec, parse_mixers, parse_value

_HOMES = {
    "attention": "attention:Attention",
    "alpha": "alpha:AlphaTranslution",
    "translution": "full:Translution",
    "depthwise": "depthwise:DepthwiseTranslution",
    "near": "near:Near",
    "conv": "conv:Conv",
    "synthesizer": "rivals.synthesizer:Synthesizer",
    "mlp-mixer": "rivals.mlps:MLPMixer",
    "ffn-stack": "rivals.mlps:FFNStack",
    "resmlp": "rivals.mlps:ResMLP",
    "gmlp": "rivals.mlps:GMLP",
    "amlp": "rivals.mlps:AMLP",
    "external": "rivals.external:ExternalAttention",
    "fnet": "rivals.fnet:FNet",
    "lightconv": "rivals.convolutions:LightConv",
    "dynamicconv": "rivals.convolutions:DynamicConv",
    "dilatedconv": "rivals.convolutions:DilatedConv",
    "convs2s": "rivals.convolutions:ConvS2S",
    "dgcnn": "rivals.convolutions:DGCNN",
    "hamburger": "rivals.hamburger:Hamburger",
    "linformer": "rivals.linear:Linformer",
    "performer": "rivals.linear:Performer",
}
MIXERS: dict[str, type[Mixer]] = {name: resolve_name(f"translution.layers.{home}") for name, home in _HOMES.items()}
# The mixers of a model of points, each as options of `PointTranslution`. That model also takes them without "point-".
POINT_MIXERS: dict[str, dict[str, Any]] = {"point-translution": {}, "point-attention": {"relative": "", "degree": 0}}
_BUILT_IN = frozenset([*MIXERS, *POINT_MIXERS])

# What the host model decides for its blocks. A mixer string cannot set these.
_HOST_OPTIONS = ("head_dim", "causal", "class_token", "dropout", "index", "device", "dtype")

M = TypeVar("M", bound=type[TokenMixer])


def register_mixer(name: str) -> Callable[[M], M]:
    """A decorator that lets mixer strings name a subclass of `TokenMixer`.

    The constructor's keyword-only arguments become its options. Each needs a default that is a bool, a number, a
    string, or None for whole numbers per axis. A saved model that uses it loads only after it is registered again.

    Raises:
        TypeError: if the class is no `TokenMixer`, or an option has no such default.
        ValueError: for a name that is built in, or that a mixer string cannot hold.

    Example:
        @register_mixer("identity")
        class Identity(TokenMixer):
            def mix(self, x, mask, grid):
                return x
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(f"register_mixer takes a name of lower-case letters, digits, - and _, got {name!r}")
    if name in _BUILT_IN or name == "all":
        raise ValueError(f"the mixer name {name!r} is taken; choose another")

    def register(kind: M) -> M:
        if not (isinstance(kind, type) and issubclass(kind, TokenMixer)):
            raise TypeError(f"mixer {name!r} must be a subclass of translution.TokenMixer, got {kind!r}")
        if unknown := [ability for ability in kind.supports if ability not in ABILITIES]:
            raise ValueError(f"mixer {name!r} supports {unknown[0]!r}; expected a tuple of {', '.join(ABILITIES)}")
        for key, default in _keywords(kind).items():
            if key == "name" or not (key in _HOST_OPTIONS or isinstance(default, bool | int | float | str | None)):
                raise TypeError(
                    f"mixer {name!r} cannot have the option {key!r}: an option takes any name but 'name', "
                    "and a default that is a bool, a number, a string or None"
                )
        MIXERS[name] = kind
        return kind

    return register


def list_mixers() -> list[str]:
    """The names that a mixer string may start with.

    Example:
        assert "depthwise" in list_mixers()
    """
    return sorted(MIXERS)


def mixers_for(*, causal: bool) -> list[str]:
    """The names in the registry's order: all, or those that have a causal form."""
    return [name for name, kind in MIXERS.items() if "causal" in kind.supports or not causal]


def _keywords(kind: type) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def mixer_defaults(name: str) -> dict[str, Any]:
    """Every option that a mixer string may set, with its default."""
    if name in POINT_MIXERS:
        own = _keywords(PointTranslution)
        return {key: own[key] for key in ("rows", "degree", "relative", "backend")} | POINT_MIXERS[name]
    if name not in MIXERS:
        raise ValueError(f"unknown mixer {name!r}; expected one of {', '.join(list_mixers())}")
    return {key: default for key, default in _keywords(MIXERS[name]).items() if key not in _HOST_OPTIONS}


def resolve(spec: MixerSpec) -> MixerSpec:
    """Checks a spec's name and options, reads values given as text, and fills in every default."""
    options = mixer_defaults(spec.name)
    for key, value in spec.options.items():
        if key not in options:
            hint = f" ({key} is set by the model)" if key in _HOST_OPTIONS else ""
            expected = f"expected one of {', '.join(options)}" if options else "it takes none"
            raise ValueError(f"mixer {spec.name!r} has no option {key!r}{hint}; {expected}")
        if isinstance(value, list):
            value = tuple(value)
        try:
            options[key] = parse_value(key, value, options[key]) if isinstance(value, str) else value
        except ValueError as error:
            raise ValueError(f"mixer {spec.name!r} got {key}={value}: {error}") from None
    return MixerSpec(spec.name, options)


def for_points(spec: MixerSpec) -> MixerSpec:
    if (name := f"point-{spec.name.removeprefix('point-')}") not in POINT_MIXERS:
        raise ValueError(
            f"mixer {spec.name!r} needs a grid; for points and molecules expected translution or attention"
        )
    return MixerSpec(name, spec.options)


def resolve_mixers(mixer: str | Sequence[str], depth: int, *, points: bool = False) -> tuple[MixerSpec, ...]:
    """One resolved spec for each of `depth` blocks. A lone mixer serves them all; a hybrid must name each."""
    specs = [resolve(for_points(spec) if points else spec) for spec in parse_mixers(mixer)]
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


def build_mixer(
    spec: MixerSpec,
    dim: int,
    heads: int,
    grid: Grid,
    *,
    index: int = 0,
    backend: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **host: Any,
) -> Mixer:
    """Builds block `index`'s mixer. `backend` goes to those that have backends and whose spec names none."""
    if spec.name in POINT_MIXERS:
        raise ValueError(f"mixer {spec.name!r} is for points and molecules, which lie on no grid")
    options = dict(resolve(spec).options)
    if options.get("backend") == "auto":
        options["backend"] = backend
    kind: Any = MIXERS[spec.name]
    keywords = _keywords(kind)
    options |= {key: value for key, value in (("index", index), ("dtype", dtype)) if key in keywords}
    with torch.device(torch.get_default_device() if device is None else device):
        return kind(dim, heads, grid, **host, **options).to(dtype=dtype)


def create_mixer(
    mixer: str,
    dim: int,
    heads: int,
    grid: Grid,
    *,
    head_dim: int | None = None,
    causal: bool = False,
    class_token: bool = False,
    dropout: float = 0.0,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """One layer, from a mixer string such as "lightconv:taps=5", for a model of your own.

    It is built and called as `Translution` is. Its `supports` lists what it can do.

    Raises:
        ValueError: for an unknown mixer or option, or an ability that the mixer lacks.

    Example:
        layer = create_mixer("gmlp", dim=64, heads=4, grid=(7, 7))
        y = layer(torch.randn(8, 49, 64))  # (8, 49, 64)
    """
    specs = parse_mixers(mixer)
    if len(specs) != 1:
        raise ValueError(f"create_mixer builds one layer, so mixer must name one, got {mixer!r}")
    host: dict[str, Any] = {"head_dim": head_dim, "causal": causal, "class_token": class_token, "dropout": dropout}
    return build_mixer(specs[0], dim, heads, grid, device=device, dtype=dtype, **host)
