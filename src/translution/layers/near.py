"""The depthwise layer's gated sum, with no attention beside it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from translution import checks
from translution.geometry import Region
from translution.geometry.stencil import Stencil
from translution.layers.core.base import Grid
from translution.layers.core.token_mixer import Features, TokenMixer, query_rows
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
        self._reach = self.stencil.behind[0]
        self.out = nn.Linear(dim, dim, bias=False)  # the gate's W, by which the output scales
        self.near_weight = nn.Parameter(self.out.weight.new_empty(len(self.stencil.offsets), dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = len(self.near_weight) ** -0.5  # as PyTorch draws a convolution
        nn.init.uniform_(self.near_weight, -bound, bound)

    def _mix_region(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        x, (start, stop), first = features["x"], region.queries, region.keys[0][0]
        sees = None if mask is None or mask.ndim == 2 else lambda query, key: mask[:, query, key]
        grid, outputs = (x.shape[1],) if first else region.grid, (start - first, stop - first)
        window = Window(self.stencil, grid, outputs, (self.dim,), sees=sees, backend=self.backend)
        gate = self.out(query_rows(x, region))
        return window_sum(x, self.near_weight, window, base=gate.new_zeros(self.dim).expand_as(gate), gate=gate)[0]

    def why_not(self, ability: str) -> str:
        return "that token has no neighbours; use pool='mean'"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, radius={self.stencil.behind}"
