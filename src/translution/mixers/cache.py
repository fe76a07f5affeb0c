"""What one causal layer remembers of earlier tokens while decoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Cache:
    """Holds the features of tokens `start` to `seen`, with room to append without copying them."""

    def __init__(self) -> None:
        self.start = self.seen = 0
        self._origin = 0  # the token at the front of the buffers
        self._buffers: list[Tensor] = []
        self._recent: dict[str, Tensor] = {}

    def after_recent(self, name: str, x: Tensor, keep: int) -> Tensor:
        """For a convolution: (batch, tokens, width) `x`, after the last `keep` tokens that were given as `name`."""
        if name in self._recent:
            _check_batch(self._recent[name], x)
            x = torch.cat([self._recent[name], x], 1)
        else:
            x = x.clone()  # it may be the caller's, to overwrite with the next token
        kept = min(keep, x.shape[1])
        self._recent[name] = x.narrow(1, x.shape[1] - kept, kept)
        return x

    def extend(self, features: Sequence[Tensor | None], keep: int | None) -> list[Any]:
        """Each of `features`, which have the tokens on the last axis but one, after its held tokens. None stays None.

        Afterwards the cache holds the last `keep` tokens, or all. A tensor that is given twice is held once.
        """
        new: list[Tensor] = []
        for x in features:
            if x is not None and not any([x is other for other in new]):  # noqa: C419
                new.append(x)
        held, count = self.seen - self.start, new[0].shape[-2]
        if self._buffers:
            _check_batch(self._buffers[0], new[0])
        # Autograd keeps what earlier calls returned, so with gradients every call takes new buffers.
        if (
            not self._buffers
            or self.seen + count - self._origin > self._buffers[0].shape[-2]
            or torch.is_grad_enabled()
        ):
            old = self._view(self.start, self.seen)
            self._buffers = [x.new_empty(*x.shape[:-2], 2 * held + count, x.shape[-1]) for x in new]
            self._origin = self.start
            self._write(old, self.start)
        self._write(new, self.seen)
        self.seen += count
        pairs = [*zip(new, self._view(self.start, self.seen), strict=True)]
        if keep is not None:
            self.start = max(self.start, self.seen - keep)
        return [None if x is None else next(view for given, view in pairs if given is x) for x in features]

    def _view(self, start: int, stop: int) -> list[Tensor]:
        return [x.narrow(-2, start - self._origin, stop - start) for x in self._buffers]

    def _write(self, features: list[Tensor], start: int) -> None:
        for buffer, x in zip(self._buffers, features, strict=False):
            buffer.narrow(-2, start - self._origin, x.shape[-2]).copy_(x)


def _check_batch(held: Tensor, new: Tensor) -> None:
    if held.shape[0] != new.shape[0]:
        raise ValueError(f"the cache holds a batch of {len(held)}, got {len(new)}")
