"""What both Translutions share: their options and their tables."""

import torch
from torch import Tensor, nn

from translution import checks, memory
from translution.geometry import Geometry, Region
from translution.mixers.softmax import SoftmaxMixer
from translution.ops import BACKENDS, pair_scores, pair_values
from translution.ops.rope import check_width

INITS = ("lecun", "paper")


class TranslutionBase(SoftmaxMixer):
    q_table: nn.Parameter | None
    k_table: nn.Parameter | None
    v_table: nn.Parameter | None

    def __init__(
        self,
        dim: int,
        heads: int,
        geometry: Geometry,
        head_dim: int | None,
        rope: bool,
        dropout: float,
        relative: str,
        init: str,
        backend: str,
    ) -> None:
        super().__init__(dim, heads, geometry, head_dim, rope, dropout)
        if rope:
            check_width(self.head_dim, len(geometry.axes))
        if not isinstance(relative, str) or sorted(relative) != sorted(set(relative) & set("qkv")):
            raise ValueError(f"relative must hold each of 'q', 'k' and 'v' at most once, like 'kv', got {relative!r}")
        self.relative = "".join(letter for letter in "qkv" if letter in relative)
        self.init = checks.one_of("init", init, INITS)
        self.backend = checks.one_of("backend", backend, BACKENDS)

    def reset_parameters(self) -> None:
        for table in (self.q_table, self.k_table, self.v_table):
            if table is not None:
                _, width_in, width_out = table.shape
                bound = (width_in * width_out) ** -0.5 if self.init == "paper" else (3 / width_in) ** 0.5
                nn.init.uniform_(table, -bound, bound)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, relative={self.relative!r}, rows={self.geometry.rows}"

    def _add_tables(
        self, width_in: int, width_out: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        shape, sample = (self.geometry.rows, width_in, width_out), torch.empty(0, device=device, dtype=dtype)
        size = len(self.relative) * shape[0] * width_in * width_out * sample.element_size()
        smaller = "sharing='log' with a radius, a max_distance, or AlphaTranslution with a small rank"
        memory.require(size, sample.device, f"the layer's tables of {shape[0]:,} rows", smaller)
        for letter in "qkv":
            table = nn.Parameter(sample.new_empty(shape)) if letter in self.relative else None
            self.register_parameter(f"{letter}_table", table)
        self.reset_parameters()

    def _check_size(self, grid: tuple[int, ...]) -> None:
        self.geometry.check_fits(grid)

    def _pair_scores(self, xq: Tensor, xk: Tensor, region: Region) -> Tensor:
        return pair_scores(xq, xk, self.q_table, self.k_table, self.heads, self.geometry, region, self.backend)

    def _pair_values(self, weights: Tensor, x: Tensor, region: Region) -> Tensor:
        assert self.v_table is not None
        return pair_values(weights, x, self.v_table, self.geometry, region, self.backend)
