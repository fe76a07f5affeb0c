"""Finding users' files, and what a reader of one format is given."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from translution.checks import some
from translution.data.naming import Naming
from translution.data.options import DataOptions

_SYSTEM_FILES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


@dataclass(frozen=True)
class Reading:
    """A reader guesses only what neither the `options` nor `settled` answer."""

    options: DataOptions = field(default_factory=DataOptions)
    settled: Mapping[str, Any] = field(default_factory=dict)  # by an earlier run or by the model, by name
    binding: bool = False  # whether the files must fit what is settled. Under --init they need not.
    naming: Naming = field(default_factory=Naming)
    notes: list[str] = field(default_factory=list)  # for the user: what was held out, skipped or ignored

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self.options, name, None) or self.settled.get(name) or default

    def kept(self, root: Path, wanted: Callable[[str], object], others: str) -> list[str]:
        """The `wanted` files below `root`. The rest are named as left out, for being `others`."""
        names = list(walk(root))
        if ignored := [name for name in names if not wanted(name)]:
            self.notes.append(f"Ignored {len(ignored):,} in {root}, {others}: {some(ignored)}.")
        return [name for name in names if wanted(name)]


class Found(NamedTuple):
    """A file or a folder, with the first names below it."""

    path: Path
    names: list[str]
    reading: Reading

    def count(self, wanted: Callable[[str], object]) -> int:
        return sum(map(bool, map(wanted, self.names)))


class Reader(NamedTuple):
    """A format of users' files. Of those that might read a path, the one that gives it the most weight does."""

    weight: Callable[[Found], float]  # about the number of files that speak for it
    read: Callable[[Path, Reading], Mapping[str, Any]]  # a source for each split
    flags: tuple[str, ...] = ()  # the data options that it takes


def listing(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and files, without hidden ones and those that systems leave."""
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _SYSTEM_FILES:
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.is_file() or not os.path.exists(entry):  # a broken link is kept, to be named when read
                files.append(entry.name)
    return sorted(folders), sorted(files)


def walk(folder: str | Path, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files at any depth, in a fixed order, as paths relative to `folder`. Follows links, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    folders, files = listing(folder)
    yield from files
    for name in folders:
        yield from (f"{name}/{file}" for file in walk(os.path.join(folder, name), above | {real}))


def ending(name: str | Path) -> str:
    return os.path.splitext(name)[1].lower()
