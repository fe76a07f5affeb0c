"""The cut of a run from before version 3 of data.json, which went by each example's place.

Such a run holds no list of its examples, so its rule stays, with the names and hashes by which it knows its own data.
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

_OTHER_DATA = "is not the data that the run's validation split was cut from"
_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test", "t10k": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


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
        if self.digest or "val" not in splits:
            notes.append(f"{path} {_OTHER_DATA}, so that run may have trained on what is held out here.")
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
            val = np.array([[start, start + held]])
            return {"train": split.between(rest[rest[:, 0] < rest[:, 1]]), "val": split.between(val)}
        labels = split.task.targets(split.labels) if split.task.name == "classification" else np.zeros(len(split), int)
        counts = np.bincount(labels)  # the same share of each class
        shares = np.minimum(np.rint(counts * self.fraction), counts - 1)
        shares[counts.argmax()] += shares.max() < 1
        places = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
        chosen = np.zeros(len(labels), bool)
        chosen[np.lexsort((random.permutation(len(labels)), labels))] = places < np.repeat(shares, counts)
        return divided(path, split, chosen, self.seed, notes)


def as_released(fitted: Fitted, release: int, context: int | None) -> Fitted:
    """A new fit under the defaults and the cut of an earlier release, for its comparison that holds no such run."""
    kind, old = fitted.kind, {"stem": "patch", "plain_spaces": False, "in_pieces": release == 1}
    old |= {"context": context or 160, "center_crop": getattr(kind, "center_crop", None) or 1.0}
    old |= {"documents": "joined", "calibrated": False}
    kind = replace(kind, **{name: value for name, value in old.items() if hasattr(kind, name)})
    return Fitted(kind, PositionalCut(fitted.cut.fraction, fitted.cut.seed, release=release, kind=kind))


class _ReleasedNaming(Naming):
    def outer(self, name: str, *, alone: bool = False) -> str | None:
        words = [word for word in re.findall(r"t10k|[^\W\d_]+", name.lower()) if word != "set"]
        return None if alone and len(words) > 1 else next(filter(None, map(_WORDS.get, reversed(words))), None)

    def inner(self, name: str) -> str | None:
        return None

    def group(self, root: Path, names: Sequence[str], notes: list[str]) -> dict[str, list[Path]]:
        if any(".xyz" in name.lower() or ".extxyz" in name.lower() for name in names):
            splits = [next(filter(None, map(_WORDS.get, re.findall("[a-z]+", name.lower()))), None) for name in names]
            said = splits
        else:
            tops = [name.partition("/")[0] if "/" in name else os.path.splitext(name)[0] for name in names]
            data = [top for top in tops if top.lower() not in ("readme", "license", "licence")]
            found = {top: self.outer(top) for top in data}
            if None in found.values() or len({*found.values()}) < 2:
                found = {top: self.outer(top, alone=True) for top in data}
            splits, said = [*map(found.get, tops)], [*found.values()]
        if "train" not in said and (None in said or not said):
            return {UNSPLIT: [root / name for name in names]} if names else {}
        if ignored := [name for name, split in zip(names, splits, strict=True) if not split]:
            notes.append(f"Ignored {len(ignored):,} in {root}, not named as a split: {some(ignored)}.")
        pairs, present = [*zip(names, splits, strict=True)], [own for own in ("train", "val", "test") if own in splits]
        return {own: [root / name for name, split in pairs if split == own] for own in present}


def _first_digest(split: Any, kind: Any) -> str:
    """A split's hash under version 1, which read only parts of large files."""
    if isinstance(split, TextSplit):
        parts = [(_sampled(split.corpus.arrays[index]), start, stop) for index, start, stop in split.spans()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
    source, contents = split.source, b""
    if isinstance(source, PictureFiles):
        for index, name in enumerate(source.names()):
            data = Path(source.where(index)).read_bytes() if index < 100_000 else b""
            tail = len(data).to_bytes(8, "little") + data[-512:] if data else b""
            contents = hashlib.sha256(contents + name + tail).digest()
    elif isinstance(source, ArraySource) and (source.labels.width == 1 or split.task.name == "classification"):
        classes, ids = source.labels.single()
        labels = repr(classes).encode() + ids.astype("<i4").tobytes()
        contents = hashlib.sha256(_sampled(source.array) + labels).digest()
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
