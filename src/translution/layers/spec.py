"""The syntax of mixer strings: `name`, `name:key=value,key=value`, and hybrids such as `alpha*2+attention*4`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_BLOCKS = 1024

# Options whose value is a word per axis, as in sharing=clipxwrap. In any other word an "x" is just a letter.
_WORDS_PER_AXIS = ("sharing",)


@dataclass(frozen=True)
class MixerSpec:
    """One block's mixer: its name in the registry, and its options."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        options = ",".join(f"{key}={format_value(value)}" for key, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    def __hash__(self) -> int:
        return hash((self.name, frozenset(self.options.items())))


def parse_mixers(mixer: str | Sequence[str]) -> list[MixerSpec]:
    """Splits a mixer string, or a list of them, into one spec per block named. Values stay text."""
    parts = [mixer] if isinstance(mixer, str) else mixer
    if not isinstance(parts, Sequence) or not all(isinstance(part, str) for part in parts):
        raise TypeError(f"mixer must be a string such as 'alpha:rank=4', or a list with one per block; got {mixer!r}")
    specs: list[MixerSpec] = []
    for part in parts:
        for term in part.split("+"):
            body, star, count = (text.strip() for text in term.partition("*"))
            if star and not re.fullmatch(r"[1-9][0-9]{0,8}", count):
                raise ValueError(
                    f"in mixer {term!r}, '*' must be followed by a number of blocks, as in 'alpha:rank=4*2'"
                )
            repeats = int(count) if star else 1
            if len(specs) + repeats > MAX_BLOCKS:
                raise ValueError(f"mixer {term!r} brings the model past the limit of {MAX_BLOCKS} blocks")
            specs += [_parse_one(body, part)] * repeats
    if not specs:
        raise ValueError("mixer is an empty list; expected one mixer per block")
    return specs


def _parse_one(text: str, mixer: str) -> MixerSpec:
    name, colon, rest = (piece.strip() for piece in text.partition(":"))
    if not name:
        raise ValueError(f"mixer {mixer!r} lacks a name; expected 'name' or 'name:key=value', joined by '+'")
    options: dict[str, str] = {}
    for option in rest.split(",") if colon else ():
        key, _, value = (piece.strip() for piece in option.partition("="))
        if not key or not value:
            raise ValueError(f"in mixer {text!r}, expected key=value but got {option!r} (a per-axis value is 2x4)")
        if key in options:
            raise ValueError(f"in mixer {text!r}, {key!r} is given twice")
        options[key] = value
    return MixerSpec(name, options)


def parse_value(key: str, text: str, default: Any) -> Any:
    """Reads an option's text as the kind of value that its default is. A default of None stands for per-axis sizes."""
    if default is None or key in _WORDS_PER_AXIS:
        values = [part if default is not None else _size(part) for part in re.split("[x×]", text)]
        return values[0] if len(values) == 1 else tuple(values)
    if isinstance(default, bool):
        if text.lower() not in ("true", "false"):
            raise ValueError("expected true or false")
        return text.lower() == "true"
    try:
        return type(default)(text)
    except ValueError:
        raise ValueError("expected a whole number" if isinstance(default, int) else "expected a number") from None


def _size(text: str) -> int | None:
    if not re.fullmatch(r"-?[0-9]+|none", text.lower()):
        raise ValueError("expected a whole number or none, or one per axis as in 2x4")
    return None if text.lower() == "none" else int(text)


def format_value(value: Any) -> str:
    """The inverse of `parse_value`."""
    if isinstance(value, tuple | list):
        return "x".join(map(format_value, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
