"""Parts of a corpus, read as one sequence and served in windows."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from translution.data.cut import Cut, Units
from translution.data.kind import Batch, Split
from translution.data.text.chunks import Chunks, chunks_of, grain_for
from translution.data.text.corpus import Corpus
from translution.tasks.base import IGNORED


class TextSplit(Split):
    """Example `i` predicts the `context` tokens after token `i * context`."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.name = corpus, corpus.names[0]
        self._chunks: Chunks | None = None
        self._take(np.array([[0, corpus.ends[-1]]]))
        self._require(2, "one prediction takes 2")

    def _take(self, ranges: np.ndarray) -> None:
        self.ranges, self._starts = ranges, np.append(0, np.diff(ranges).cumsum())
        self.tokens = int(self._starts[-1])

    def _require(self, tokens: int, reason: str) -> None:
        if self.tokens < tokens:
            raise ValueError(f"{self.name} is too short: it has {self.size()} in a split, and {reason}")

    def __len__(self) -> int:
        return -(-(self.tokens - 1) // self.kind.context)

    def size(self) -> str:
        return f"{self.tokens:,} {self.corpus.tokenizer.unit}s"

    def spans(self) -> Iterator[tuple[int, int, int]]:
        return (span for start, stop in self.ranges.tolist() for span in self.corpus.spans(start, stop))

    def digest(self) -> str:
        parts = [(self.corpus.digests[index], start, stop) for index, start, stop in self.spans()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def grain(self) -> int:
        return grain_for(self.tokens)

    def units(self, cut: Cut) -> Units:
        self._chunks = self._chunks or chunks_of(self.corpus, cut)
        return Units(self._chunks.keys, self._chunks.draws, np.zeros(len(self._chunks.keys), np.int64))

    def select(self, kept: np.ndarray) -> Self:
        assert self._chunks is not None
        part = self.between(self._chunks.bounds[kept])
        part._chunks = Chunks._make(values[kept] for values in self._chunks)
        return part

    def between(self, bounds: np.ndarray) -> Self:
        """The split of these starts and stops in the corpus. Those that touch are joined."""
        part, apart = copy.copy(self), bounds[1:, 0] != bounds[:-1, 1]
        part._take(np.stack([bounds[np.append(True, apart), 0], bounds[np.append(apart, True), 1]], 1))
        return part

    def prepared(self, kind: Any, notes: list[str]) -> Self:
        self._require(2, "one prediction takes 2")
        part = copy.copy(self)
        part.kind = kind
        return part

    def examples(self, indices: Sequence[int]) -> Batch:
        """Inputs and targets, both (examples, context). The last window is padded, with targets of `IGNORED`."""
        return self.windows(range(len(self))[index] * self.kind.context for index in indices)

    def windows(self, starts: Iterable[int]) -> Batch:
        starts = list(starts)
        ids = np.full((len(starts), self.kind.context + 1), IGNORED, np.int64)
        for row, start in zip(ids, starts, strict=True):
            index, filled = self._starts.searchsorted(start, "right") - 1, 0
            while filled < len(row) and index < len(self.ranges):
                first = self.ranges[index, 0] + start + filled - self._starts[index]
                found = self.corpus.read(first, min(self.ranges[index, 1], first + len(row) - filled))
                row[filled : filled + len(found)] = found
                index, filled = index + 1, filled + len(found)
        return self.kind.pairs(ids, starts)

    def metrics(self, loss: float, count: int, observed: Tensor, indices: Sequence[int]) -> dict[str, Any]:
        return self.kind.task.metrics(loss, count)

    def baseline(self) -> float | None:
        """The perplexity of the tokens' own frequencies, in a sample of the windows."""
        tokens = self.examples(np.linspace(0, len(self) - 1, min(len(self), 1000)).round().astype(int).tolist())[1]
        counts = tokens[tokens >= 0].unique(return_counts=True)[1].double()
        return (counts / counts.sum()).log().neg().dot(counts / counts.sum()).exp().item()
