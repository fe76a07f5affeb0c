"""Texts with a label each, from CSV or TSV files, as examples for a text encoder."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from translution.data.classes import class_ids, held_out, require_two
from translution.data.columns import NoLabelsError, label_key, label_spelling, read_columns
from translution.data.corpus import by_split
from translution.data.delimited import TABLE_ENDINGS
from translution.data.description import Cut, LabelledDescription, TextDescription
from translution.data.files import UNSPLIT, ending, some, walk
from translution.data.options import TableOptions
from translution.data.text import PADDING

_TEXTS_AT_ONCE = 1024


class Table(NamedTuple):
    name: str
    texts: list[str]
    labels: list[str]


def read_tables(
    path: Path, options: TableOptions, classes: Collection[str], skip_bad: bool, notes: list[str]
) -> dict[str, Table]:
    """The splits in a file or a folder of them. The training split's labels help to read the others."""
    groups = {UNSPLIT: [path]}
    if path.is_dir():
        groups = by_split(path, [name for name in walk(path) if ending(name) in TABLE_ENDINGS], notes)
    tables = {}
    for split, files in sorted(groups.items(), key=lambda item: item[0] != "train"):
        try:
            pairs = [pair for file in files for pair in _pairs(file, options, classes, skip_bad, notes)]
        except NoLabelsError:
            if split != "test" or len(groups) == 1:
                raise
            notes.append(f"Ignored {some(files)}, which has no labels.")
            continue
        tables[split] = Table(some(files, 1), [text for text, _ in pairs], [label for _, label in pairs])
        classes = classes or set(tables[split].labels)
    return tables


def _pairs(
    path: Path, options: TableOptions, classes: Collection[str], skip_bad: bool, notes: list[str]
) -> list[list[str]]:
    rows = read_columns(path, options, classes, notes)
    for row in rows:
        row.cells[1] = label_spelling(row.cells[1])
    if not any(row.cells[1] for row in rows):
        raise NoLabelsError(f"{path} has no labels: their column is empty")
    if bad := [row for row in rows if not all(row.cells)]:
        if not skip_bad or len(bad) == len(rows):
            missing = "label" if bad[0].cells[0] else "text"
            raise ValueError(f"{path}, line {bad[0].line}: the row has no {missing}; --skip-bad leaves such rows out")
        notes.append(
            f"Skipped {len(bad):,} rows of {path} that lack a text or a label: lines {some([r.line for r in bad])}."
        )
    return [row.cells for row in rows if all(row.cells)]


def classes_of(table: Table, notes: list[str]) -> tuple[str, ...]:
    """Each label once, as it is most often spelled; numbers in the order of their values."""
    spellings: dict[str, list[str]] = {}
    for label, _ in Counter(table.labels).most_common():
        spellings.setdefault(label_key(label), []).append(label)
    if merged := [" and ".join(map(repr, labels)) for labels in spellings.values() if len(labels) > 1]:
        notes.append(f"Labels that differ only in letter case count as one: {some(merged)}.")
    if lone := [repr(spellings[key][0]) for key, count in Counter(map(label_key, table.labels)).items() if count == 1]:
        notes.append(f"Only one text has the label {some(lone)}; check for a slip, or a row of totals.")
    order = sorted(spellings, key=lambda key: (len(key) if key.isdecimal() else np.inf, key))
    classes = tuple(spellings[key][0] for key in order)
    require_two(table.name, classes)
    return classes


def encode_texts(texts: Sequence[str], description: TextDescription) -> tuple[list[np.ndarray], int]:
    """Each text's ids, up to the context, and how many texts were longer."""
    encoded, cut = [], 0
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        for ids in description.tokenizer.encode_each(texts[start : start + _TEXTS_AT_ONCE]):
            encoded.append(ids[: description.context].copy())
            cut += len(ids) > description.context
    return encoded, cut


def padded(texts: Sequence[np.ndarray]) -> Tensor:
    """(texts, the longest's tokens), with `PADDING` on the right."""
    ids = np.full((len(texts), max(1, *map(len, texts))), PADDING, np.int64)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = text
    return torch.from_numpy(ids)


class LabelledSplit:
    def __init__(
        self, name: str, texts: list[np.ndarray], labels: np.ndarray, description: LabelledDescription
    ) -> None:
        self.name, self.texts, self.labels, self.description = name, texts, labels, description

    @staticmethod
    def of(table: Table, description: LabelledDescription, notes: list[str]) -> "LabelledSplit":
        spelled = {label_key(label): label for label in description.classes}
        found = {label: spelled.get(label_key(label), label) for label in table.labels}
        ids = dict(zip(found, class_ids(table.name, list(found.values()), description.classes), strict=True))
        texts, cut = encode_texts(table.texts, description)
        if cut:
            length = f"{description.context:,} {description.tokenizer.unit}s"
            notes.append(f"Cut {cut:,} of the {len(texts):,} texts in {table.name} to the --context of {length}.")
        return LabelledSplit(table.name, texts, np.array([ids[label] for label in table.labels], np.int64), description)

    def __len__(self) -> int:
        return len(self.texts)

    def size(self) -> str:
        return f"{len(self):,} texts"

    def digest(self) -> str:
        digest = hashlib.sha256(np.array([self.labels, [*map(len, self.texts)]], "<i8").tobytes())
        for text in self.texts:
            digest.update(text.tobytes())
        return digest.hexdigest()[:16]

    def examples(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        return padded([self.texts[index] for index in indices]), torch.from_numpy(self.labels[list(indices)])

    def cut(self, cut: Cut) -> tuple["LabelledSplit", "LabelledSplit"]:
        chosen = held_out(self.name, self.labels, cut)
        train, val = (
            LabelledSplit(self.name, [self.texts[i] for i in np.flatnonzero(part)], self.labels[part], self.description)
            for part in (~chosen, chosen)
        )
        return train, val
