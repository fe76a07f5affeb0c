"""The splits that the names of files and folders stand for."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from translution.checks import some

UNSPLIT = "all"  # the one split of data that names none
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "tests", "testing", "devtest", "t10k", "holdout", "heldout"), "test"),
}
# What lies beside splits without being one.
COMPANION = re.compile(
    r"(readme|licen[sc]e|source|citation|changelog|notice|copying|authors|isolated|unlabell?ed|unsup|extra)([\W_].*)?"
    r"|(.*[\W_])?(pred(ict(ions?)?)?|submission)([\W_].*)?",
    re.IGNORECASE,
)
_FILLERS = re.compile(r"(data)?(set)?$|^(images?|imgs?|photos|pictures|files|split|public|private)$")


@lru_cache(maxsize=1024)
def _words(name: str) -> list[str]:
    spaced = re.sub(r"(h[oe]ld)[\W_]out", r"\1out", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [*filter(None, (_FILLERS.sub("", word, count=1) for word in re.findall(r"t10k|[^\W\d_]+", spaced)))]


def is_split_key(name: str) -> bool:
    """Whether a column, an array or a frame's key of this name would say each example's split."""
    return name.lower() in ("split", "splits", "set", "subset", "partition", "fold", "usage")


def split_of(name: str, *, alone: bool = False) -> str | None:
    """The split that a word of the name says, as in `wiki.Valid` or `testset_2`. With `alone`, its only word."""
    found = [SPLIT_WORDS[word] for word in _words(name) if word in SPLIT_WORDS]
    if not found or (alone and len(_words(name)) > 1):
        return None
    return "train" if {*found} == {"train", "val"} else found[-1]


class Naming:
    """Whatever has a name that says test or validation is never trained on."""

    def outer(self, name: str, *, alone: bool = False) -> str | None:
        """The split that a folder above the classes names."""
        return split_of(name, alone=alone)

    def inner(self, name: str) -> str | None:
        """The split that a folder inside a class, or a word beside an example, names."""
        return split_of(name, alone=True)

    def group(self, root: Path, names: Sequence[str], notes: list[str]) -> dict[str, list[Path]]:
        """Files by split, training first."""
        named = {name: _named_part(name) for name in names}
        parts = dict(named.values())
        train, held = ([part for part, split in parts.items() if split in of] for of in (["train"], ["val", "test"]))
        companions = {part for part, split in parts.items() if not split and COMPANION.fullmatch(part)}
        others = [part for part, split in parts.items() if not split and part not in companions]
        plain = any(_words(part) == ["train"] for part in train)  # `training` or `night train` may be a title
        if not held and (not train or len(others) > 2 or (others and not plain)):
            return {UNSPLIT: [root / name for name in names]} if names else {}
        if train and held and len(others) <= len(train) + len(held):
            companions, others = companions | {*others}, []
        if plain and others:
            raise ValueError(
                f"{root} has {train[0]} beside {some(others)}, which could belong to any split; put train, val or "
                "test in each name, move away what is no data, or give one file"
            )
        groups: dict[str, list[Path]] = {"train": [], "val": [], "test": [], "": []}
        for name, (part, split) in named.items():
            groups[split or ("" if part in companions else "train")].append(root / name)
        if ignored := groups.pop(""):
            notes.append(f"Ignored {len(ignored):,}, not named as a split: {some(ignored)}.")
        notes += [
            f"The {split} split is {some(groups[split])}." for split in ("val", "test") if others and groups[split]
        ]
        return {split: files for split, files in groups.items() if files}


def _named_part(name: str) -> tuple[str, str | None]:
    """The part of a path that names a split, or else the first; and that split. An outer part goes before an inner."""
    parts = re.sub(r"\.[^./]+(\.gz)?$", "", name, flags=re.IGNORECASE).split("/")
    held = [part for part in parts if split_of(part, alone=True) in ("val", "test")]
    part = next(iter(held or filter(split_of, parts)), parts[0])
    return part, split_of(part)
