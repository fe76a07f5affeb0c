"""Class folders of images, with or without split folders above or inside them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from itertools import compress
from pathlib import Path

import numpy as np

from translution.checks import some
from translution.data.files import Found, Reader, Reading, listing, walk
from translution.data.images.files import PictureFiles, readable
from translution.data.images.pairs import masks_folder
from translution.data.images.pictures import is_picture
from translution.data.naming import COMPANION, UNSPLIT
from translution.tasks.labels import Labels


def read_folders(root: Path, reading: Reading) -> dict[str, PictureFiles]:
    classes = {*reading.settled["task"].outputs} if reading.binding else set()
    if not (reading.options.task or classes) and (masks := masks_folder(root)):
        raise ValueError(
            f"{masks} seems to hold a mask for each image, and only a pyramid segments; if it is a class, add "
            "--task classification"
        )
    sources: dict[str, PictureFiles] = {}
    for split, (folder, skipped) in _split_folders(root, reading, classes).items():
        groups = _by_inner_split(_pictures(folder, skipped, reading), split, reading)
        if not groups and split in ("train", UNSPLIT):
            raise ValueError(f"{folder} has no readable images in class folders, such as {folder / 'cat' / '1.jpg'}")
        if twice := groups.keys() & sources.keys():
            raise ValueError(f"{root} has two folders for the {min(twice)} split; put its images in one")
        sources |= {
            name: PictureFiles(folder, files, _labels(folder, files), reading) for name, files in groups.items()
        }
    if not sources:
        raise ValueError(f"{root} has no readable images in class folders, such as {root / 'val' / 'cat' / '1.jpg'}")
    return sources


def _pictures(root: Path, skipped: Collection[str], reading: Reading) -> list[str]:
    folders, ignored = listing(root)
    names, empty = list[str](), []
    for folder in (folder for folder in folders if folder not in skipped):
        before = len(names)
        for file in walk(root / folder):
            (names if is_picture(file) else ignored).append(f"{folder}/{file}")
        empty += [folder] * (len(names) == before)
    if ignored:
        reading.notes.append(f"Ignored {len(ignored):,} in {root}, not images in a class folder: {some(ignored)}.")
    if empty:
        reading.notes.append(f"Ignored in {root}, with no images: {some(empty)}.")
    return [*compress(names, readable(root, names, reading))]


def _labels(root: Path, names: list[str]) -> Labels:
    ids: dict[str, int] = {}
    values = np.fromiter((ids.setdefault(name.partition("/")[0], len(ids)) for name in names), np.int64, len(names))
    # macOS spells accents as separate marks, other systems do not.
    return Labels(
        str(root), values[:, None], tuple(unicodedata.normalize("NFC", name) for name in ids), task="classification"
    )


def _by_inner_split(names: list[str], outer: str, reading: Reading) -> dict[str, list[str]]:
    """`cat/test/1.jpg` is a test image. So is `cat/test_1.jpg`, where others are named for training."""
    inner, groups = reading.naming.inner, defaultdict[str | None, list[str]](list)
    by_file = outer == UNSPLIT and any(inner(Path(name).stem) == "train" for name in names)
    for name in names if outer in ("train", UNSPLIT) else ():
        parts = os.path.splitext(name)[0].split("/")[1 : None if by_file else -1]
        groups[next((split for split in map(inner, parts) if split in ("val", "test")), None)].append(name)
    if groups.keys() <= {None}:
        return {outer: names} if names else {}
    return {split or "train": files for split, files in groups.items()}


def _split_folders(root: Path, reading: Reading, classes: Collection[str]) -> dict[str, tuple[Path, Collection[str]]]:
    """For each split, the folder of its classes, and the subfolders there that are none."""
    folders, told, split_of = listing(root)[0], reading.options.task is not None, reading.naming.outer
    named = {folder: split for folder in folders if folder not in classes and (split := split_of(folder))}
    if not all(split_of(folder, alone=True) for folder in folders):  # `train` beside `bus` is a class, and holds images
        splits = {folder: split for folder, split in named.items() if _holds_classes(root / folder)}
        held = [name for name in named if split_of(name, alone=True) in ("val", "test")]
        if held and not (splits or told):
            raise ValueError(
                f"in {root}, {held[0]} could be a class or images to hold out; move it away, give it class folders, "
                "or add --task classification to take it for a class"
            )
        named = named if splits else {}
    others = [folder for folder in folders if folder not in named]
    rest = [other for other in others if not COMPANION.fullmatch(other) and any(map(is_picture, walk(root / other)))]
    if not named or ([*named.values()] == ["train"] and not classes and _is_class(root, min(named), rest, told)):
        return {UNSPLIT: (root, ())}
    found: dict[str, tuple[Path, Collection[str]]] = {}
    if "train" not in named.values() and rest:  # what is not held out is for training
        lone = len(rest) == 1 and _holds_classes(root / rest[0])
        found["train"] = (root / rest[0], ()) if lone else (root, {*folders} - {*rest})
        others = sorted({*others} - {*rest})
    for folder, split in named.items():
        if split in found:
            raise ValueError(f"{root} has two folders for the {split} split, {found[split][0].name} and {folder}")
        doubled = listing(root / folder)[0] == [folder] and folder not in classes  # as archives unpack
        found[split] = (
            root / folder / folder if doubled and _holds_classes(root / folder / folder) else root / folder,
            (),
        )
    if others:
        reading.notes.append(f"Ignored in {root}, not named as a split: {some(others)}.")
    return found


def _holds_classes(folder: Path) -> bool:
    inner, files = listing(folder)
    return len(inner) > sum(map(is_picture, files))


def _is_class(root: Path, lone: str, others: list[str], told: bool) -> bool:
    """Whether the one folder named for training, which has subfolders, is a class like the `others`."""
    dated = all(re.match(r"(19|20)\d\d(\b|_|\d{4}$)", name) for name in listing(root / lone)[0])
    if len(others) > 1 and not (dated or told):
        raise ValueError(
            f"in {root}, {lone} could be a split or a class beside {some(others)}; give {root / lone} to learn its "
            "subfolders, or add --task classification to take it for a class"
        )
    return len(others) > (not dated)


def _weight(found: Found) -> float:
    """Sets of images often have a caption or a box for each. A folder of texts may have one picture."""
    count = found.count(is_picture) * found.path.is_dir()
    return 2 * count if count > 1 else count / 2


FOLDERS = Reader(_weight, read_folders)
