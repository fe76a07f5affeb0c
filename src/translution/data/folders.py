"""Class folders of images, with or without split folders above them."""

import hashlib
import os
import unicodedata
from array import array
from pathlib import Path

import numpy as np

from translution.data.files import SPLIT_WORDS, UNSPLIT, ending, listing, some, splits_of, walk
from translution.data.pictures import IMAGE_ENDINGS, read_picture
from translution.data.sources import Source

SCREENED_FILES = 100_000  # of each split; the rest are first opened when a batch needs them
_TAIL = 512
_END_MARKS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a whole JPEG and a whole PNG


class FolderSource:
    """The images below a folder's subfolders. Holds only their names, packed, so that workers share the pages."""

    def __init__(self, root: Path, skip_bad: bool, notes: list[str]) -> None:
        self.name = str(root)
        self._names, self._ends = bytearray(), array("q", [0])
        self._hash = b""
        self._faults: list[str] = []
        folders, ignored = listing(root)
        counts = {}
        for folder in folders:
            before = len(self._ends)
            for file in walk(root / folder):
                if ending(file) in IMAGE_ENDINGS:
                    self._add(f"{folder}/{file}", skip_bad)
                else:
                    ignored.append(f"{folder}/{file}")
            if count := len(self._ends) - before:
                counts[folder] = count
        if self._faults:
            notes.append(f"Skipped {len(self._faults):,} unreadable in {root}: {some(self._faults)}.")
        if ignored:
            notes.append(f"Ignored {len(ignored):,} in {root}, not images in a class folder: {some(ignored)}.")
        if empty := [folder for folder in folders if folder not in counts]:
            notes.append(f"Ignored in {root}, with no images: {some(empty)}.")
        # macOS spells accents as separate marks, other systems do not.
        self.classes = tuple(unicodedata.normalize("NFC", folder) for folder in counts)
        self.labels = np.repeat(np.arange(len(counts)), list(counts.values()))

    def _add(self, name: str, skip_bad: bool) -> None:
        path = os.path.join(self.name, name)
        try:
            mark = _screen(path) if len(self._ends) <= SCREENED_FILES else b""
            if skip_bad:
                read_picture(path, at_least=1)
        except (ValueError, OSError) as error:
            if not skip_bad:
                raise ValueError(f"{error}; --skip-bad leaves such files out") from error
            self._faults.append(str(error))
            return
        encoded = os.fsencode(name)
        self._names += encoded
        self._ends.append(len(self._names))
        self._hash = hashlib.sha256(self._hash + encoded + mark).digest()

    def read(self, index: int, at_least: int | None = None) -> np.ndarray:
        name = os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))
        try:
            return read_picture(os.path.join(self.name, name), at_least)
        except ValueError as error:
            raise ValueError(f"{error}; --skip-bad leaves such files out") from error

    def digest(self) -> str:
        return self._hash.hex()[:16]


def _screen(path: str) -> bytes:
    """A file's size and last bytes. Decodes it, to raise now and not hours into a run, unless it ends as it should."""
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TAIL))
        tail = file.read(_TAIL)
    if not tail.endswith(_END_MARKS):
        read_picture(path, at_least=1)
    return size.to_bytes(8, "little") + tail


def read_folders(root: Path, skip_bad: bool, notes: list[str]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for split, folder in _split_folders(root, notes).items():
        source = FolderSource(folder, skip_bad, notes)
        if source.classes:
            sources[split] = source
        elif split in ("train", UNSPLIT):
            raise ValueError(f"{folder} has no readable images in class folders, such as {folder / 'cat' / '1.jpg'}")
    if not sources:
        raise ValueError(f"{root} has no readable images in class folders, such as {root / 'val' / 'cat' / '1.jpg'}")
    return sources


def _split_folders(root: Path, notes: list[str]) -> dict[str, Path]:
    folders = listing(root)[0]
    named = {folder: split for folder, split in zip(folders, splits_of(folders), strict=True) if split}

    def holds_classes(folder: str) -> bool:
        inner, files = listing(root / folder)
        return len(inner) > sum(ending(file) in IMAGE_ENDINGS for file in files)

    # `train` beside `bus` and `car` is a class, and holds images.
    only_splits = bool(folders) and all(folder.lower() in SPLIT_WORDS for folder in folders)
    if not only_splits and not any(map(holds_classes, named)):
        return {UNSPLIT: root}
    found: dict[str, Path] = {}
    for folder, split in named.items():
        if found.setdefault(split, root / folder) != root / folder:
            raise ValueError(f"{root} has two folders for the {split} split, {found[split].name} and {folder}")
    if others := [folder for folder in folders if folder not in named]:
        notes.append(f"Ignored in {root}, not named as a split: {some(others)}.")
    return found
