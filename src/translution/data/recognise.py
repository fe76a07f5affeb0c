"""The kinds of data, and which of them a path holds."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from translution.checks import some
from translution.data.arrays.clouds import Clouds
from translution.data.arrays.idx import fetch_mnist
from translution.data.arrays.sequences import Sequences
from translution.data.atoms.kind import Atoms
from translution.data.files import Found, Reader, Reading, ending, listing, walk
from translution.data.images.kind import Images
from translution.data.images.pictures import is_picture
from translution.data.images.segmentation import MaskedImages
from translution.data.kind import Kind
from translution.data.naming import split_of
from translution.data.options import DataOptions
from translution.data.tables.kind import LabelledTexts
from translution.data.text.kind import MaskedText, Text
from translution.data.translation.kind import Translations

KINDS: tuple[type[Kind], ...] = (
    Atoms,
    LabelledTexts,
    Images,
    MaskedImages,
    Sequences,
    Clouds,
    Text,
    MaskedText,
    Translations,
)

_FOR_ALL = ("task", "val_fraction", "split_seed", "skip_bad")
_FILES_COUNTED = 2000
_MAX_WRAPPERS = 8
_EXPECTED = (
    "class folders of images, images beside masks, IDX or .npz files, text files, a table with labels, XYZ files, or "
    "token files"
)
_GZIPPED = (".tar.gz", ".bin.gz", ".npy.gz", ".npz.gz")  # any other is read as text
_NOT_READ = {
    "is an archive; unpack it first": (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar", *_GZIPPED),
    "is a spreadsheet; save it as CSV": (".xlsx", ".xls", ".ods"),
}


def read_sources(
    given: str | os.PathLike[str], kinds: Sequence[type[Kind]], reading: Reading
) -> tuple[Path, type[Kind], Mapping[str, Any]]:
    """The file or folder that was read, which of `kinds` it holds, and a source for each split, training first."""
    found = _found(given, reading)
    path, reader = found.path, _reader(found, kinds)
    likeliest = _reader(found, KINDS)
    # A lone file of no known format is read as text or as a table, with a weight below 1.
    if path.is_file() and (reader is None or reader.weight(found) < 1):
        if (
            likeliest is not None
            and likeliest.weight(found) >= 2
            and not (reading.binding and reader and reader.weight(found) >= 0.5)
        ):
            reader = None
        elif cause := _refusal(path):
            raise ValueError(f"{path} {cause}")
    if reader is None:
        if other := next((kind for kind in KINDS if likeliest in kind.readers), None):
            raise ValueError(f"{path} was taken for {other.holds}, but the model reads {kinds[0].holds}")
        raise ValueError(f"{path} holds {some(found.names) or 'no files'}; expected {_EXPECTED}")
    sources = dict(sorted(reader.read(path, reading).items(), key=lambda item: item[0] != "train"))
    takers = [kind for kind in (*kinds, *KINDS) if reader in kind.readers and all(map(kind.takes, sources.values()))]
    if not takers:
        raise ValueError(f"the splits in {path} do not hold one kind of data")
    if takers[0] not in kinds:
        raise ValueError(f"{path} was taken for {takers[0].holds}, but the model reads {kinds[0].holds}")
    check_flags(takers[0], [reader], reading.options, f"{path}, which holds")
    return path, takers[0], sources


def check_flags(kind: Kind | type[Kind], readers: Sequence[Reader], options: DataOptions, subject: str) -> None:
    taken = {*_FOR_ALL, *kind.flags, *(flag for reader in readers for flag in reader.flags)}
    for name in vars(options):
        if options.given(name) is not None and name not in taken:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {subject} {kind.holds}")


def _reader(found: Found, kinds: Sequence[type[Kind]]) -> Reader | None:
    weights = {reader: reader.weight(found) for kind in kinds for reader in kind.readers}
    return max(weights, key=weights.__getitem__) if max(weights.values()) > 0 else None


def _refusal(path: Path) -> str | None:
    if is_picture(path.name) or ending(path) == ".npy":
        return f"has no labels; expected {_EXPECTED}"
    return next((cause for cause, endings in _NOT_READ.items() if path.name.lower().endswith(endings)), None)


def _found(given: str | os.PathLike[str], reading: Reading) -> Found:
    if not os.fspath(given):
        raise ValueError(f"the data's path is empty; expected {_EXPECTED}")
    path = Path(given).expanduser()
    if not path.exists():
        if os.fspath(given).lower() != "mnist":
            raise FileNotFoundError(f"{path} does not exist")
        path = fetch_mnist()
    if path.is_file():
        return Found(path, [path.name], reading)
    if not path.is_dir():
        raise ValueError(f"{path} is a pipe or a device; data is read more than once, so save it to a file")
    for _ in range(_MAX_WRAPPERS):  # the data may lie in the one subfolder, as after unpacking an archive
        folders, files = listing(path)
        data = [name for name in files if not name.lower().startswith("readme") and not is_picture(name)]
        if len(folders) != 1 or split_of(folders[0], alone=True) or _reader(Found(path, data, Reading()), KINDS):
            break
        if any(map(is_picture, listing(path / folders[0])[1])):  # it is one class
            break
        path /= folders[0]
    return Found(path, list(islice(walk(path), _FILES_COUNTED)), reading)
