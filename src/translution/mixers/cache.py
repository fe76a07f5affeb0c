"""What one causal layer remembers of earlier tokens while decoding."""

import torch
from torch import Tensor

Features = dict[str, Tensor]  # per-token tensors by name, with the tokens on the last axis but one


class Cache:
    """Holds the features of tokens `start` to `seen`, with room to append without copying them."""

    def __init__(self) -> None:
        self.start = self.seen = 0
        self._origin = 0  # the token at the front of the buffers
        self._buffers: Features = {}
        self._recent: Tensor | None = None

    def after_recent(self, x: Tensor, keep: int) -> Tensor:
        """For a convolution: (batch, tokens, width) `x`, after the last `keep` tokens that earlier calls gave."""
        if self._recent is not None:
            _check_batch(self._recent, x)
            x = torch.cat([self._recent, x], 1)
        self._recent = x[:, max(x.shape[1] - keep, 0) :]
        return x

    def extend(self, new: Features, keep: int | None) -> Features:
        """Returns the held features followed by the new ones. Afterwards it holds the last `keep`, or all."""
        first = next(iter(new.values()))
        held, count = self.seen - self.start, first.shape[-2]
        buffer = next(iter(self._buffers.values()), None)
        if buffer is not None:
            _check_batch(buffer, first)
        # Autograd keeps what earlier calls returned, so with gradients every call takes new buffers.
        if buffer is None or self.seen + count - self._origin > buffer.shape[-2] or torch.is_grad_enabled():
            old = self._view(self.start, self.seen)
            self._buffers = {n: x.new_empty(*x.shape[:-2], 2 * held + count, x.shape[-1]) for n, x in new.items()}
            self._origin = self.start
            self._write(old, self.start)
        self._write(new, self.seen)
        self.seen += count
        features = self._view(self.start, self.seen)
        if keep is not None:
            self.start = max(self.start, self.seen - keep)
        return features

    def _view(self, start: int, stop: int) -> Features:
        return {name: x.narrow(-2, start - self._origin, stop - start) for name, x in self._buffers.items()}

    def _write(self, features: Features, start: int) -> None:
        for name, x in features.items():
            self._buffers[name].narrow(-2, start - self._origin, x.shape[-2]).copy_(x)


def _check_batch(held: Tensor, new: Tensor) -> None:
    if held.shape[0] != new.shape[0]:
        raise ValueError(f"the cache holds a batch of {len(held)}, got {len(new)}")
