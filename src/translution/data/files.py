"""Finding users' files, and telling their splits by name."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType

VERSION = 2  # of data.json, and of the rules by which files are read
UNSPLIT = "all"  # the name of the one split of data that names none

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_EXTRAS = {
    "images": "pillow torchvision",
    "text": "'tokenizers<1'",
    "atoms": "ase vesin",
    "plots": "matplotlib",
    "demo": "mlxtend matplotlib",
}
_SYSTEM_FILES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


@dataclass(frozen=True)
class Reading:
    """What every reader is told. A run's files are always read by the rules of the `version` that it began under."""

    version: int = VERSION
    skip_bad: bool = False
    notes: list[str] = field(default_factory=list)  # for the user: what was held out, skipped or ignored


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}; install the {extra} extra: pip install {_EXTRAS[extra]}") from error


def listing(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and files, without hidden ones and those that systems leave."""
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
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


def splits_of(names: Sequence[str]) -> list[str | None]:
    """The split that each name stands for, such as `Valid`, `train_01` or `test set`.

    A longer name (`wiki.train`, `seg_test`) counts only if all the names are of that kind and differ in their splits,
    so that `the night train` stays a title.
    """
    words = [[word for word in re.findall(r"t10k|[^\W\d_]+", name.lower()) if word != "set"] for name in names]
    found = [next((SPLIT_WORDS[word] for word in reversed(name) if word in SPLIT_WORDS), None) for name in words]
    if None not in found and len(set(found)) > 1:
        return found
    return [split if len(name) == 1 else None for split, name in zip(found, words, strict=True)]
