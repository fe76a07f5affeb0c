"""Stored runs of earlier releases, brought up to date once, as they are loaded. Nothing else knows a version.

Their preprocessing becomes values of today's. Their cut cannot, since they hold no list of examples: it went by each
example's place, and so that rule stays here, with the names and hashes by which such a run knows its own data.
"""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from translution.checks import some
from translution.data.arrays.source import ArraySource
from translution.data.cut import Cut, divided
from translution.data.images.files import PictureFiles
from translution.data.mapped import MappedArray
from translution.data.naming import UNSPLIT, Naming
from translution.data.pipeline import Fitted
from translution.data.text.windows import TextSplit
from translution.formats import Record

_TASK_FIELDS = ("classes", "label_separator", "target_names", "target_mean", "target_std", "with_forces")
_OTHER_DATA = "is not the data that the run's validation split was cut from"
_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test", "t10k": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


def migrate_data(record: Record, version: int) -> Record:
    """data.json, from versions 1 and 2."""
    record["cut"] |= {"release": version}
    kind, name = record["kind"], record.pop("task", "classification")
    if kind in ("text", "masked"):
        return record | {"in_pieces": version == 1}
    task = {key: record.pop(key) for key in _TASK_FIELDS if key in record}
    record["task"] = task | {"name": "atomistic" if "with_forces" in task else name}
    record["table"] = record.get("table", {}) | {"decimal": "point"}
    if kind == "labelled":
        return record | {"plain_spaces": False}
    if kind == "points":
        atoms = bool(record["elements"])
        unused = ("mean", "std", "layout") if atoms else ("elements", "references", "keys", "forces")
        return {key: value for key, value in record.items() if key not in unused} | {
            "kind": "atoms" if atoms else "clouds"
        }
    del record["channels"]
    if kind == "sequences":
        (record["length"],) = record.pop("image_size")
        return record
    white, deep = record.pop("white"), record.pop("deep", False)
    return record | {"stem": "patch", "scale": {"white": white, "eight_bit": not 1 < white < 128, "deep": deep}}


def migrate_run(record: Record, version: int) -> Record:
    """run.json, from version 1, which held as given the defaults that have changed since, and those of --init."""
    options, unset = record["options"], {"context": 160, "center_crop": 1.0, "stem": "patch"}
    for name in (
        ("context", "tokenizer", "image_size", "channels", "cutoff", "symmetry", "axes") if options.get("init") else ()
    ):
        unset[name] = options.get(name)
    return {key: value for key, value in record.items() if key != "data_version"} | {"unset": unset}


def migrate_comparison(record: Record, version: int) -> Record:
    """results.json, from version 1."""
    entries = [migrate_run(entry, version) for entry in record["entries"]]
    release = record.pop("data_version", 1)
    return record | {"entries": entries, "release": release}


def as_released(fitted: Fitted, release: int) -> Fitted:
    """A new fit under the defaults and the cut of an earlier release, for its comparison that holds no such run."""
    kind, old = fitted.kind, {"stem": "patch", "plain_spaces": False, "in_pieces": release == 1}
    old |= {"center_crop": getattr(kind, "center_crop", None) or 1.0}
    kind = replace(kind, **{name: value for name, value in old.items() if hasattr(kind, name)})
    return Fitted(kind, PositionalCut(fitted.cut.fraction, fitted.cut.seed, release=release, kind=kind))


