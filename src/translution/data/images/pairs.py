"""Which pictures in a folder are masks, and which image each belongs to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from translution.checks import some
from translution.data.files import Reading, listing, walk
from translution.data.images.pictures import is_picture
from translution.data.naming import SPLIT_WORDS, UNSPLIT, split_of

_MASKS = r"masks?|labels?|annot[a-z]*|segment[a-z]*|segs?|trimaps?|gtfine|gts?|ground.?truths?|targets?"
_INPUTS = r"(?:jpeg|left)?(?:images?|imgs?)(?:8bit)?|photos?|inputs?|frames?|raw|originals?|rgb|scans?"
_SPLITS = "|".join(SPLIT_WORDS)
_OF_MASKS = re.compile(rf"(^|[\W_]|{_SPLITS})({_MASKS})($|[\W_\d]|{_SPLITS})", re.IGNORECASE)
_SUFFIXED = re.compile(rf"[\W_]({_MASKS})$", re.IGNORECASE)
_ROLE = re.compile(rf"(?<![a-z])({_MASKS}|{_INPUTS}|labelids)(?![a-z])|_l$")
_COMPARED = 1000  # names of masks
_MOST_FOLDERS = 20  # beside a folder of masks

Pair = tuple[str, str]  # an image and its mask, as paths from the root


def masks_folder(root: Path) -> Path | None:
    """A folder here, or in a split, that is named for masks and has one for the images in a folder beside it.

    Classes may have such names too, as `mask` and `face` do.
    """
    for parent in (root, *(root / name for name in listing(root)[0] if split_of(name))):
        folders = listing(parent)[0]
        masks = [*filter(_OF_MASKS.search, folders)] if len(folders) <= _MOST_FOLDERS else []
        for own, other in ((own, other) for own in masks for other in folders if other not in masks):
            alone = len(folders) == 2 and own.lower() != "mask" and not re.search(_MASKS, other, re.IGNORECASE)
            if alone or re.search(_INPUTS, other, re.IGNORECASE) or split_of(other, alone=True):
                stems = {*islice(_stems(parent / own), _COMPARED)}
                if 2 * len(stems & {*_stems(parent / other)}) > len(stems):
                    return parent / own
    return None


def find_pairs(root: Path, reading: Reading) -> dict[str, list[Pair]]:
    """By split. Stems match whatever their letter case and words such as the `_mask` of `1_mask.png`."""
    names = reading.kept(root, is_picture, "not pictures")
    masks = {name for name in names if any(map(_OF_MASKS.search, name.split("/")[:-1]))}
    masks = masks or {name for name in names if _SUFFIXED.search(Path(name).stem)}
    if not masks:
        raise ValueError(f"{root} has no masks; expected {root / 'masks' / '1.png'} for {root / 'images' / '1.jpg'}")
    images, candidates = defaultdict[str, list[str]](list), defaultdict[tuple[str, str], list[str]](list)
    for name in names:
        (candidates[_split(name), _stem(name)] if name in masks else images[_split(name)]).append(name)
    masked, pairs = {split for split, _ in candidates}, {}
    for split, own in images.items():
        if split not in masked and (split == "test" or (split == UNSPLIT and "train" in masked)):
            reading.notes.append(f"Ignored {len(own):,} in {root}, which have no masks: {some(own)}.")
            continue
        found = [(name, _only(root, name, candidates.get((split, _stem(name)), []))) for name in own]
        if lacking := [name for name, mask in found if not mask]:
            if not reading.get("skip_bad"):
                more = f", nor have {len(lacking) - 1:,} more" * (len(lacking) > 1)
                raise ValueError(f"{root / lacking[0]} has no mask{more}; --skip-bad leaves such images out")
            reading.notes.append(f"Skipped {len(lacking):,} in {root} with no mask: {some(lacking)}.")
        pairs[split] = [pair for pair in found if pair[1]]
    if unused := sorted(masks - {mask for own in pairs.values() for _, mask in own}):
        reading.notes.append(f"Ignored {len(unused):,} in {root}, masks with no image: {some(unused)}.")
    if len(pairs) > 1 and UNSPLIT in pairs:  # what is not held out is for training
        pairs["train"] = pairs.get("train", []) + pairs.pop(UNSPLIT)
    return {split: own for split, own in pairs.items() if own}


def _only(root: Path, image: str, masks: list[str]) -> str:
    """Of several with its stem, the one whose path has the most parts in common with the image's."""
    parts = {*os.path.splitext(image)[0].split("/")}
    shared = [len(parts & {*os.path.splitext(mask)[0].split("/")}) for mask in masks]
    if len(masks := [mask for mask, count in zip(masks, shared, strict=True) if count == max(shared)]) > 1:
        raise ValueError(f"the mask of {root / image} could be {some(masks)}; keep one")
    return masks[0] if masks else ""


def _split(name: str) -> str:
    folders = [re.sub(f"(?i){_MASKS}|{_INPUTS}", " ", part) for part in name.split("/")[:-1]]
    found = [*filter(None, map(split_of, folders))]
    return next((split for split in found if split != "train"), "train" if found else UNSPLIT)


def _stem(name: str) -> str:
    stem = unicodedata.normalize("NFC", Path(name).stem).casefold()
    return " ".join(re.findall(r"[^\W_]+", _ROLE.sub(" ", stem))) or stem


def _stems(folder: Path) -> Iterator[str]:
    return map(_stem, filter(is_picture, walk(folder)))
