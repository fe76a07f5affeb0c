"""Running text under a tokenizer that is learned from it.

The cut must come before the tokenizer, so it is made on bytes. Only what a run reads is tokenised, when it reads it.
"""

import codecs
import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from translution.data.kind import Batch
from translution.data.sampling import Sampler
from translution.data.text.bpe import Words
from translution.data.text.corpus import stored_corpus
from translution.data.text.tokenizers import END
from translution.data.text.windows import TextSplit

_BLOCK = 2**18  # bytes
_PASSAGE = 2**11  # bytes in a row, in a sample
_PROBE = 2**16  # bytes from which the number of tokens is estimated
_MARGIN = 4  # tokens at either end of a window's text, which may be cut from a word
_GOLDEN = (math.sqrt(5) - 1) / 2


class LearnedSplit(TextSplit):
    """Its corpus, ranges and `tokens` are of bytes, and its examples are of the learned tokens."""

    def __len__(self) -> int:
        return len(self._tokenised)

    def sample(self, size: int) -> list[str]:
        """Evenly spread passages of about `size` bytes in all, or all the text if that is no more."""
        return [self._text(start, start + _PASSAGE) for start in self._spread(size)]

    def _spread(self, size: int) -> range:
        return range(0, self.tokens, max(_PASSAGE, self.tokens * _PASSAGE // size))

    @property
    def trainable(self) -> int:
        return self._estimate

    @cached_property
    def _estimate(self) -> int:
        size = sum(min(_PASSAGE, self.tokens - start) for start in self._spread(_PROBE))
        return max(1, round(self.tokens / size * sum(map(len, self._words.encode_each(self.sample(_PROBE))))))

    def drawn(self, sampler: Sampler, step: int, rows: range) -> Batch:
        """An epoch reads the text once, in windows that shift from one epoch to the next. The text wraps around."""
        epochs = [(step * sampler.batch_size + row) // sampler.count for row in rows]
        places = np.add(sampler.indices(step, rows), np.multiply(epochs, _GOLDEN) % 1) / sampler.count
        starts, length = (places * self.tokens).astype(int).tolist(), self.kind.context + 1
        ids, waiting = np.empty((len(rows), length), np.int64), [*range(len(rows))]
        size = 16 + (length + 2 * _MARGIN) * self.tokens // self.trainable
        while waiting:
            size += size // 6
            found = self._words.encode_each([self._around(starts[row], size) for row in waiting])
            whole = {row: own for row, own in zip(waiting, found, strict=True) if len(own) >= length + 2 * _MARGIN}
            for row, own in whole.items():
                ids[row] = own[_MARGIN : _MARGIN + length]
            waiting = [row for row in waiting if row not in whole]
        return self.kind.pairs(ids, starts, self.kind.tokenizer.begins(ids))

    def examples(self, indices: Sequence[int]) -> Batch:
        return self._tokenised.examples(indices)

    def metrics(self, loss: float, count: int, observed: Tensor, indices: Sequence[int]) -> dict[str, Any]:
        return self._tokenised.metrics(loss, count, observed, indices)

    def prepared(self, kind: Any, notes: list[str]) -> Any:
        part = super().prepared(kind, notes)
        for name in ("_estimate", "_words", "_tokenised"):
            vars(part).pop(name, None)
        return part

    @cached_property
    def _words(self) -> Words:
        return Words(self.kind.tokenizer)

    @cached_property
    def _tokenised(self) -> TextSplit:
        def pieces(parts: list[tuple[int, int]]) -> Iterator[str]:
            blocks = (self.corpus.read(at, min(b, at + _BLOCK)) for a, b in parts for at in range(a, b, _BLOCK))
            return codecs.iterdecode((block.tobytes() for block in blocks), "utf-8", "ignore")

        documents = [self._words.encode_whole(pieces(parts)) for parts in self._documents(0, self.tokens)]
        key = hashlib.sha256(f"{self.digest()} {self.kind.tokenizer.name}".encode() + self.corpus.ends.tobytes())
        corpus = stored_corpus(self.name, key.hexdigest(), documents, self.kind.tokenizer)
        return TextSplit(corpus).prepared(self.kind, [])

    def _documents(self, start: int, stop: int) -> list[list[tuple[int, int]]]:
        """`places`, cut and grouped by document."""
        ends, parts = self.corpus.ends, []
        for first, last in self.places(start, stop):
            for index in range(ends.searchsorted(first, "right"), ends.searchsorted(last) + 1):
                parts.append((index, max(first, int(ends[index - 1]) if index else 0), min(last, int(ends[index]))))
        return [[part[1:] for part in own] for _, own in groupby(parts, lambda part: part[0])]

    def _text(self, start: int, stop: int) -> str:
        """Without a character that an edge cuts."""
        found = (b"".join(self.corpus.read(*part).tobytes() for part in own) for own in self._documents(start, stop))
        return END.encode().join(found).decode(errors="ignore")

    def _around(self, start: int, size: int) -> str:
        """The text of `size` bytes, which goes on from the split's end to its beginning as to another document."""
        return END.join(self._text(max(0, at), at + size) for at in range(start, -size, -self.tokens))
