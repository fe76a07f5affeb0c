"""Many image files as one source of examples."""

import hashlib
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from translution.checks import some
from translution.data.cache import remembered
from translution.data.files import Reading
from translution.data.images.pictures import COLOUR, DEEP, read_picture, screen
from translution.data.images.store import Store
from translution.data.labelled import Source
from translution.tasks.labels import Labels


class _Screened(msgspec.Struct):
    keys: bytearray
    digest: bytes
    traits: dict[str, bytearray]  # for each, a flag for each file


class PictureFiles(Source):
    """Reads every file once, for its key. Then it holds only their names, packed, so that workers share the pages."""

    def __init__(self, root: Path, names: Sequence[str], labels: Labels, reading: Reading) -> None:
        """`names` are paths from the root."""
        self.root, self.labels, self._stores = root, labels, dict[object, Store]()
        self._root, self._names, self._ends = os.fspath(root), bytearray(), array("q", [0])
        for name in names:
            self._names += os.fsencode(name)
            self._ends.append(len(self._names))
        about = hashlib.sha256(self._names + labels.digest()).digest()
        try:
            found = remembered(map(self.where, range(len(labels))), about, lambda: self._screen(about))
        except (ValueError, OSError) as error:
            raise ValueError(f"{error}; --skip-bad leaves such files out") from error
        self._screened = msgspec.msgpack.decode(found, type=_Screened)
        for trait in sorted(self._screened.traits.keys() - {DEEP, COLOUR}):
            first, *rest = np.flatnonzero(self.having(trait)).tolist()
            reading.notes.append(
                f"{trait}, in {1 + len(rest):,} of {len(labels):,} images, such as {self.where(first)}."
            )

    def names(self) -> Iterator[bytes]:
        return (bytes(self._names[start:stop]) for start, stop in zip(self._ends, self._ends[1:], strict=False))

    def where(self, index: int) -> str:
        name = os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))
        return os.path.join(self._root, name)

    def having(self, trait: str) -> np.ndarray:
        return np.frombuffer(self._screened.traits.get(trait, bytes(len(self.labels))), bool)

    def read(self, index: int, at_least: int | None = None, deep: bool = True) -> np.ndarray:
        try:
            return read_picture(self.where(index), at_least, deep=deep)
        except ValueError as error:
            raise ValueError(f"{error}; --skip-bad leaves out files that cannot be decoded") from error

    def store(self, preprocessing: object) -> Store:
        if preprocessing not in self._stores:
            self._stores[preprocessing] = Store(len(self.labels))
        return self._stores[preprocessing]

    def keys(self) -> np.ndarray:
        return np.frombuffer(self._screened.keys, "<u8")

    def digest(self) -> bytes:
        return self._screened.digest

    def _screen(self, about: bytes) -> bytes:
        keys, digest = bytearray(), hashlib.sha256(about)
        traits = defaultdict[str, bytearray](lambda: bytearray(len(self.labels)))
        for index in range(len(self.labels)):
            key, hashed, found = screen(self.where(index))
            keys += key.to_bytes(8, "little")
            digest.update(hashed)
            for trait in found:
                traits[trait][index] = True
        return msgspec.msgpack.encode(_Screened(keys, digest.hexdigest()[:16].encode(), dict(traits)))


def readable(root: Path, names: Sequence[str], reading: Reading) -> np.ndarray:
    """Which files to keep: all, unless `skip_bad` asks to decode them first."""
    kept, faults = np.ones(len(names), bool), []
    for index, name in enumerate(names if reading.get("skip_bad") else ()):
        try:
            read_picture(os.path.join(root, name), at_least=1, deep=True)
        except (ValueError, OSError) as error:
            kept[index] = False
            faults.append(error)
    if faults:
        reading.notes.append(f"Skipped {len(faults):,} unreadable in {root}: {some(faults)}.")
    return kept
