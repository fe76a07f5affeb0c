"""One call of a softmax mixer, once checked: its inputs, its pairs, and the steps that every such layer takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from translution.geometry import Pairs
from translution.geometry.rules import Span
from translution.layers.core.cache import Cache
from translution.layers.core.source import Embedding
from translution.ops import rope
from translution.ops.relative.definition import Operand
from translution.ops.window.history import History


class Call(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor]  # for the queries, the keys and the values, with any padding zeroed
    pairs: Pairs
    mask: Tensor | None  # as it was given
    start: int  # the number of the input's first token: 0, except in decoding
    outputs: Span | None  # the input's tokens that get an output, if not all
    cache: Cache | None
    options: dict[str, Any]  # the operator's dropout, backend and need_weights
    embeddings: tuple[Embedding, Embedding] | None = None  # of the queries' and the source's grid in a common one

    def project(self, linear: Callable[[Tensor], Tensor], widths: Sequence[int]) -> list[Any]:
        """A fused projection's parts for the queries, the keys and the values. A part of width 0 is None."""
        parts: list[Any] = []
        previous = projected = None
        for index, (x, width) in enumerate(zip(self.inputs, widths, strict=True)):
            if width and x is not previous:
                previous, projected = x, linear(x).split_with_sizes(widths, 2)
            parts.append(projected[index] if width and projected else None)
        return parts

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE, on (batch, heads, tokens, head_dim)."""
        return rope.rotate(q, k, self.pairs.region.grid, self.pairs.geometry.class_token, self.start)

    def output_rows(self, x: Tensor) -> Tensor:
        """The part of `x`, with the input's tokens on its last axis but one, for the tokens that get an output."""
        return x if self.outputs is None else x[..., self.outputs[0] : self.outputs[1], :]

    def history(self, name: str) -> History | None:
        """The earlier inputs of one of the layer's window sums, in decoding."""
        return None if self.cache is None else self.cache.histories[name]

    def operands(self, queries: Operand, keys: Operand, values: Operand) -> tuple[Operand, Operand, Operand]:
        """Keeps the queries that get an output, and puts any cached keys and values before the new ones."""
        if self.outputs is not None:
            queries = Operand(*[None if x is None else self.output_rows(x) for x in queries])
        if self.cache is not None:
            held = self.cache.extend([*keys, *values], self.pairs.geometry.axes[0].max_distance)
            keys, values = Operand(held[0], held[1]), Operand(held[2], held[3])
        return queries, keys, values

    def result(self, y: Tensor, weights: Tensor | None) -> Any:
        """What `forward` returns: `y`, with the weights if they were asked for."""
        if self.embeddings is not None:
            queries, keys = self.embeddings
            y, weights = queries.crop(y, 1), None if weights is None else keys.crop(queries.crop(weights, 2), 3)
        return (y, weights) if self.options["need_weights"] else y
