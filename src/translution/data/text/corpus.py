"""Text files and nanoGPT's token files, as arrays of ids on disk."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from translution.checks import some
from translution.data.cache import cached, file_digest
from translution.data.decoding import inner_ending, pieces
from translution.data.files import Found, Reader, Reading, ending, listing
from translution.data.mapped import MappedArray
from translution.data.naming import UNSPLIT, split_of
from translution.data.tables.sheets import is_table
from translution.data.text.bpe import vocab_wanted
from translution.data.text.tokenizers import (
    GPT2,
    Bytes,
    Encoded,
    Tokenizer,
    character_tokenizer,
    open_tokenizer,
    tokenizer_in,
)

TEXT_ENDINGS = (".txt", ".text", ".md", ".rst", ".tokens", ".raw")

_SCANNED_IDS = 2**27  # of each .bin file; the rest are checked as they are read


@dataclass(frozen=True)
class Corpus:
    """One split's ids: its `arrays` in a row."""

    names: Sequence[str]  # of the user's file behind each array
    arrays: Sequence[MappedArray]
    ends: np.ndarray  # of the documents
    tokenizer: Tokenizer
    sizes: MappedArray | None = None  # the bytes of the text that each id stands for
    for_bpe: bool = False  # whether these are bytes that a learned tokenizer is still to encode

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.arrays)])

    @cached_property
    def digests(self) -> list[bytes]:
        return [array.digest() for array in self.arrays]

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The arrays that hold these ids, each with a start and a stop of its own."""
        for index in range(self.starts.searchsorted(start, "right") - 1, self.starts.searchsorted(stop)):
            first, last = self.starts[index : index + 2].tolist()
            yield index, max(start, first) - first, min(stop, last) - first

    def read(self, start: int, stop: int) -> np.ndarray:
        found = []
        for index, first, last in self.spans(start, stop):
            found.append(ids := self.arrays[index].rows(first, last))
            if ids.max() >= (vocab := self.tokenizer.vocab):
                place = int(np.argmax(ids >= vocab))
                raise ValueError(
                    f"{self.names[index]} holds the id {ids[place]} at position {first + place}, past the vocabulary "
                    f"of {vocab}; give the --tokenizer that wrote it"
                )
        return np.concatenate(found)

    def bytes_in(self, start: int, stop: int) -> int:
        """The size in UTF-8 of the text behind these ids. An end token that no text held has none."""
        if self.sizes is not None:
            return int(self.sizes.rows(start, stop).sum())
        ids, sizes = self.read(start, stop), self.tokenizer.sizes
        return 0 if sizes is None else int(sizes[ids[ids != self.tokenizer.end]].sum())

    def begins(self, start: int, stop: int) -> np.ndarray:
        """The places among these ids at which a file begins, unless the tokenizer has an end token to mark them."""
        ends = self.ends[: -1 if self.tokenizer.end is None else 0]
        return ends[ends.searchsorted(start) : ends.searchsorted(stop)] - start


def is_text(name: str) -> bool:
    return inner_ending(name) in TEXT_ENDINGS


def read_texts(path: Path, reading: Reading) -> dict[str, Corpus]:
    groups, learned, tokenizer = (
        {UNSPLIT: [path]},
        vocab_wanted(reading, reading.get("family", "gpt")),
        tokenizer_in(reading),
    )
    tokenizer = Bytes() if learned or tokenizer is None else tokenizer
    if path.is_dir():
        groups = reading.naming.group(path, reading.kept(path, is_text, "without a text file's ending"), reading.notes)
    elif is_table(path.name, any_json=True):
        reading.notes.append(f"Reading {path} as plain text, separators and labels included.")
    if reading.get("skip_bad"):
        groups = {split: kept for split, files in groups.items() if (kept := _readable(files, reading))}
    if not groups:
        raise ValueError(f"{path} has no readable text file ({', '.join(TEXT_ENDINGS)})")
    return {
        split: replace(_tokenised(files, tokenizer, reading), for_bpe=bool(learned)) for split, files in groups.items()
    }


def read_bins(path: Path, reading: Reading) -> dict[str, Corpus]:
    """The splits in a folder of .bin files. train.bin stands for its folder, any other file for itself."""
    folder, groups = path if path.is_dir() else path.parent, {UNSPLIT: [path]}
    if path.is_dir() or path.name.lower() == "train.bin":
        names = [name for name in listing(folder)[1] if ending(name) == ".bin"]
        groups = reading.naming.group(folder, names, reading.notes)
    if (tokenizer := tokenizer_in(reading)) is None:
        if reading.options.tokenizer:
            raise ValueError(
                f"{path} holds ids, from which no BPE can be learned; give the --tokenizer that wrote them"
            )
        if (file := folder / "tokenizer.json").is_file():
            tokenizer, origin = open_tokenizer(str(file)), str(file)
        elif (file := folder / "meta.pkl").is_file():
            tokenizer, origin = character_tokenizer(file), f"the characters in {file}"
        else:
            tokenizer, origin = open_tokenizer(GPT2), "GPT-2's tokenizer"
        reading.notes.append(f"Reading the ids in {path} with {origin}; --tokenizer names another.")
    return {split: _bins(files, tokenizer) for split, files in groups.items()}


def _readable(files: Sequence[Path], reading: Reading) -> list[Path]:
    kept, faults = [], []
    for file in files:
        try:
            for _ in pieces(file, reading):
                pass
            kept.append(file)
        except (ValueError, OSError) as error:
            faults.append(error)
    if faults:
        reading.notes.append(f"Skipped {len(faults):,} unreadable: {some(faults)}.")
    return kept


def _tokenised(files: Sequence[Path], tokenizer: Tokenizer, reading: Reading) -> Corpus:
    in_pieces, encodings = bool(reading.get("in_pieces")), (reading.options.encoding, reading.get("encoding"))
    key = hashlib.sha256(repr(("sized", in_pieces, encodings, tokenizer.name, [*map(file_digest, files)])).encode())
    key.update(repr(tokenizer.end).encode())
    encode = tokenizer.encode_apart if in_pieces else tokenizer.encode_whole

    def text_of(path: Path, joined: bool) -> Iterator[str]:
        for piece in pieces(path, reading):
            yield piece
        if joined and tokenizer.end is None and not piece.endswith("\n"):
            yield "\n"

    def document(path: Path, joined: bool) -> Iterator[Encoded]:
        try:
            yield from encode(text_of(path, joined))
        except ValueError as error:
            raise ValueError(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from error

    documents = [document(path, number < len(files)) for number, path in enumerate(files, 1)]
    return stored_corpus(some(files, 1), key.hexdigest(), documents, tokenizer)


def stored_corpus(name: str, key: str, documents: Sequence[Iterator[Encoded]], tokenizer: Tokenizer) -> Corpus:
    """The documents in a row, with any end token between them. They are read only if the cache lacks `key`."""
    width, size_type = tokenizer.dtype.itemsize, np.dtype("<u2")

    def write(target: BinaryIO) -> None:
        """The ids, their sizes if they come with any, and then where each document ends."""
        ends = []
        with tempfile.TemporaryFile(dir=Path(target.name).parent) as later:
            for number, document in enumerate(documents, 1):
                for ids, sizes in document:
                    target.write(ids.tobytes())
                    later.write(b"" if sizes is None else sizes.clip(0, 2**16 - 1).astype(size_type).tobytes())
                if number < len(documents) and tokenizer.end is not None:
                    target.write(np.array(tokenizer.end, tokenizer.dtype).tobytes())
                    later.write(bytes(size_type.itemsize * (sizes is not None)))
                ends.append(target.tell() // width)
            later.seek(0)
            shutil.copyfileobj(later, target)
        target.write(np.array(ends, "<i8").tobytes())

    stored = cached(key, write)
    ends = np.fromfile(stored, "<i8", offset=(filled := stored.stat().st_size - 8 * len(documents)))
    ids = MappedArray(stored, 0, (count := int(ends[-1]),), tokenizer.dtype)
    sizes = MappedArray(stored, count * width, (count,), size_type) if filled > count * width else None
    return Corpus([name], [ids], ends, tokenizer, sizes)


def _bins(files: Sequence[Path], tokenizer: Tokenizer) -> Corpus:
    dtype, arrays = np.dtype("<u2" if tokenizer.vocab <= 2**16 else "<u4"), []
    for path in files:
        count, extra = divmod(size := path.stat().st_size, dtype.itemsize)
        if extra or not count:
            cause = f"is truncated or not a token file: its {size:,} bytes are not a whole number of {dtype.name} ids"
            raise ValueError(f"{path} {cause if size else 'is empty'}")
        arrays.append(MappedArray(path, 0, (count,), dtype))
        first = arrays[-1].rows(0, 4096)
        if count >= 64 and (first[1::2] == 0).mean() > 0.9 > (first[::2] == 0).mean():
            raise ValueError(
                f"{path} seems to hold ids wider than the {dtype.name} that a vocabulary of {tokenizer.vocab:,} takes: "
                f"every other one is 0; save it as {dtype.name}, or give its --tokenizer"
            )
    corpus = Corpus([*map(str, files)], arrays, np.cumsum([*map(len, arrays)]), tokenizer)
    for first, last in zip(corpus.starts.tolist(), corpus.ends.tolist(), strict=False):
        for start in range(first, min(last, first + _SCANNED_IDS), 2**19):
            corpus.read(start, min(last, start + 2**19))
    return corpus


def _texts_weight(found: Found) -> float:
    """A lone file of any name may be text."""
    count = found.count(is_text) or found.path.is_file() / 2 * (ending(found.path) not in (".npz", ".bin", ".parquet"))
    return count * (
        1e4
        if found.reading.options.task == "language" and (count >= 1 or is_table(found.path.name, any_json=True))
        else 1
    )


def _bins_weight(found: Found) -> float:
    alone = found.path.is_file()
    return 1e5 * found.count(
        lambda name: ending(name) == ".bin" and "/" not in name and (alone or split_of(os.path.splitext(name)[0]))
    )


TEXTS, BINS = Reader(_texts_weight, read_texts, ("encoding",)), Reader(_bins_weight, read_bins)
