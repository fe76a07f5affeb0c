"""Study files, and the entries of a comparison with or without one. Imports no torch."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from translution.comparison.options import CompareOptions, layered
from translution.training.presets import inherited

VERSION = 1
MAX_BYTES = 2**20

Options = TypeVar("Options", bound=CompareOptions)


@dataclass(frozen=True)
class Entry:
    """One row of a comparison."""

    name: str
    options: CompareOptions
    against: str | None = None  # the entry that it is matched to, if not the first


def read_study(path: str) -> dict[str, Any]:
    """A study's title, options, full_scale and entries, each present."""
    file = Path(path).expanduser()
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"{file} is not a study: it is larger than {MAX_BYTES:,} bytes")
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{file} is not a TOML file in UTF-8: {error}") from error
    if (version := values.pop("version", None)) != VERSION:
        raise ValueError(f"{file} must start with `version = {VERSION}`, which this release reads; got {version!r}")
    study: dict[str, Any] = {"title": "", "options": {}, "full_scale": {}, "entry": []}
    for key, value in _underscored(values).items():
        if key not in study or not isinstance(value, type(study[key])):
            raise ValueError(f"{file} has an unexpected {key!r}; expected title, [options], [full_scale] and [[entry]]")
        study[key] = value
    if not study["entry"] or not all(isinstance(entry, dict) for entry in study["entry"]):
        raise ValueError(f"{file} has no [[entry]] with a mixer")
    return study


def _underscored(value: Any) -> Any:
    """Keys may be written as the flags are."""
    if isinstance(value, dict):
        return {key.lower().replace("-", "_"): _underscored(inner) for key, inner in value.items()}
    return [_underscored(inner) for inner in value] if isinstance(value, list) else value


def with_defaults(given: Options) -> Options:
    """The defaults that `given`'s study and preset bring. What was given is to be laid over them."""
    values: dict[str, Any] = {}
    preset = given.preset
    if given.design.study is not None:
        study = read_study(given.design.study)
        scale = study["full_scale"] if given.design.full_scale else {}
        values, preset = layered(study["options"], scale), preset or (study["options"] | scale).get("preset")
    elif not given.design.mixers:
        values = {"match": "time"}
    try:
        chosen = replace(given, preset=preset).overridden(values)
        values = layered(inherited(chosen.updated(init=given.architecture.init or chosen.architecture.init)), values)
        if given.recipe.steps is not None or given.recipe.epochs is not None:
            values = {name: value for name, value in values.items() if name not in ("steps", "epochs")}
        if given.recipe.lr != CompareOptions().recipe.lr:
            values.pop("rates", None)
        return replace(given, preset=preset).updated(**values)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{given.design.study}: {error}" if given.design.study else str(error)) from error


def study_entries(options: CompareOptions) -> list[Entry]:
    """The entries of `options`' study, each with its own values laid over `options`. --steps beats epochs."""
    path, entries = options.design.study, []
    unflagged = CompareOptions(preset=options.preset).updated(study=path, full_scale=options.design.full_scale)
    steps_given = options.recipe.steps not in (None, with_defaults(unflagged).recipe.steps)
    for number, values in enumerate(read_study(str(path))["entry"], 1):
        name, against, scale = values.pop("name", None), values.pop("against", None), values.pop("full_scale", {})
        try:
            values = layered(values, scale if options.design.full_scale else {})
            if steps_given and values.get("epochs") is not None:
                values = {key: value for key, value in values.items() if key not in ("epochs", "steps")}
            own = options.overridden(values)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}, entry {number}: {error}") from error
        if not isinstance(name := name or own.architecture.mixer or own.architecture.model, str):
            raise ValueError(f"{path}, entry {number}: expected a mixer, or a name")
        entries.append(Entry(name, own, against))
    return entries
