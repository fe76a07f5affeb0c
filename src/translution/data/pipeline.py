"""find files → read examples → assign splits → fit preprocessing → batches

`open_data` walks all of it for a new run. `reopen_data` and `read_inputs` apply what that run settled.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from translution.data.cut import Cut
from translution.data.files import Reading
from translution.data.kind import Kind, Split
from translution.data.labelled import Input, Labelled
from translution.data.naming import SPLIT_WORDS, UNSPLIT
from translution.data.options import DataOptions
from translution.data.recognise import KINDS, check_flags, read_sources

_DEFAULTS = DataOptions()


@dataclass(frozen=True)
class Fitted:
    """All that a run remembers of its data."""

    kind: Any
    cut: Cut


@dataclass(frozen=True)
class Data(Fitted):
    path: Path
    splits: dict[str, Any]
    notes: list[str]  # for the user: what was held out, skipped or ignored

    def split(self, name: str | None = None) -> Any:
        """A split by any of its usual names. The default is the validation split, or else the only one."""
        key = "val" if name is None else SPLIT_WORDS.get(name.lower(), name)
        if key in self.splits:
            return self.splits[key]
        if UNSPLIT in self.splits or (name is None and len(self.splits) == 1):
            return next(iter(self.splits.values()))
        raise ValueError(f"{self.path} has no split {name or key!r}; it has {', '.join(self.splits)}")

    def adjusted(self, options: DataOptions) -> "Data":
        """The same splits, at the size that `options` ask for."""
        if (kind := self.kind.adjusted(options)) == self.kind:
            return self
        return replace(self, kind=kind, splits={name: own.prepared(kind, []) for name, own in self.splits.items()})

    @property
    def fingerprint(self) -> dict[str, str]:
        """Each split's size and a hash of its contents, which moving or copying the files does not change."""
        return {name: f"{split.size()}, {self.cut.hashed(split)}" for name, split in self.splits.items()}


def open_data(
    path: str | os.PathLike[str],
    options: DataOptions = _DEFAULTS,
    *,
    model: Mapping[str, Any] | None = None,
    earlier: Fitted | None = None,
) -> Data:
    """Opens data to train on. `model` has what is known of the model's config, and `earlier` is the run of --init."""
    first = earlier and earlier.kind
    cut = (earlier.cut if earlier else Cut()).inherited(options.given("val_fraction"), options.given("split_seed"))
    settled = {**(model or {}), **(vars(first) if first else {}), "skip_bad": False}
    reading = Reading(options, settled, naming=cut.naming)
    kinds = [kind for kind in KINDS if not settled.get("family") or kind.read_by(settled["family"])]
    path, kind, sources = read_sources(path, kinds, reading)
    cut, splits = cut.assign(path, kind.splits(_to_train(path, sources), reading), reading.notes)
    return _prepared(path, kind.fit(splits, reading, first if type(first) is kind else None), cut, splits, reading)


def reopen_data(
    path: str | os.PathLike[str], run: Fitted, options: DataOptions = _DEFAULTS, *, resuming: bool = False
) -> Data:
    """Opens any data of a run's kind under its preprocessing and its cut, to score it or to go on training."""
    reading = Reading(options, vars(run.kind), binding=True, naming=run.cut.naming)
    path, _, sources = read_sources(path, [type(run.kind)], reading)
    splits = run.kind.splits(_to_train(path, sources) if resuming else sources, reading)
    if resuming:
        return _prepared(path, run.kind, *run.cut.assign(path, splits, reading.notes), reading)
    return _prepared(path, run.kind, run.cut, run.cut.recall(path, splits, reading.notes), reading)


def read_inputs(
    kind: Labelled, given: Iterable[Any], options: DataOptions, notes: list[str]
) -> Iterator[Input | Exception]:
    """Each example in these paths and Python objects, in order, or the error that takes its place."""
    check_flags(kind, kind.readers, options, "a run that reads")
    reading = Reading(options, vars(kind), binding=True, notes=notes)
    for number, item in enumerate(given):
        if not (isinstance(item, os.PathLike) or (isinstance(item, str) and kind.is_path(item))):
            yield from _guarded(kind.inputs_of(f"input {number}", item))
        elif not (path := Path(item).expanduser()).is_dir():
            yield from _guarded(kind.inputs_in(path, reading))
        elif names := reading.kept(path, kind.is_input, f"not files of {kind.holds}"):
            yield from (found for name in names for found in _guarded(kind.inputs_in(path / name, reading)))
        else:
            yield ValueError(f"{path} holds no {kind.holds}")


def _guarded(inputs: Iterator[Input | Exception]) -> Iterator[Input | Exception]:
    try:
        yield from inputs
    except (OSError, ValueError) as error:
        yield error


def _to_train(path: Path, sources: Mapping[str, Any]) -> dict[str, Any]:
    if UNSPLIT not in sources and "train" not in sources:
        raise ValueError(f"{path} has no training split, only {', '.join(sources)}")
    return {"train" if name == UNSPLIT else name: source for name, source in sources.items()}


def _prepared(path: Path, kind: Kind, cut: Cut, splits: Mapping[str, Split], reading: Reading) -> Data:
    ordered = sorted(splits, key=lambda name: name == "test")
    data = Data(kind, cut, path, {name: splits[name].prepared(kind, reading.notes) for name in ordered}, reading.notes)
    return replace(data, notes=[*dict.fromkeys(reading.notes)])
