"""NumPy's .npz and .npy files, mapped from disk and never unpickled."""

import hashlib
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from translution.checks import some
from translution.data.arrays.source import ArraySource, array_source
from translution.data.cache import cached
from translution.data.files import Found, Reader, Reading, ending, listing
from translution.data.mapped import MappedArray, checked_size, unpack
from translution.data.naming import SPLIT_WORDS, UNSPLIT, is_split_key

_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "volumes", "volume", "x", "data", "inputs", "arr_0"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target", "arr_1"), "labels"),
}
_SEQUENCES = dict.fromkeys(("sequences", "sequence", "series", "signals"), "images")  # unless there are images
_MAX_VERIFIED_BYTES = 2**28


def is_array(name: str) -> bool:
    return ending(name) in (".npy", ".npz")


def read_npz(path: Path, reading: Reading) -> dict[str, ArraySource]:
    """The splits in a file, or in a folder that has one file for all or one for each."""
    if not path.is_dir():
        return _read_archive(path, reading)
    names = [name for name in listing(path)[1] if ending(name) == ".npz"]
    if len(names) == 1:
        return _read_archive(path / names[0], reading)
    groups = reading.naming.group(path, names, reading.notes)
    found = {split: _read_archive(file, reading) for split, (file, *more) in groups.items() if not more}
    if len(found) < len(groups) or any(len(sources) > 1 for sources in found.values()):
        raise ValueError(f"{path} holds several .npz files ({some(names)}); give one of them, or one for each split")
    return {split: source for split, sources in found.items() for source in sources.values()}


def _weight(found: Found) -> float:
    """One archive outweighs its documents and a preview, but not a set of images."""
    count = found.count(lambda name: ending(name) == ".npz" and "/" not in name)
    return count and (50 if len(found.names) < 16 and sum("/" in name for name in found.names) < 4 else 3.5)


def _read_archive(path: Path, reading: Reading) -> dict[str, ArraySource]:
    with _archive(path) as archive:
        pairs, unused = _pairs(path, archive)
        if not pairs or (UNSPLIT in pairs and len(pairs) > 1) or any(len(pair) == 1 for pair in pairs.values()):
            keys = some([name.removesuffix(".npy") for name in archive.namelist()], 8) or "nothing"
            raise ValueError(
                f"{path} holds {keys}; expected images and labels, or a pair such as train_images and train_labels "
                "for each split"
            )
        parts = [f"{key}.npy" for key in unused if is_split_key(key) and UNSPLIT in pairs]
        if unused := [key for key in unused if f"{key}.npy" not in parts]:
            reading.notes.append(f"Ignored in {path}: {some(unused)}.")
        sources = {}
        for split, pair in pairs.items():
            images, labels = (_member(path, archive, pair[role]) for role in ("images", "labels"))
            sources[split] = array_source(_name(path, pair["images"]), images, labels, reading)
        for words in (_member(path, archive, archive.getinfo(name)) for name in parts):
            if words.shape == (len(images),):
                sources[UNSPLIT].parts = words.rows(0, len(words)).astype(str).tolist()
        return sources


def read_array(path: Path) -> MappedArray:
    """A .npy file's array, or the one array of examples in a .npz file."""
    if ending(path) == ".npy":
        with path.open("rb") as file:
            shape, dtype, fortran, _ = _header(str(path), file, path.stat().st_size)
            return MappedArray(path, file.tell(), shape, dtype, fortran)
    with _archive(path) as archive:
        members = archive.infolist()
        if len(members) > 1:
            members = [pair["images"] for pair in _pairs(path, archive)[0].values() if "images" in pair]
        if len(members) != 1:
            raise ValueError(f"{path} holds {some(archive.namelist(), 8) or 'nothing'}; expected one array of examples")
        return _member(path, archive, members[0])


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: encrypted, or unknown
        raise ValueError(f"{path} is truncated, damaged or not a .npz file: {error}") from error


def _pairs(
    path: Path, archive: zipfile.ZipFile, roles: dict[str, str] = _ROLES
) -> tuple[dict[str, dict[str, zipfile.ZipInfo]], list[str]]:
    """Members by split and role, from keys such as `train_images`, `X_test` or `labels`; and the other keys."""
    pairs: dict[str, dict[str, zipfile.ZipInfo]] = {}
    unused = []
    for member in archive.infolist():
        key = member.filename.removesuffix(".npy")
        words = re.split(r"[-_. ]", key.lower())
        split = next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), UNSPLIT)
        role = roles.get("_".join(word for word in words if word not in SPLIT_WORDS))
        if role is None:
            unused.append(key)
        elif (other := pairs.setdefault(split, {}).setdefault(role, member)) is not member:
            raise ValueError(f"{path} holds both {other.filename.removesuffix('.npy')} and {key} as {role}; keep one")
    if roles is _ROLES and not any("images" in pair for pair in pairs.values()):
        return _pairs(path, archive, _ROLES | _SEQUENCES)
    return pairs, unused


def _name(path: Path, member: zipfile.ZipInfo) -> str:
    return f"{path} ({member.filename.removesuffix('.npy')})"


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> MappedArray:
    name = _name(path, member)
    if member.header_offset < 0:
        raise zipfile.BadZipFile("its start is missing")
    with archive.open(member) as stream:
        shape, dtype, fortran, size = _header(name, stream, member.file_size)
        if member.compress_type != zipfile.ZIP_STORED:
            key = hashlib.sha256(repr((member.filename, member.CRC, member.compress_size, shape)).encode()).hexdigest()
            return MappedArray(cached(key, lambda file: unpack(name, stream, file, size)), 0, shape, dtype, fortran)
        while size <= _MAX_VERIFIED_BYTES and stream.read(2**20):
            pass  # zipfile compares the checksum at the end
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the lengths of the local header's name and extra field
        skipped = sum(struct.unpack("<HH", file.read(4)))
        return MappedArray(path, file.tell() + skipped + member.file_size - size, shape, dtype, fortran)


def _header(name: str, file: IO[bytes], file_size: int) -> tuple[tuple[int, ...], np.dtype, bool, int]:
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise ValueError(f"{name} is empty, truncated or not a NumPy array") from error
    if dtype.hasobject:
        raise ValueError(f"{name} holds pickled Python objects, which are never loaded; save an array of numbers")
    size = checked_size(name, shape, dtype)
    if (held := file_size - file.tell()) != size:
        raise ValueError(f"{name} is truncated or damaged: its header promises {size:,} bytes, it holds {held:,}")
    return shape, dtype, fortran, size


NPZ = Reader(_weight, read_npz, ("layout",))
