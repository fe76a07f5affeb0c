"""Image files with a mask for each, as one source of examples."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from translution.checks import some
from translution.data.cache import remembered
from translution.data.files import Found, Reader, Reading
from translution.data.images.files import PictureFiles, readable
from translution.data.images.legend import Survey, read_mask
from translution.data.images.pairs import Pair, find_pairs, masks_folder
from translution.data.images.pictures import opened, upright_size
from translution.tasks.labels import Labels


class MaskedFiles(PictureFiles):
    """Reads every mask once, for its size and its values."""

    def __init__(self, root: Path, pairs: Sequence[Pair], reading: Reading) -> None:
        paths = [(os.path.join(root, image), os.path.join(root, mask)) for image, mask in pairs]
        found = remembered((path for pair in paths for path in pair), ("masks", pairs), lambda: _surveyed(paths))
        surveys = msgspec.msgpack.decode(found, type=list[Survey | str])
        if faults := [survey for survey in surveys if isinstance(survey, str)]:
            if not reading.get("skip_bad") or len(faults) == len(pairs):
                raise ValueError(faults[0] + "; --skip-bad leaves such pairs out" * (len(faults) < len(pairs)))
            reading.notes.append(f"Skipped {len(faults):,} in {root}: {some(faults)}.")
        decoded = readable(root, [image for image, _ in pairs], reading)
        kept = [(index, own) for index, own in enumerate(surveys) if decoded[index] and isinstance(own, Survey)]
        self.masks = [(paths[index][1], survey) for index, survey in kept]
        name = root / os.path.commonpath([os.path.dirname(image) for image, _ in pairs])
        labels = Labels(str(name), np.zeros((len(kept), 1), np.int64))
        super().__init__(root, [pairs[index][0] for index, _ in kept], labels, reading)

    def digest(self) -> bytes:
        return hashlib.sha256(super().digest() + b"".join(survey.digest for _, survey in self.masks)).digest()


def _surveyed(paths: Sequence[Pair]) -> bytes:
    """Each mask's survey, or what is wrong with it."""
    found: list[Survey | str] = []
    for image, mask in paths:
        try:
            survey = read_mask(mask)[1]
            with open(image, "rb") as file, opened(image, file) as picture:
                size = upright_size(picture)
            own, other = (f"{width} × {height}" for height, width in (survey.size, size))
            found.append(
                survey if size == survey.size else f"{mask} has {own} pixels, but its image {image} has {other}"
            )
        except (OSError, ValueError) as error:
            found.append(str(error).encode(errors="backslashreplace").decode())
    return msgspec.msgpack.encode(found)


def _read(root: Path, reading: Reading) -> dict[str, MaskedFiles]:
    if not (pairs := find_pairs(root, reading)):
        raise ValueError(f"{root} has no image with a mask of the same name, such as images/1.jpg and masks/1.png")
    return {split: MaskedFiles(root, own, reading) for split, own in pairs.items()}


def _weight(found: Found) -> float:
    """A run that is scored or resumed has settled its task."""
    settled = found.reading.settled.get("task") if found.reading.binding else None
    task = found.reading.options.task or getattr(settled, "name", None)
    chosen = found.path.is_dir() and (task == "segmentation" or (task is None and masks_folder(found.path)))
    return math.inf if chosen else 0


MASKED = Reader(_weight, _read)
