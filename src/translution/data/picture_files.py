"""Many image files as one source of examples."""

import hashlib
import os
from array import array
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np

from translution.checks import some
from translution.data.cache import remembered
from translution.data.files import Reading
from translution.data.pictures import DEEP, read_picture, traits
from translution.tasks.labels import Labels

SCREENED_FILES = 100_000  # of each split; the rest are first opened when a batch needs them
_TAIL = 512
_JPEG_END, _PNG_END = b"\xff\xd9", b"IEND\xaeB`\x82"


class PictureFiles:
    """Holds only their names, packed, so that workers share the pages. `add` each, and then `finish`."""

    labels: Labels

    def __init__(self, root: Path, reading: Reading) -> None:
        self.root, self._reading = root, reading
        self._names, self._ends = bytearray(), array("q", [0])
        self._tails = b""
        self._faults: list[str] = []
        self._traits: dict[str, list[int]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, name: str) -> bool:
        """Whether the file, named from the root, was taken. Only with `skip_bad` may it be left out."""
        path = os.path.join(self.root, name)
        try:
            if self._reading.skip_bad:
                read_picture(path, at_least=1, deep=True)
            tail = self._screen(path) if len(self) < SCREENED_FILES else b""
        except (ValueError, OSError) as error:
            if not self._reading.skip_bad:
                raise ValueError(f"{error}; --skip-bad leaves such files out") from error
            self._faults.append(str(error))
            return False
        encoded = os.fsencode(name)
        self._names += encoded
        self._ends.append(len(self._names))
        self._tails = hashlib.sha256(self._tails + encoded + tail).digest()
        return True

    def finish(self, labels: Labels) -> None:
        self.labels, notes = labels, self._reading.notes
        if self._faults:
            notes.append(f"Skipped {len(self._faults):,} unreadable in {labels.name}: {some(self._faults)}.")
        for trait, found in self._traits.items():
            if trait != DEEP:
                notes.append(f"{trait}, in {len(found):,} of {len(self):,} images, such as {self._path(found[0])}.")

    @property
    def deep(self) -> list[int]:
        """Which of the screened files hold grey of more than 8 bits."""
        return self._traits.get(DEEP, [])

    def read(self, index: int, at_least: int | None = None, deep: bool = True) -> np.ndarray:
        version = self._reading.version
        try:
            return read_picture(self._path(index), at_least, deep=deep and version > 1, version=version)
        except ValueError as error:
            raise ValueError(f"{error}; --skip-bad leaves out files that cannot be decoded") from error

    def digest(self, version: int) -> str:
        """Version 1 hashes each file's name, size and last bytes."""
        return self._tails.hex()[:16] if version == 1 else self._contents

    @cached_property
    def _contents(self) -> str:
        about = hashlib.sha256(self._names + self.labels.digest()).digest()

        def compute() -> str:
            digest = hashlib.sha256(about)
            for index in range(len(self)):
                digest.update(hashlib.sha256(Path(self._path(index)).read_bytes()).digest())
            return digest.hexdigest()[:16]

        return remembered(map(self._path, range(len(self))), about, compute)

    def _path(self, index: int) -> str:
        return os.path.join(self.root, os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]])))

    def _screen(self, path: str) -> bytes:
        """A file's size and last bytes. Decodes it, to raise now and not hours into a run, unless it ends well."""
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _TAIL))
            tail = file.read(_TAIL)
        if not tail.endswith((_JPEG_END, _PNG_END)):
            read_picture(path, at_least=1, deep=True)
        if not tail.endswith(_JPEG_END) and self._reading.version > 1:
            for trait in [*traits(path)]:
                self._traits[trait].append(len(self))
        return size.to_bytes(8, "little") + tail
