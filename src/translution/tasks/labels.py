"""Labels as a file holds them, and their readings as classes, as sets of classes or as numbers."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from translution.checks import some
from translution.tasks.numbers import read_numbers

MAX_CLASSES = 100_000
LIST = "[]"  # the separator of labels such as ['toxic', 'spam']

_MISSING = re.compile(r"nan|NaN|#N/A|#[A-Z/0]+[!?]")  # as pandas and spreadsheets write it
_ZERO_DECIMALS = re.compile(r"^([+-]?\d+)[.,](?!000$)0+$")  # 1,000 may be a thousand
_FULL_STOP = re.compile(r"(?<=\w)\.$")
_LISTED = re.compile(r""""([^"]*)"|'([^']*)'|([^\s,]+)""")


def spelling(label: str) -> str:
    """A label without stray spaces or a number's zero decimals. What marks a missing value gives nothing."""
    label = " ".join(label.split())
    return "" if _MISSING.fullmatch(label) else _ZERO_DECIMALS.sub(r"\1", label)


def label_key(label: str) -> str:
    """What spellings of one label have in common: `Positive` and `positive.`, or `1` and `1.0`."""
    return _FULL_STOP.sub("", spelling(unicodedata.normalize("NFKC", label)).casefold())


def is_list(word: str) -> bool:
    return word.startswith("[") and word.endswith("]")


def parts(word: str, separator: str | None) -> list[str]:
    """The classes that one label joins."""
    if is_list(word):
        found = ["".join(groups) for groups in _LISTED.findall(word[1:-1])]
    else:
        found = [word] if separator is None else word.split(separator)
    return [*filter(None, map(spelling, found))]


@dataclass(frozen=True)
class Labels:
    name: str  # of the file, for messages
    values: np.ndarray  # (examples, columns): numbers, or indices into `words`
    words: tuple[str, ...] | None = None
    columns: tuple[str, ...] = ()  # a table's names for them
    decimal: str | None = "point"  # the mark to assume where the numbers allow both
    task: str | None = None  # if the form of the files decides it

    @classmethod
    def of_cells(cls, name: str, rows: Sequence[Sequence[str]], columns: Sequence[str]) -> Self:
        index: dict[str, int] = {}
        values = np.array([[index.setdefault(cell, len(index)) for cell in row] for row in rows], np.int64)
        return cls(name, values, tuple(index), tuple(columns))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.columns or tuple(map(str, range(self.width)))

    def select(self, kept: np.ndarray) -> Self:
        """The labels of some examples, with only the words that they use."""
        if self.words is None:
            return replace(self, values=self.values[kept])
        used, values = np.unique(self.values[kept], return_inverse=True)
        return replace(self, values=values.reshape(-1, self.width), words=tuple(self.words[i] for i in used))

    def digest(self) -> bytes:
        values = self.values.astype(self.values.dtype.newbyteorder("<"))
        return hashlib.sha256(ascii((self.words, values.shape)).encode() + values.tobytes()).digest()

    def numbers(self) -> np.ndarray:
        """(examples, columns) in float64."""
        if self.words is None:
            values = self.values.astype(np.float64)
        else:
            values = read_numbers(self.name, self.words, self.decimal)[self.values]
        if not (finite := np.isfinite(values)).all():
            example = np.argwhere(~finite)[0, 0]
            raise ValueError(f"{self.name} has the label {values[~finite][0]} for example {example}, expected a number")
        return values

    def flags(self) -> np.ndarray | None:
        """(examples, columns) as booleans, if every label is 0 or 1."""
        if self.words is None:
            return self.values != 0 if ((self.values == 0) | (self.values == 1)).all() else None
        truth = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
        keys = [label_key(word).removesuffix(".000") for word in self.words]
        return np.array([truth[key] for key in keys])[self.values] if set(keys) <= truth.keys() else None

    def single(self) -> tuple[tuple[str, ...], np.ndarray]:
        """The classes that occur, and each example's place among them."""
        values = self.values[:, 0]
        if self.width > 1:
            if (flags := self.flags()) is None or (flags.sum(1) != 1).any():
                raise ValueError(f"{self.name} has {self.width} labels per example, expected one class or one-hot rows")
            found, ids = np.unique(flags.argmax(1), return_inverse=True)
            return tuple(self.column_names[column] for column in found), ids
        if self.words is not None:
            return self.words, values
        found, ids = np.unique(self.numbers() if values.dtype.kind == "f" else values, return_inverse=True)
        return tuple(str(int(value) if value == int(value) else value) for value in found), ids.ravel()

    def classes(self, counts: Counter[str], notes: list[str]) -> tuple[str, ...]:
        """The classes in `counts`. A table's are typed, so spellings are merged; numbers come in the order of value."""
        if len(counts) > MAX_CLASSES:
            raise ValueError(f"{self.name} has {len(counts):,} classes, past the limit of {MAX_CLASSES:,}")
        if not self.columns or self.width > 1:
            return tuple(counts)
        spellings: dict[str, list[str]] = {}
        for label, _ in counts.most_common():
            spellings.setdefault(label_key(label), []).append(label)
        if merged := [" and ".join(map(repr, labels)) for labels in spellings.values() if len(labels) > 1]:
            notes.append(f"Labels that differ only in letter case or a full stop count as one: {some(merged)}.")
        if lone := [repr(labels[0]) for labels in spellings.values() if sum(map(counts.__getitem__, labels)) == 1]:
            notes.append(f"Only one row has the label {some(lone)}; check for a slip, or a row of totals.")
        order = sorted(spellings, key=lambda key: (len(key) if key.isdecimal() else np.inf, key))
        return tuple(spellings[key][0] for key in order)

    def places(self, found: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
        """The place in `classes` of each class that was `found` here."""
        ids = {label: index for index, label in enumerate(classes)}
        keys = {label_key(label): index for label, index in ids.items()} if self.columns else {}
        places = {label: ids.get(label, keys.get(label_key(label), -1)) for label in found}
        if unknown := [repr(label) for label, place in places.items() if place < 0]:
            raise ValueError(
                f"{self.name} has the class {some(unknown)}, which the training data lacks (it has {some(classes, 10)})"
            )
        return places
