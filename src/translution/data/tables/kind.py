"""Texts with a label each, for a text encoder."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from translution.data.decoding import as_read, inner_ending
from translution.data.files import Reading
from translution.data.kind import Batch, Graph, moved
from translution.data.labelled import Input, Labelled, LabelledSplit
from translution.data.points import padded
from translution.data.tables.delimited import read_lines
from translution.data.tables.sheets import is_table, read_unlabelled
from translution.data.tables.source import TABLES, Texts
from translution.data.text.bpe import learn, sample_size, vocab_wanted
from translution.data.text.corpus import is_text
from translution.data.text.tokenizers import Bytes, tokenizer_in
from translution.data.text.tokens import CONTEXT, PADDING, TokenKind

LONGEST_CONTEXT = 2048  # by default
_SPACES = str.maketrans(dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{FIGURE SPACE}", " "))


@dataclass(frozen=True, kw_only=True)
class LabelledTexts(TokenKind, Labelled):
    """The model keeps a row for the mask, so that pre-trained weights fit."""

    name, holds, noun = "labelled", "labelled texts", "texts"
    family, readers = "encoder", (TABLES,)

    plain_spaces: bool = True  # whether a no-break space is read as a space
    calibrated: bool = True

    @classmethod
    def takes(cls, source: Any) -> bool:
        return isinstance(source, Texts)

    @classmethod
    def fit(cls, splits: Mapping[str, Any], reading: Reading, earlier: Self | None) -> Self:
        train, tokenizer = splits["train"], tokenizer_in(reading)
        learned = vocab_wanted(reading, cls.family, sum(map(len, train.source.texts)))
        if learned and tokenizer is None:
            tokenizer = learn(_sample(train, sample_size(learned)), learned, spaced=True)
        kind = cls(
            **cls.common(train, reading),
            tokenizer=tokenizer or Bytes(),
            learned=learned,
            context=reading.get("context", CONTEXT),
            plain_spaces=earlier.plain_spaces if earlier else True,
        )
        if reading.options.context or earlier or reading.get("fixed_size"):
            return kind
        longest = max(max(kind.lengths(split)) for split in splits.values())
        return replace(kind, context=max(kind.context, min(LONGEST_CONTEXT, 32 * math.ceil(longest / 32))))

    @property
    def calibrates(self) -> bool:
        return self.calibrated

    def model_options(self) -> dict[str, Any]:
        return {"context": self.context, "vocab": self.tokenizer.vocab + 1, "classes": len(self.task.outputs)}

    def input_summary(self) -> str:
        return f"texts of up to {self.length}"

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self.tokenizer.encode_each([text.translate(_SPACES) for text in texts] if self.plain_spaces else texts)

    def lengths(self, split: LabelledSplit) -> Iterator[int]:
        for start in range(0, len(split), 1024):
            yield from map(len, self.encode([*map(split.source.read, split.members[start : start + 1024])]))

    def check(self, split: LabelledSplit, notes: list[str]) -> None:
        if cut := sum(length > self.context for length in self.lengths(split)):
            notes.append(f"Cut {cut:,} of {split.size()} in {split.name} to {self.length}; --context raises that.")

    def prepare(self, name: str, raw: str) -> np.ndarray:
        return self.encode([raw])[0]

    def batch(self, split: LabelledSplit, rows: np.ndarray) -> Tensor:
        return self.collate(self.encode([*map(split.source.read, split.members[rows].tolist())]))

    def collate(self, examples: Sequence[np.ndarray]) -> Tensor:
        """(texts, the longest's tokens), with `PADDING` on the right."""
        return padded(
            [ids[: self.context].astype(np.int64) if len(ids) else np.array([PADDING]) for ids in examples], PADDING
        )

    def outputs(self, module: nn.Module, inputs: Any, targets: Tensor, device: torch.device) -> Batch:
        return module(moved(inputs, device), **self.mask(inputs, device)), moved(targets, device)

    def is_input(self, name: str) -> bool:
        return is_text(name) or is_table(name)

    def is_path(self, value: str) -> bool:
        return False  # or a server's visitor could have it read its files

    def inputs_in(self, file: Path, reading: Reading) -> Iterator[Input | Exception]:
        """The rows of a table, or else the lines of a text file."""
        if not file.exists():
            raise FileNotFoundError(
                f"{file} does not exist; to classify a text itself, put --text before it, or in Python put it in a list"
            )
        if is_table(file.name, any_json=True) or reading.options.tabular or inner_ending(file) == self.table.ending:
            rows = read_unlabelled(file, reading, pictures=False)
        else:
            rows = [(line, text.strip()) for line, text in enumerate(read_lines(file, reading), 1) if text.strip()]
        for line, text in rows:
            source = {"file": str(file), "line": line, "text": text}
            yield (source, self.prepare("", text)) if text else ValueError(f"{file}, line {line}: the row has no text")

    def inputs_of(self, name: str, value: Any) -> Iterator[Input]:
        if not isinstance(value, str) or not (text := as_read(value).strip()):
            raise ValueError(
                f"{name} is {'empty' if isinstance(value, str) else type(value).__name__}, expected a text"
            )
        yield {"text": text}, self.prepare(name, text)

    def answer(self, example: np.ndarray, outputs: Tensor, top: int) -> dict[str, Any]:
        return super().answer(example, outputs, top) | ({"truncated": True} if len(example) > self.context else {})

    def graph(self) -> Graph:
        ids = torch.randint(self.tokenizer.vocab, (5, self.context))
        ids[1, 1 + self.context // 2 :] = PADDING
        return Graph("ids", f"(batch, context) token ids, padded at the end with {PADDING}", ids, self.metadata)


def _sample(split: LabelledSplit, size: int) -> list[str]:
    """Texts of about `size` characters in all, as far as a model reads them."""
    texts = []
    for index in split.sample(len(split)):
        texts.append(split.source.read(index)[: 4 * LONGEST_CONTEXT].translate(_SPACES))
        if (size := size - len(texts[-1])) <= 0:
            break
    return texts
