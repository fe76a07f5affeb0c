"""Parts of a corpus, read as one sequence and served in windows."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from translution.data.cut import Cut, Units
from translution.data.kind import Batch, Split
from translution.data.sampling import Sampler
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

    @property
    def trainable(self) -> int:
        return self.tokens

    @property
    def epoch(self) -> int:
        return max(1, -(-(self.trainable - 1) // self.kind.context))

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

    def drawn(self, sampler: Sampler, step: int, rows: range) -> Batch:
        """Some rows of a training batch. Windows start anywhere."""
        starts = sampler.for_batch(step).integers(self.tokens - self.kind.context, size=sampler.batch_size)
        return self.windows(starts[rows.start : rows.stop].tolist())

    def windows(self, starts: Iterable[int]) -> Batch:
        starts = list(starts)
        ids = np.full((len(starts), self.kind.context + 1), IGNORED, np.int64)
        begins = np.zeros(ids.shape, bool)
        for row, marks, start in zip(ids, begins, starts, strict=True):
            filled = 0
            for first, last in self.places(start, start + len(row)):
                row[filled : filled + last - first] = self.corpus.read(first, last)
                marks[filled + self.corpus.begins(first, last)] = True
                filled += last - first
        return self.kind.pairs(ids, starts, begins | self.corpus.tokenizer.begins(ids))

    def places(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The starts and stops in the corpus of the split's tokens from `start`, up to `stop` or its end."""
        stop = min(stop, self.tokens)
        for index in range(self._starts.searchsorted(start, "right") - 1, self._starts.searchsorted(stop)):
            (first, last), before = self.ranges[index].tolist(), int(self._starts[index])
            yield first + max(0, start - before), min(last, first + stop - before)

    def metrics(self, loss: float, count: int, observed: Tensor, indices: Sequence[int]) -> dict[str, Any]:
        task, context = self.kind.task, self.kind.context
        targets = (place for index in indices for place in self.places(index * context + 1, (index + 1) * context + 1))
        return task.metrics(loss, count, sum(self.corpus.bytes_in(*place) for place in targets) if task.spells else 0)

    def baseline(self) -> float | None:
        """The perplexity of the tokens' own frequencies, in a sample of the windows."""
        tokens = self.examples(np.linspace(0, len(self) - 1, min(len(self), 1000)).round().astype(int).tolist())[1]
        counts = tokens[tokens >= 0].unique(return_counts=True)[1].double()
        return (counts / counts.sum()).log().neg().dot(counts / counts.sum()).exp().item()
