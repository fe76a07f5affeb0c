"""The depthwise layer's gated sum, with no attention beside it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from translution import checks
from translution.geometry.stencil import Stencil
from translution.layers.core.base import Grid, token_span
from translution.layers.core.cache import Cache
from translution.layers.core.token_mixer import TokenMixer
from translution.ops import BACKENDS
from translution.ops.window.definition import Window
from translution.ops.window.operator import window_sum


class Near(TokenMixer):
    """A diagonal matrix for each near offset δ, and a weight for each channel that the query chooses.

        y_i = (x_i · W) ⊙ Σ_δ x_{i−δ} ⊙ near_weight[δ]

    `radius` is that of `DepthwiseTranslution`. It has no heads, and a token costs the same at any length. LFM2's
    gated short convolution is close to it, with three more matrices.
    """

    supports = ("causal", "padding", "left_padding", "pairs", "smaller", "larger")
    takes_documents = True

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Grid,
        *,
        radius: int | Sequence[int | None] | None = None,
        backend: str = "auto",
        **host: Any,
    ) -> None:
        super().__init__(dim, heads, grid, **host)
        self.backend = checks.one_of("backend", backend, BACKENDS)
        self.stencil = Stencil.of_radius(self.geometry, radius, default=3 if len(self.geometry.axes) == 1 else 1)
        self.out = nn.Linear(dim, dim, bias=False)  # the gate's W, by which the output scales
        self.near_weight = nn.Parameter(self.out.weight.new_empty(len(self.stencil.offsets), dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = len(self.near_weight) ** -0.5  # as PyTorch draws a convolution
        nn.init.uniform_(self.near_weight, -bound, bound)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        grid: Grid | None = None,
        cache: Cache | None = None,
        queries: tuple[int, int] | None = None,
    ) -> Tensor:
        """(batch, tokens, dim) in and out. The arguments are those of `Translution`."""
        region, held = self._region(x, grid, cache, queries), 0
        documents, (start, stop) = self._number_documents(x, documents, cache), queries or (0, x.shape[1])
        x, sizes, seen = self._zero_padding(x, mask, region.keys[0][1]), region.grid, region.keys[0][1] - x.shape[1]
        gate = self.out(x if queries is None else token_span(x, start, stop))
        if cache is not None:
            held = min(self.stencil.behind[0], seen)
            cache.seen += x.shape[1]
            x, sizes = cache.recent((self.dim,), x, held), (held + x.shape[1],)
            if x.shape[1] == held + 1 == len(self.near_weight) and (mask is None or mask.ndim == 2):  # one whole window
                return gate * (x * self.near_weight.flip(0)).sum(1, keepdim=True).to(gate.dtype)
        first, outputs = seen - held, (held + start, held + stop)
        sees = None if mask is None or mask.ndim == 2 else lambda query, key: mask[:, first + query, first + key]
        window = Window(self.stencil, sizes, outputs, (self.dim,), sees=sees, backend=self.backend, documents=documents)
        return window_sum(x, self.near_weight, window, gate=gate)[0]

    def why_not(self, ability: str) -> str:
        return "that token has no neighbours; use pool='mean'"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, radius={self.stencil.behind}"
