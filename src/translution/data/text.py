"""A run of token ids as windows for a language model, or with masked spans for an encoder."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from translution.data.description import Cut, MaskedDescription, TextDescription
from translution.data.mapped import MappedArray
from translution.tasks.base import IGNORED

PADDING = -1  # in an encoder's input
MASKED_SHARE, MEAN_SPAN = 0.15, 3  # as in T5


@dataclass(frozen=True)
class Span:
    """`array[start:stop]`, with the name of the user's file."""

    name: str
    array: MappedArray
    start: int
    stop: int

    def read(self, start: int, stop: int, vocab: int) -> np.ndarray:
        ids = self.array.rows(start, stop)
        if ids.max() >= vocab:
            place = int(np.argmax(ids >= vocab))
            raise ValueError(
                f"{self.name} holds the id {ids[place]} at position {start + place}, past the vocabulary of "
                f"{vocab}; give the --tokenizer that wrote it"
            )
        return ids


class TextSplit:
    """Spans of ids, read as one sequence. Example `i` predicts the `context` tokens after token `i * context`."""

    def __init__(self, spans: Sequence[Span], description: TextDescription) -> None:
        self.spans, self.description = spans, description
        self.name = spans[0].name
        self.tokens = sum(span.stop - span.start for span in spans)
        if self.tokens < 2:
            raise ValueError(f"{self.name} is too short: it has {self.size()}, and one prediction takes 2")

    def __len__(self) -> int:
        return -(-(self.tokens - 1) // self.description.context)

    def size(self) -> str:
        return f"{self.tokens:,} {self.description.tokenizer.unit}s"

    def digest(self) -> str:
        parts = [(span.array.digest(self.description.version), span.start, span.stop) for span in self.spans]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def examples(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Inputs and targets, both (examples, context). The last window is padded, with targets of `IGNORED`."""
        return self.windows(range(len(self))[index] * self.description.context for index in indices)

    def windows(self, starts: Iterable[int]) -> tuple[Tensor, Tensor]:
        starts, context = list(starts), self.description.context
        ids = np.full((len(starts), context + 1), IGNORED, np.int64)
        for row, start in zip(ids, starts, strict=True):
            spans = self._between(start, start + context + 1)
            window = np.concatenate(
                [span.read(span.start, span.stop, self.description.tokenizer.vocab) for span in spans]
            )
            row[: len(window)] = window
        if isinstance(self.description, MaskedDescription):
            ids = ids[:, :-1]
            hidden = np.stack([masked_spans(row != IGNORED, start) for row, start in zip(ids, starts, strict=True)])
            inputs = np.where(hidden, self.description.tokenizer.vocab, ids.clip(PADDING))
            return torch.from_numpy(inputs), torch.from_numpy(np.where(hidden, ids, IGNORED))
        return torch.from_numpy(ids[:, :-1].clip(0)), torch.from_numpy(ids[:, 1:].copy())

    def cut(self, cut: Cut) -> tuple["TextSplit", "TextSplit"]:
        """Training and validation parts. The latter is one passage, so that no window has near copies in the former."""
        held = max(2, round(self.tokens * cut.fraction))
        if self.tokens < held + 2:
            raise ValueError(f"{self.name} is too short to hold out a validation split: it has {self.size()}")
        start = int(np.random.RandomState(cut.seed).random_sample() * (self.tokens - held + 1))
        rest = self._between(0, start) + self._between(start + held, self.tokens)
        return TextSplit(rest, self.description), TextSplit(self._between(start, start + held), self.description)

    def _between(self, start: int, stop: int) -> list[Span]:
        found = []
        for span in self.spans:
            first, last = max(span.start, span.start + start), min(span.stop, span.start + stop)
            if first < last:
                found.append(replace(span, start=first, stop=last))
            start, stop = start - (span.stop - span.start), stop - (span.stop - span.start)
        return found


def masked_spans(present: np.ndarray, seed: int) -> np.ndarray:
    """Which of a window's tokens to hide: `MASKED_SHARE` of them, in spans that do not touch."""
    random, tokens = np.random.RandomState(seed % 2**32), int(present.sum())
    count = max(1, round(MASKED_SHARE * tokens))
    spans = max(1, round(count / MEAN_SPAN))
    breaks = np.sort(random.permutation(count - 1)[: spans - 1] + 1)  # where, among the hidden, a new span begins
    shown_before = np.sort(random.permutation(tokens - count + 1)[:spans])
    hidden = np.zeros(len(present), bool)
    hidden[np.arange(count) + shown_before[np.searchsorted(breaks, np.arange(count), "right")]] = True
    return hidden
