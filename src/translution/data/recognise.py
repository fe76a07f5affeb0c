"""Tells what kind of data a path holds."""

import os
from itertools import islice
from pathlib import Path
from typing import Literal

from translution.checks import some
from translution.data.corpus import TEXT_ENDINGS
from translution.data.delimited import DELIMITED_ENDINGS
from translution.data.files import SPLIT_WORDS, VERSION, ending, listing, splits_of, walk
from translution.data.idx import IDX_NAME, fetch_mnist
from translution.data.pictures import IMAGE_ENDINGS
from translution.data.tables import TABLE_ENDINGS, is_table
from translution.data.xyz import is_xyz

Format = Literal["folders", "idx", "npz", "text", "bin", "table", "xyz"]

_ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
_FILES_COUNTED = 2000
_MAX_WRAPPERS = 8
_EXPECTED = (
    "class folders of images, IDX files, a .npz file, text files, labelled CSV or JSONL, XYZ files, "
    "or train.bin and val.bin"
)


def recognise(given: str | Path, kind: str | None = None, version: int = VERSION) -> tuple[Format, Path]:
    """The format at a path, and the file or folder to read. `kind` settles a folder with both images and text."""
    if not os.fspath(given):
        raise ValueError(f"the data's path is empty; expected {_EXPECTED}")
    path = Path(given).expanduser()
    if not path.exists():
        if str(given).lower() == "mnist":
            return "idx", fetch_mnist()
        raise FileNotFoundError(f"{path} does not exist")
    xyz = version > 1 and kind not in ("text", "masked", "images")
    if not path.is_dir():
        if xyz and is_xyz(path) and path.is_file():
            return "xyz", path
        form = _file_format(path)
        tabular = ending(path) in (TABLE_ENDINGS if version > 1 else DELIMITED_ENDINGS)
        return "table" if form == "text" and kind != "text" and tabular else form, path
    for _ in range(_MAX_WRAPPERS):
        folders, files = listing(path)
        if any(map(IDX_NAME.fullmatch, files)):
            return "idx", path
        bins = [os.path.splitext(name)[0] for name in files if ending(name) == ".bin"]
        if any(splits_of(bins)):
            return "bin", path
        if not _is_wrapper(path, folders, files, version):
            break
        path /= folders[0]
    names = list(islice(walk(path), _FILES_COUNTED))
    images, texts = (sum(ending(name) in endings for name in names) for endings in (IMAGE_ENDINGS, TEXT_ENDINGS))
    tables = [os.path.splitext(name)[0] for name in names if is_table(name, version)]
    if xyz and (molecules := sum(map(is_xyz, names))) and (kind == "points" or 2 * molecules >= max(images, texts)):
        return "xyz", path
    arrays = [name for name in files if ending(name) == ".npz"]
    if len(arrays) == 1 and images < 2 and kind != "text":
        return "npz", path / arrays[0]
    if version > 1 and images and kind != "text" and _lists_images(path, kind):
        return "table", path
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


def _lists_images(path: Path, kind: str | None) -> bool:
    """Whether a folder of images has a table that labels them: one was asked for, or there are no class folders."""
    folders = listing(path)[0]
    splits = [path / folder for folder, split in zip(folders, splits_of(folders), strict=True) if split]
    if not any(is_table(name, VERSION) for folder in (path, *splits) for name in listing(folder)[1]):
        return False
    flat = len(folders) - len(splits) < 2 and all(len(listing(folder)[0]) < 2 for folder in splits)
    return flat or kind == "labelled"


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


def _is_wrapper(path: Path, folders: list[str], files: list[str], version: int) -> bool:
    """Whether the data lies in the one subfolder, as after unpacking an archive."""
    if len(folders) != 1 or folders[0].lower() in SPLIT_WORDS:
        return False
    if version > 1 and any(map(is_xyz, files)):
        return False
    if any(
        (ending(name) in TEXT_ENDINGS | {".npz"} or is_table(name, version)) and not name.lower().startswith("readme")
        for name in files
    ):
        return False
    return not any(ending(name) in IMAGE_ENDINGS for name in listing(path / folders[0])[1])  # or it is one class
