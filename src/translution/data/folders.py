"""Class folders of images, with or without split folders above them."""

import os
import re
import unicodedata
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np

from translution.checks import some
from translution.data.files import SPLIT_WORDS, UNSPLIT, Reading, ending, listing, splits_of, walk
from translution.data.picture_files import PictureFiles
from translution.data.pictures import IMAGE_ENDINGS
from translution.data.sources import Source
from translution.tasks.labels import Labels

_MASKS = r"(masks?|labels?|annot[a-z]*|segment[a-z]*|segs?|trimaps?|gtfine|gts?|ground.?truths?|targets?)"
_INPUTS = re.compile(r"images?|imgs?|photos?|inputs?|frames?|raw|originals?|rgb|scans?", re.IGNORECASE)
_UNUSED_SPLITS = re.compile(r"extra|unlabel|unsup|hold.?out|eval|pred|sample", re.IGNORECASE)
_COMPARED = 1000  # names of masks


def read_folders(
    root: Path, reading: Reading, *, classes: Collection[str] = (), told: bool = False
) -> dict[str, Source]:
    """`classes` are those already known. If the task was `told`, folders that may be something else are classes."""
    sources: dict[str, Source] = {}
    for split, folder in _split_folders(root, reading, classes, told).items():
        if reading.version > 1 and not told and not classes:
            _refuse_masks(folder)
        if source := _class_folders(folder, reading):
            sources[split] = source
        elif split in ("train", UNSPLIT):
            raise ValueError(f"{folder} has no readable images in class folders, such as {folder / 'cat' / '1.jpg'}")
    if not sources:
        raise ValueError(f"{root} has no readable images in class folders, such as {root / 'val' / 'cat' / '1.jpg'}")
    return sources


def _class_folders(root: Path, reading: Reading) -> PictureFiles:
    source, counts = PictureFiles(root, reading), {}
    folders, ignored = listing(root)
    for folder in folders:
        before = len(source)
        for file in walk(root / folder):
            if ending(file) in IMAGE_ENDINGS:
                source.add(f"{folder}/{file}")
            else:
                ignored.append(f"{folder}/{file}")
        if count := len(source) - before:
            counts[folder] = count
    # macOS spells accents as separate marks, other systems do not.
    classes = tuple(unicodedata.normalize("NFC", folder) for folder in counts)
    source.finish(Labels(str(root), np.repeat(np.arange(len(counts)), list(counts.values()))[:, None], classes))
    if ignored:
        reading.notes.append(f"Ignored {len(ignored):,} in {root}, not images in a class folder: {some(ignored)}.")
    if empty := [folder for folder in folders if folder not in counts]:
        reading.notes.append(f"Ignored in {root}, with no images: {some(empty)}.")
    return source


def _split_folders(root: Path, reading: Reading, classes: Collection[str], told: bool) -> dict[str, Path]:
    folders = listing(root)[0]
    named = {folder: split for folder, split in zip(folders, splits_of(folders), strict=True) if split}
    others = [folder for folder in folders if folder not in named]

    def holds_classes(folder: str) -> bool:
        inner, files = listing(root / folder)
        return len(inner) > sum(ending(file) in IMAGE_ENDINGS for file in files)

    # `train` beside `bus` and `car` is a class, and holds images.
    only_splits = bool(folders) and all(folder.lower() in SPLIT_WORDS for folder in folders)
    if not only_splits and not any(map(holds_classes, named)):
        return {UNSPLIT: root}
    if reading.version > 1 and len(named) == 1 and _is_class(root, next(iter(named)), others, classes, told):
        return {UNSPLIT: root}
    found: dict[str, Path] = {}
    for folder, split in named.items():
        if found.setdefault(split, root / folder) != root / folder:
            raise ValueError(f"{root} has two folders for the {split} split, {found[split].name} and {folder}")
    if others:
        reading.notes.append(f"Ignored in {root}, not named as a split: {some(others)}.")
    return found


def _is_class(root: Path, lone: str, others: list[str], classes: Collection[str], told: bool) -> bool:
    """Whether the one folder with a split's name, which has subfolders, is a class like the `others`."""
    others = [other for other in others if not _UNUSED_SPLITS.search(other) and _stems(root / other, 1)]
    if not others or classes:
        return bool(others) and lone in classes
    dated = all(re.match(r"(19|20)\d\d(\b|_|\d{4}$)", name) for name in listing(root / lone)[0])
    if len(others) > 1 and not (dated or told):
        raise ValueError(
            f"in {root}, {lone} could be a split or a class beside {some(others)}; give {root / lone} to learn its "
            "subfolders, or add --task classification to take it for a class"
        )
    return dated or len(others) > 1


def _refuse_masks(root: Path) -> None:
    folders = listing(root)[0]
    for masks in (folder for folder in folders if re.search(rf"(^|[\W_]){_MASKS}($|[\W_\d])", folder, re.IGNORECASE)):
        for other in folders:
            alone = len(folders) == 2 and not re.search(_MASKS, other, re.IGNORECASE) and masks.lower() != "mask"
            if other != masks and (alone or _INPUTS.search(other)):
                names = _stems(root / masks, _COMPARED)
                if 2 * len(names & _stems(root / other)) > len(names):
                    raise ValueError(
                        f"{root / masks} seems to hold a mask for each image in {other}, and segmentation is not "
                        "offered; if the two are classes, add --task classification"
                    )


def _stems(folder: Path, most: int | None = None) -> set[str]:
    """The images' names, without endings and words such as the `_mask` of `1_mask.png`."""
    images = (name for name in walk(folder) if ending(name) in IMAGE_ENDINGS)
    stems = (os.path.splitext(os.path.basename(name))[0].lower() for name in islice(images, most))
    return {re.sub(rf"{_MASKS}|{_INPUTS.pattern}|[\W_]", "", stem) for stem in stems}
