"""Tells what kind of data a path holds."""

import os
from itertools import islice
from pathlib import Path
from typing import Literal

from translution.data.corpus import TEXT_ENDINGS
from translution.data.delimited import TABLE_ENDINGS
from translution.data.files import SPLIT_WORDS, ending, listing, some, splits_of, walk
from translution.data.idx import IDX_NAME, fetch_mnist
from translution.data.pictures import IMAGE_ENDINGS

Format = Literal["folders", "idx", "npz", "text", "bin", "table"]

_ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
_FILES_COUNTED = 2000
_MAX_WRAPPERS = 8
_EXPECTED = "class folders of images, IDX files, a .npz file, text files, labelled CSV or TSV, or train.bin and val.bin"


def recognise(given: str | Path, kind: str | None = None) -> tuple[Format, Path]:
    """The format at a path, and the file or folder to read. `kind` settles a folder with both images and text."""
    if not os.fspath(given):
        raise ValueError(f"the data's path is empty; expected {_EXPECTED}")
    path = Path(given).expanduser()
    if not path.exists():
        if str(given).lower() == "mnist":
            return "idx", fetch_mnist()
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        form = _file_format(path)
        return "table" if form == "text" and kind != "text" and ending(path) in TABLE_ENDINGS else form, path
    for _ in range(_MAX_WRAPPERS):
        folders, files = listing(path)
        if any(map(IDX_NAME.fullmatch, files)):
            return "idx", path
        bins = [os.path.splitext(name)[0] for name in files if ending(name) == ".bin"]
        if any(splits_of(bins)):
            return "bin", path
        if not _is_wrapper(path, folders, files):
            break
        path /= folders[0]
    names = list(islice(walk(path), _FILES_COUNTED))
    images, texts = (sum(ending(name) in endings for name in names) for endings in (IMAGE_ENDINGS, TEXT_ENDINGS))
    tables = [os.path.splitext(name)[0] for name in names if ending(name) in TABLE_ENDINGS]
    arrays = [name for name in files if ending(name) == ".npz"]
    if len(arrays) == 1 and images < 2 and kind != "text":
        return "npz", path / arrays[0]
    # Sets of images often have a caption or a box for each, and a README.
    if images and (kind == "images" or not texts or (kind is None and images > 1 and 2 * images >= texts)):
        return "folders", path
    # A folder of tables may have a README, and a folder of texts an index.
    if tables and kind != "text" and (len(tables) >= texts or "train" in splits_of(tables)):
        return "table", path
    if texts:
        return "text", path
    if arrays:
        raise ValueError(f"{path} holds several .npz files ({some(arrays)}); give one of them")
    raise ValueError(f"{path} holds {some(names) or 'no files'}; expected {_EXPECTED}")


def _file_format(path: Path) -> Format:
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device; data is read more than once, so save it to a file")
    if IDX_NAME.fullmatch(path.name):
        return "idx"
    if ending(path) == ".npz":
        return "npz"
    if ending(path) == ".bin":
        return "bin"
    if ending(path) in _ARCHIVES:
        raise ValueError(f"{path} is an archive; unpack it first")
    if ending(path) in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a spreadsheet; save it as CSV in UTF-8")
    if ending(path) in IMAGE_ENDINGS or ending(path) == ".npy":
        raise ValueError(f"{path} has no labels; expected {_EXPECTED}")
    return "text"


def _is_wrapper(path: Path, folders: list[str], files: list[str]) -> bool:
    """Whether the data lies in the one subfolder, as after unpacking an archive."""
    if len(folders) != 1 or folders[0].lower() in SPLIT_WORDS:
        return False
    if any(
        ending(name) in TEXT_ENDINGS | TABLE_ENDINGS | {".npz"} and not name.lower().startswith("readme")
        for name in files
    ):
        return False
    return not any(ending(name) in IMAGE_ENDINGS for name in listing(path / folders[0])[1])  # or it is one class
