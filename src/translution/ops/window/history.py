"""What a causal window remembers while decoding, and its kernel for one token at a time."""

import ctypes

import torch
from torch import Tensor

from translution.geometry import Neighbours
from translution.ops import library, native
from translution.ops.window import window_kernel


class History:
    """The last inputs of one window sum."""

    def __init__(self) -> None:
        self._tokens: Tensor | None = None
        self._step: _Step | None = None

    def before(self, x: Tensor, near: Neighbours) -> tuple[Tensor, Neighbours]:
        """The new tokens `x` after those that they reach, and `near` as it is for just these."""
        (seen,), (start, stop), reach = near.grid, near.outputs, near.stencil.behind[0]
        held = self._held(x, min(reach, seen - x.shape[1]))
        self._tokens = x = torch.cat([held.to(x.dtype), x], 1)
        self._step, first = None, seen - x.shape[1]
        pairs = None if near.pairs is None else near.pairs[..., first:]
        return x, Neighbours(near.stencil, (x.shape[1],), (start - first, stop - first), pairs)

    def step(
        self,
        x: Tensor,
        weight: Tensor | None,
        near: Neighbours,
        widths: tuple[int, ...],
        head_dim: int,
        *gating: Tensor,
    ) -> tuple[Tensor, ...]:
        """The native kernel for one new token. Without `gating`, the next step overwrites the results."""
        if self._step is None or not self._step.fits(x, weight):
            reach = near.stencil.behind[0]
            held = self._held(x, min(reach, near.grid[0] - 1))
            self._tokens = torch.cat([x.new_zeros(len(x), reach + 1 - held.shape[1], x.shape[2]), held.to(x.dtype)], 1)
            self._step = _Step(self._tokens, weight, near, widths, head_dim)
        return self._step.run(x, weight, near.grid[0], *gating)

    def _held(self, x: Tensor, count: int) -> Tensor:
        if self._tokens is None:
            return x[:, :0]
        if len(self._tokens) != len(x):
            raise ValueError(f"the cache holds a batch of {len(self._tokens)}, got {len(x)}")
        return self._tokens[:, self._tokens.shape[1] - count :]


class _Step:
    """A call that is set up once, as filling it in costs more than the arithmetic. The kernel moves `tokens` along."""

    def __init__(
        self, tokens: Tensor, weight: Tensor | None, near: Neighbours, widths: tuple[int, ...], head_dim: int
    ) -> None:
        batch, count, channels = tokens.shape
        self.form = (batch, 1, channels), tokens.dtype, None if weight is None else weight.shape
        self.results = tuple([tokens.new_empty(batch, 1, width) for width in widths])
        last = Neighbours(near.stencil, (count,), (count - 1, count))
        self.call, self.held = window_kernel.prepare(
            tokens, weight, None, last, widths, (head_dim, 0), {}, self.results
        )
        self.kernel = library.kernels().window

    def fits(self, x: Tensor, weight: Tensor | None) -> bool:
        return self.form == (x.shape, x.dtype, None if weight is None else weight.shape)

    def run(self, x: Tensor, weight: Tensor | None, seen: int, *gating: Tensor) -> tuple[Tensor, ...]:
        call, results, x = self.call, self.results, x.contiguous()
        call.newest, call.position = x.data_ptr(), seen - call.tokens
        if weight is not None:
            call.weight = (weight := weight.contiguous()).data_ptr()
        if gating:
            held = [part.contiguous() for part in gating]
            if not held[0].shape == held[1].shape == x.shape:
                raise ValueError(f"base and gate must have shape {tuple(x.shape)}, got {tuple(held[0].shape)}")
            results = (torch.empty_like(x),)
            call.base, call.gate, call.out[0] = ((part.data_ptr(), x.shape[2], 0) for part in (*held, *results))
        native.check(self.kernel(ctypes.byref(call), x.element_size()), x)
        return results