@dataclass(frozen=True, eq=False)
class PositionalCut(Cut):
    digest: str = ""  # of the data that was cut, or empty if it came with a validation split
    release: int = 2  # the version of data.json that the run began under
    own: bool = True  # False in a later run that took the cut over through --init
    kind: Any = None

    def stored(self) -> Record:
        return {"digest": self.digest, "release": self.release, "own": self.own}

    @property
    def naming(self) -> Naming:
        return _ReleasedNaming() if self.own else Naming()

    def hashed(self, split: Any) -> str:
        return split.digest() if self.release > 1 else _first_digest(split, self.kind)

    def inherited(self, fraction: float | None, seed: int | None) -> Cut:
        return replace(self, own=False)

    def assign(self, path: Path, splits: dict[str, Any], notes: list[str]) -> tuple[Cut, dict[str, Any]]:
        if self.own or ("val" not in splits and self.hashed(splits["train"]) == self.digest):
            if "val" in splits:
                return self, splits
            cut = replace(self, digest=self.digest or self.hashed(splits["train"]))
            return cut, splits | self._divided(path, splits["train"], notes)
        if "val" not in splits:
            notes.append(
                f"{path} {_OTHER_DATA}, and that run keeps no list of its examples: some may be held out here."
            )
        return Cut(self.fraction, self.seed).assign(path, splits, notes)

    def recall(self, path: Path, splits: dict[str, Any], notes: list[str]) -> dict[str, Any]:
        if UNSPLIT in splits and self.hashed(splits[UNSPLIT]) != self.digest:
            notes.append(f"{path} has no splits and {_OTHER_DATA}: using all {splits[UNSPLIT].size()}.")
            return splits
        splits = {"train": splits[UNSPLIT]} if UNSPLIT in splits else splits
        if "train" not in splits or "val" in splits:
            return splits
        if self.hashed(splits["train"]) != self.digest:
            notes.append(f"{path} {_OTHER_DATA}, so the run may have trained on what is held out here.")
        return splits | self._divided(path, splits["train"], notes)

    def _divided(self, path: Path, split: Any, notes: list[str]) -> dict[str, Any]:
        random = np.random.RandomState(self.seed)
        if isinstance(split, TextSplit):  # one passage
            held = max(2, round(split.tokens * self.fraction))
            start = int(random.random_sample() * (split.tokens - held + 1))
            rest = np.array([[0, start], [start + held, split.tokens]])
            return {
                "train": split.between(rest[rest[:, 0] < rest[:, 1]]),
                "val": split.between(np.array([[start, start + held]])),
            }
        labels = split.task.targets(split.labels) if split.task.name == "classification" else np.zeros(len(split), int)
        counts = np.bincount(labels)  # the same share of each class
        shares = np.minimum(np.rint(counts * self.fraction), counts - 1)
        shares[counts.argmax()] += shares.max() < 1
        chosen, places = (
            np.zeros(len(labels), bool),
            np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts),
        )
        chosen[np.lexsort((random.permutation(len(labels)), labels))] = places < np.repeat(shares, counts)
        return divided(path, split, chosen, self.seed, notes)


class _ReleasedNaming(Naming):
    def inner(self, name: str) -> str | None:
        return None

    def group(self, root: Path, names: Sequence[str], notes: list[str]) -> dict[str, list[Path]]:
        if any(".xyz" in name.lower() or ".extxyz" in name.lower() for name in names):
            splits = [next(filter(None, map(_WORDS.get, re.findall("[a-z]+", name.lower()))), None) for name in names]
            said = splits
        else:
            tops = [name.partition("/")[0] if "/" in name else os.path.splitext(name)[0] for name in names]
            words = {top: [w for w in re.findall(r"t10k|[^\W\d_]+", top.lower()) if w != "set"] for top in tops}
            data = [top for top in words if top.lower() not in ("readme", "license", "licence")]
            found = {top: next(filter(None, map(_WORDS.get, reversed(words[top]))), None) for top in data}
            if None in found.values() or len({*found.values()}) < 2:
                found = {top: split if len(words[top]) == 1 else None for top, split in found.items()}
            splits, said = [*map(found.get, tops)], [*found.values()]
        if "train" not in said and (None in said or not said):
            return {UNSPLIT: [root / name for name in names]} if names else {}
        if ignored := [name for name, split in zip(names, splits, strict=True) if not split]:
            notes.append(f"Ignored {len(ignored):,} in {root}, not named as a split: {some(ignored)}.")
        pairs = [*zip(names, splits, strict=True)]
        return {
            own: [root / name for name, split in pairs if split == own]
            for own in ("train", "val", "test")
            if own in splits
        }


def _first_digest(split: Any, kind: Any) -> str:
    """A split's hash under version 1, which read only parts of large files."""
    if isinstance(split, TextSplit):
        parts = [(_sampled(split.corpus.arrays[index]), start, stop) for index, start, stop in split.spans()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
    source, contents = split.source, b""
    if isinstance(source, PictureFiles):
        for index, name in enumerate(source.names()):
            data = Path(source.where(index)).read_bytes() if index < 100_000 else None
            contents = hashlib.sha256(
                contents + name + (len(data).to_bytes(8, "little") + data[-512:] if data else b"")
            ).digest()
    elif isinstance(source, ArraySource) and (source.labels.width == 1 or split.task.name == "classification"):
        classes, ids = source.labels.single()
        contents = hashlib.sha256(
            _sampled(source.array) + repr(classes).encode() + ids.astype("<i4").tobytes()
        ).digest()
    elif hasattr(kind, "encode") and split.task.name == "classification":
        texts = [ids[: kind.context] for ids in kind.encode([*map(source.read, split.members)])]
        sizes = np.array([split.task.targets(split.labels), [*map(len, texts)]], "<i8")
        return hashlib.sha256(sizes.tobytes() + b"".join(ids.tobytes() for ids in texts)).hexdigest()[:16]
    return hashlib.sha256(contents.hex()[:16].encode() + split.members.astype("<i8").tobytes()).hexdigest()[:16]


def _sampled(array: MappedArray) -> bytes:
    size, digest = math.prod(array.shape) * array.dtype.itemsize, hashlib.sha256(repr(array.shape).encode())
    with open(array.path, "rb") as file:
        for start in range(0, size, max(2**16, size // 1024)):
            file.seek(array.offset + start)
            digest.update(file.read(min(2**16, size - start)))
    return digest.digest()
