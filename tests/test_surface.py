"""The names, arguments and flags that users' programs rely on. Lines may join surface.txt, but none may leave it."""

import inspect
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from pathlib import Path

import translution
from translution.cli import COMMANDS
from translution.mixers.registry import mixer_defaults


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


def test_the_public_surface_is_the_pinned_one():
    pinned = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
    assert [*surface()] == pinned
