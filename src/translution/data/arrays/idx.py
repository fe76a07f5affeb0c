"""MNIST's IDX files, raw or gzipped, and the download of MNIST itself."""

import gzip
import hashlib
import re
import struct
import urllib.request
import zlib
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import IO, cast

import numpy as np

from translution.atomic import replacing
from translution.data.arrays.source import ArraySource, array_source
from translution.data.cache import cache_folder, cached
from translution.data.files import Reader, Reading, listing
from translution.data.mapped import MappedArray, checked_size, unpack
from translution.data.naming import UNSPLIT, split_of

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
IDX_NAME = re.compile(r"(.*?)[-._]?(images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)

_MNIST_MAX_BYTES = 2**24
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx_files(path: Path, reading: Reading) -> dict[str, ArraySource]:
    """The splits in a folder of IDX files, or the one split that a file belongs to."""
    folder = path if path.is_dir() else path.parent
    pairs = _pairs(listing(folder)[1])
    if match := IDX_NAME.fullmatch(path.name) if path.is_file() else None:
        pairs = {prefix: pair for prefix, pair in pairs.items() if prefix == match[1].lower()}
    sources = {}
    for prefix, pair in pairs.items():
        split = split_of(prefix, alone=len(pairs) == 1)
        if len(pair) == 1:
            [(role, name)] = pair.items()
            missing = "labels-idx1" if role == "images" else "images-idx3"
            raise FileNotFoundError(f"{folder / name} needs {prefix}-{missing}-ubyte beside it, raw or gzipped")
        if split in sources or (split is None and len(pairs) > 1):
            raise ValueError(f"{folder} holds several sets of IDX files ({', '.join(pairs)}); give a folder with one")
        images, labels = (read_idx(folder / pair[role]) for role in ("images", "labels"))
        sources[split or UNSPLIT] = array_source(str(folder / pair["images"]), images, labels, reading)
    return sources


def _pairs(names: Sequence[str]) -> dict[str, dict[str, str]]:
    pairs: dict[str, dict[str, str]] = {}
    for match in filter(None, map(IDX_NAME.fullmatch, names)):
        pairs.setdefault(match[1].lower(), {}).setdefault(match[2].lower(), match[0])  # raw sorts before .gz
    return pairs


def read_idx(path: Path) -> MappedArray:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"  # not told by the ending: browsers unpack downloads and keep the name
        file.seek(0)
        if not packed:
            shape, dtype, size = _header(path, file)
            if (held := path.stat().st_size - file.tell()) != size:
                fault = "is truncated" if held < size else "is too long"
                raise ValueError(f"{path} {fault}: its header promises {size:,} bytes of data, it holds {held:,}")
            return MappedArray(path, file.tell(), shape, dtype)
        key = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        with gzip.open(path) as opened:
            stream = cast(IO[bytes], opened)
            shape, dtype, size = _header(path, stream)

            def write(target: IO[bytes]) -> None:
                try:
                    unpack(str(path), stream, target, size)
                except gzip.BadGzipFile as error:  # an OSError, but no fault of the cache
                    raise zlib.error(error) from error

            return MappedArray(cached(key, write), 0, shape, dtype)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _header(path: Path, file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype, int]:
    magic = file.read(4)
    if not magic:
        raise ValueError(f"{path} is empty")
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
        raise ValueError(f"{path} is not an IDX file: it starts with {magic!r}")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise ValueError(f"{path} is truncated inside its header")
    shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_DTYPES[magic[2]])
    return shape, dtype, checked_size(str(path), shape, dtype)


def fetch_mnist() -> Path:
    """The cache's folder of MNIST files, after downloading any that it lacks."""
    folder = cache_folder() / "mnist"
    for name, md5 in MNIST_MD5.items():
        if (folder / name).exists() or (folder / name).with_suffix("").exists():
            continue
        try:
            with urllib.request.urlopen(MNIST_URL + name, timeout=30) as response:
                content = response.read(_MNIST_MAX_BYTES)
            if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
                raise OSError("its checksum is wrong")
        except (OSError, HTTPException) as error:
            raise OSError(
                f"could not download {MNIST_URL}{name} ({error}); put {', '.join(MNIST_MD5)} in {folder}, "
                "raw or gzipped, or give the folder that holds them"
            ) from error
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as file:
            file.write_bytes(content)
    return folder


IDX = Reader(
    lambda found: 1e6 * found.count(lambda name: "/" not in name and IDX_NAME.fullmatch(name)),
    read_idx_files,
    ("layout",),
)
