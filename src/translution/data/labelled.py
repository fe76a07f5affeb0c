"""Texts with a label each, as examples for a text encoder."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from translution.data.description import LabelledDescription, TokenDescription
from translution.data.split import LabelledSplit
from translution.data.tables import Table
from translution.data.text import PADDING

_TEXTS_AT_ONCE = 1024


def encode_texts(texts: Sequence[str], description: TokenDescription) -> tuple[list[np.ndarray], int]:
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


class TableSplit(LabelledSplit):
    description: LabelledDescription

    def __init__(self, table: Table, description: LabelledDescription, notes: list[str]) -> None:
        super().__init__(table.labels, description)
        self.texts, cut = encode_texts(table.inputs, description)
        if cut:
            length = f"{description.context:,} {description.tokenizer.unit}s"
            notes.append(f"Cut {cut:,} of the {len(self):,} texts in {self.name} to the --context of {length}.")
        contents = hashlib.sha256(table.labels.digest())
        for text in table.inputs:
            contents.update(text.encode() + b"\xff")
        self._contents = contents.digest()

    def size(self) -> str:
        return f"{len(self):,} texts"

    def digest(self) -> str:
        """Version 1 hashes the classes' places, and the tokens within the context."""
        if self.description.version > 1:
            return hashlib.sha256(self._contents + self.members.astype("<i8").tobytes()).hexdigest()[:16]
        texts = [self.texts[member] for member in self.members]
        digest = hashlib.sha256(np.array([self.targets, [*map(len, texts)]], "<i8").tobytes())
        for text in texts:
            digest.update(text.tobytes())
        return digest.hexdigest()[:16]

    def inputs(self, rows: np.ndarray) -> Tensor:
        return padded([self.texts[member] for member in self.members[rows]])
