"""The window sum, written to be checked by eye. Tensors are (batch, tokens, channels).

    sums_i = Σ_δ x_{i−δ} ⊙ weight[δ]

With a gate the result is `gate ⊙ sums`, plus any `base`. Without one it is `x + sums`, cut along the channels into
parts, of which RoPE may turn the first two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.geometry.rules import Span
from translution.geometry.stencil import Stencil
from translution.ops import rope
from translution.ops.kernel import Maybe
from translution.ops.relative.definition import join_heads, split_heads

# From queries of (queries, 1) and their keys of (queries, offsets) to whether each pair takes part, for each example.
Sees = Callable[[Tensor, Tensor], Tensor]


class Window(NamedTuple):
    stencil: Stencil
    grid: tuple[int, ...]
    outputs: Span  # the tokens that get a result. `base` and `gate` cover these alone.
    widths: tuple[int, ...]  # of the result's parts
    head_dim: int = 0  # for RoPE, or 0 for none
    position: int = 0  # of the first token, for RoPE
    sees: Sees | None = None
    backend: str = "auto"
    documents: Tensor | None = None  # (batch, tokens), `numbered`, on one axis with no prefix. A sum stays within one.


def result_dtype(x: Tensor, base: Maybe, gate: Maybe) -> torch.dtype:
    return x.dtype if gate is None else gate.dtype if base is None else torch.promote_types(base.dtype, gate.dtype)


def sum_by_shifts(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    """The sums on the grid, from the grid's tokens."""
    stencil, (start, stop), first = window.stencil, window.outputs, window.stencil.prefix
    terms = _shifted(x, window)
    if window.documents is not None:
        own = window.documents[..., None]
        terms = [term.where(other == own, 0) for term, other in zip(terms, _shifted(own, window), strict=True)]
    if window.sees is not None:
        numbers = torch.arange(first + x.shape[1], device=x.device)[:, None]
        keys = torch.cat(_shifted(numbers[None, first:], window), -1).view(-1, len(stencil.offsets))
        seen = window.sees(numbers[start:stop], F.pad(keys, (0, 0, first, 0))[start:stop])
        seen = F.pad(seen, (0, 0, start, len(numbers) - stop))[..., first:, :].unflatten(-2, window.grid)
        terms = [term.where(takes_part, 0) for term, takes_part in zip(terms, seen.split(1, -1), strict=True)]
    return sum([term * row for term, row in zip(terms, weight, strict=True)], x.new_zeros(())).flatten(1, -2)


def _shifted(x: Tensor, window: Window) -> list[Tensor]:
    """For each offset δ, `x_{i−δ}` as (batch, *grid, channels)."""
    padded, found = on_padded_grid(x, window), []
    for offset in window.stencil.offsets:
        shifted = padded
        for axis, (step, behind, size) in enumerate(zip(offset, window.stencil.behind, window.grid, strict=True), 1):
            shifted = shifted.narrow(axis, behind - step, size)
        found.append(shifted)
    return found


def on_padded_grid(x: Tensor, window: Window) -> Tensor:
    sides = zip(window.stencil.behind[::-1], window.stencil.ahead[::-1], strict=True)
    return F.pad(x.unflatten(1, window.grid), (0, 0, *[side for pair in sides for side in pair]))


def window_sum(x: Tensor, weight: Maybe, base: Maybe, gate: Maybe, window: Window, add_up: Any = sum_by_shifts) -> Any:
    (start, stop), first = window.outputs, window.stencil.prefix
    sums: Any = None
    if weight is not None:
        x = x if gate is None else x.to(gate.dtype)
        sums = add_up(x[:, first:], weight.to(x.dtype), window)
        sums = (F.pad(sums, (0, 0, first, 0)) if first else sums)[:, start:stop]
    if gate is not None:
        return (gate * sums if base is None else base + gate * sums,)
    x = x if stop - start == x.shape[1] else x[:, start:stop]
    parts = (x if sums is None else x + sums).split_with_sizes(window.widths, 2)
    if not window.head_dim:
        return parts
    q, k = split_heads(parts[0], window.head_dim), split_heads(parts[1], window.head_dim)
    return *map(join_heads, rope.rotate(q, k, window.grid, first, window.position + start)), *parts[2:]
