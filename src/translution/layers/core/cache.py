"""What one causal layer remembers of earlier tokens while decoding."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor


class Cache:
    """Holds the features of tokens `start` to `seen`, with room to append without copying them."""

    def __init__(self) -> None:
        self.start = self.seen = 0
        self._origin = 0  # the token at the front of the buffers
        self._buffers: list[Tensor] = []
        self._recent: dict[Hashable, Tensor] = {}  # the last inputs of the layer's window sums

    def extend(self, features: Sequence[Tensor | None], keep: int | None) -> list[Any]:
        """Each of `features`, which have the tokens on the last axis but one, after its held tokens. None stays None.

        Afterwards the cache holds the last `keep` tokens, or all. A tensor that comes twice in a row is held once.
        """
        new: list[Tensor] = []
        places = []  # of each feature among the new
        for x in features:
            if x is not None and not (new and x is new[-1]):
                new.append(x)
            places.append(None if x is None else len(new) - 1)
        held, count = self.seen - self.start, new[0].shape[-2]
        full = not self._buffers or self.seen + count - self._origin > _same_batch(self._buffers[0], new[0]).shape[-2]
        if full or torch.is_grad_enabled():  # autograd keeps what earlier calls returned
            old = self._view(self.start, self.seen)
            self._buffers = [x.new_empty(*x.shape[:-2], 2 * held + count, x.shape[-1]) for x in new]
            self._origin = self.start
            self._write(old, self.start)
        self._write(new, self.seen)
        self.seen += count
        views = self._view(self.start, self.seen)
        self.start = self.start if keep is None else max(self.start, self.seen - keep)
        return [None if place is None else views[place] for place in places]

    def recent(self, name: Hashable, x: Tensor, count: int) -> Tensor:
        """The (batch, tokens, width) `x` after the last `count` tokens that came under this name."""
        old = _same_batch(self._recent.get(name, x), x)
        self._recent[name] = x = torch.cat([old.narrow(1, old.shape[1] - count, count), x], 1)
        return x

    def reserve(self, layout: list[tuple[int, ...]], keep: int | None) -> tuple[list[Tensor], int] | None:
        """Counts in one token, which a kernel will write. Returns the buffers and where their first held token lies.

        It does nothing if they are full, or are not float32 on the CPU with these shapes, tokens aside.
        """
        buffers, first = self._buffers, self.start - self._origin
        if [(*x.shape[:-2], x.shape[-1]) for x in buffers if x.is_cpu and x.dtype == torch.float32] != layout:
            return None
        if self.seen - self._origin >= buffers[0].shape[-2]:
            return None
        self.seen += 1
        self.start = self.start if keep is None else max(self.start, self.seen - keep)
        return buffers, first

    def select(self, rows: Tensor) -> None:
        """Makes these rows of the batch the new batch, as beam search needs."""
        self._buffers = [x.index_select(0, rows) for x in self._buffers]
        self._recent = {name: x.index_select(0, rows) for name, x in self._recent.items()}

    def _view(self, start: int, stop: int) -> list[Tensor]:
        return [x.narrow(-2, start - self._origin, stop - start) for x in self._buffers]

    def _write(self, features: list[Tensor], start: int) -> None:
        for buffer, x in zip(self._buffers, features, strict=False):
            buffer.narrow(-2, start - self._origin, x.shape[-2]).copy_(x)


def _same_batch(held: Tensor, new: Tensor) -> Tensor:
    if held.shape[0] != new.shape[0]:
        raise ValueError(f"the cache holds a batch of {len(held)}, got {len(new)}")
    return held
