"""Text files and nanoGPT's token files, as arrays of ids on disk."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from translution.checks import some
from translution.data.cache import cached, file_digest
from translution.data.files import UNSPLIT, Reading, ending, listing, splits_of, walk
from translution.data.mapped import MappedArray
from translution.data.text import Span
from translution.data.tokenizers import Tokenizer

TEXT_ENDINGS = frozenset({".txt", ".text", ".md", ".rst", ".tokens", ".raw"})

_PIECE = 2**15  # characters
_SCANNED_IDS = 2**27  # of each .bin file; the rest are checked as they are read
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# The last place where tokenizers start a new token anyway: before a lone space or line break.
_LAST_GAP = re.compile(r".*\S(?=[ \n]\S)", re.DOTALL)


def read_texts(path: Path, tokenizer: Tokenizer, reading: Reading) -> dict[str, list[Span]]:
    notes = reading.notes
    if path.is_dir():
        names = list(walk(path))
        if ignored := [name for name in names if ending(name) not in TEXT_ENDINGS]:
            notes.append(f"Ignored {len(ignored):,} in {path}, without a text file's ending: {some(ignored)}.")
        groups = by_split(path, [name for name in names if ending(name) in TEXT_ENDINGS], notes)
    else:
        groups = {UNSPLIT: [path]}
    if reading.skip_bad:
        groups = {split: kept for split, files in groups.items() if (kept := _readable(files, notes))}
    if not groups:
        raise ValueError(f"{path} has no readable text file ({', '.join(sorted(TEXT_ENDINGS))})")
    return {split: [_tokenise(files, tokenizer, reading.version)] for split, files in groups.items()}


def read_bins(path: Path, tokenizer: Tokenizer, notes: list[str]) -> dict[str, list[Span]]:
    """The splits in a folder of .bin files. train.bin stands for its folder, any other file for itself."""
    if path.is_file() and path.name.lower() != "train.bin":
        return {UNSPLIT: [_bin(path, tokenizer)]}
    folder = path if path.is_dir() else path.parent
    groups = by_split(folder, [name for name in listing(folder)[1] if ending(name) == ".bin"], notes)
    return {split: [_bin(file, tokenizer) for file in files] for split, files in groups.items()}


def by_split(root: Path, names: Sequence[str], notes: list[str]) -> dict[str, list[Path]]:
    """Groups files by the split that their name, or their top folder's, stands for."""
    tops = [name.partition("/")[0] if "/" in name else os.path.splitext(name)[0] for name in names]
    data = [top for top in tops if top.lower() not in ("readme", "license", "licence")]
    splits = dict(zip(data, splits_of(data), strict=True))
    if "train" not in splits.values() and (None in splits.values() or not splits):
        return {UNSPLIT: [root / name for name in names]} if names else {}
    groups: dict[str, list[Path]] = {}
    ignored = []
    for name, top in zip(names, tops, strict=True):
        if split := splits.get(top):
            groups.setdefault(split, []).append(root / name)
        else:
            ignored.append(name)
    if ignored:
        notes.append(f"Ignored {len(ignored):,} in {root}, not named as a split: {some(ignored)}.")
    return groups


def pieces(path: Path) -> Iterator[str]:
    """A UTF-8 file's text without its BOM, with \\n for every line ending and composed accents, cut between words."""
    rest, line, blank = "", 1, True
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while block := file.read(_PIECE):
            if fault := _NOT_TEXT.search(block):
                line += block.count("\n", 0, fault.start())
                raise ValueError(
                    f"{path} is not UTF-8 text: line {line} holds the byte 0x{ord(fault[0]) & 0xFF:02x}; "
                    "if it is text in another encoding, save it as UTF-8"
                )
            line += block.count("\n")
            blank = blank and block.isspace()
            text = unicodedata.normalize("NFC", rest + block)
            gap = _LAST_GAP.match(text)
            cut = gap.end() if gap else -1  # the last letter waits, since its accent may follow
            yield text[:cut]
            rest = text[cut:]
    if blank:
        raise ValueError(f"{path} is empty")
    yield rest


def _readable(files: Sequence[Path], notes: list[str]) -> list[Path]:
    kept, faults = [], []
    for file in files:
        try:
            for _ in pieces(file):
                pass
            kept.append(file)
        except (ValueError, OSError) as error:
            faults.append(error)
    if faults:
        notes.append(f"Skipped {len(faults):,} unreadable: {some(faults)}.")
    return kept


def _tokenise(files: Sequence[Path], tokenizer: Tokenizer, version: int) -> Span:
    key = hashlib.sha256(repr((version, tokenizer.name, [*map(file_digest, files)])).encode())

    def text_of(path: Path, joined: bool) -> Iterator[str]:
        for piece in pieces(path):
            yield piece
        if joined and tokenizer.end is None and not piece.endswith("\n"):
            yield "\n"

    def write(target: BinaryIO) -> None:
        encode = tokenizer.encode_apart if version == 1 else tokenizer.encode_whole
        for index, path in enumerate(files):
            joined = index + 1 < len(files)
            try:
                target.writelines(ids.tobytes() for ids in encode(text_of(path, joined)))
            except ValueError as error:
                raise ValueError(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from error
            if joined and tokenizer.end is not None:
                target.write(np.array(tokenizer.end, tokenizer.dtype).tobytes())

    stored = cached(key.hexdigest(), write)
    count = stored.stat().st_size // tokenizer.dtype.itemsize
    return Span(some(files, 1), MappedArray(stored, 0, (count,), tokenizer.dtype), 0, count)


def _bin(path: Path, tokenizer: Tokenizer) -> Span:
    dtype = np.dtype("<u2" if tokenizer.vocab <= 2**16 else "<u4")
    count, extra = divmod(path.stat().st_size, dtype.itemsize)
    if extra:
        raise ValueError(
            f"{path} is truncated or not a token file: "
            f"its {path.stat().st_size:,} bytes are not a whole number of {dtype.name} ids"
        )
    if not count:
        raise ValueError(f"{path} is empty")
    span = Span(str(path), MappedArray(path, 0, (count,), dtype), 0, count)
    first = span.array.rows(0, min(count, 4096))
    if count >= 64 and (first[1::2] == 0).mean() > 0.9 > (first[::2] == 0).mean():
        raise ValueError(
            f"{path} seems to hold ids wider than the {dtype.name} that a vocabulary of {tokenizer.vocab:,} takes: "
            f"every other one is 0; save it as {dtype.name}, or give its --tokenizer"
        )
    for start in range(0, min(count, _SCANNED_IDS), 2**19):
        span.read(start, min(count, start + 2**19), tokenizer.vocab)
    return span
