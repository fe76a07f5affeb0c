"""What the full layer and α share: their options and their tables."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from translution import checks, memory
from translution.layers.core.base import ABILITIES
from translution.layers.core.softmax import SoftmaxMixer
from translution.ops import BACKENDS
from translution.ops.rope import check_width

INITS = ("lecun", "paper")


def letters_of(relative: Any) -> str:
    """The option `relative`, checked and in order."""
    if not isinstance(relative, str) or sorted(relative) != sorted(set(relative) & set("qkv")):
        raise ValueError(f"relative must hold each of 'q', 'k' and 'v' at most once, like 'kv', got {relative!r}")
    return "".join(letter for letter in "qkv" if letter in relative)


class TranslutionBase(SoftmaxMixer):
    q_table: nn.Parameter | None
    k_table: nn.Parameter | None
    v_table: nn.Parameter | None

    def _set_options(self, relative: str, rope: bool, init: str, backend: str) -> None:
        self.rope = checks.flag("rope", rope)
        if rope:
            check_width(self.head_dim, len(self.geometry.axes))
        self.relative = letters_of(relative)
        self.init = checks.one_of("init", init, INITS)
        self.backend = checks.one_of("backend", backend, BACKENDS)
        able = {
            "left_padding": not self.geometry.absolute,
            "smaller": all(axis.sharing != "wrap" for axis in self.geometry.axes),
            "larger": all(axis.any_length for axis in self.geometry.axes),
        }
        self.supports = tuple(ability for ability in ABILITIES if able.get(ability, True))
        self.takes_documents = able["left_padding"] and able["smaller"]

    def _add_tables(
        self, width_in: int, widths_out: Mapping[str, int], device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        rows, sample = self.geometry.rows, torch.empty(0, device=device, dtype=dtype)
        size = rows * width_in * sum(widths_out[letter] for letter in self.relative) * sample.element_size()
        smaller = "sharing='log' with a radius, a max_distance, or AlphaTranslution with a small rank"
        memory.require(size, sample.device, f"the layer's tables of {rows:,} rows", smaller)
        for letter, width in widths_out.items():
            table = nn.Parameter(sample.new_empty(rows, width_in, width)) if letter in self.relative else None
            self.register_parameter(f"{letter}_table", table)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in (self.q_table, self.k_table, self.v_table):
            if table is not None:
                _, width_in, width_out = table.shape
                bound = (width_in * width_out) ** -0.5 if self.init == "paper" else (3 / width_in) ** 0.5
                nn.init.uniform_(table, -bound, bound)

    def why_not(self, ability: str) -> str:
        if self.geometry.absolute:
            return "sharing=absolute ties weights to slots"
        return "its tables fit the grid that it was built for; sharing=clip or sharing=log with a radius fits any"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, relative={self.relative!r}, rows={self.geometry.rows}"

    def _check_size(self, grid: tuple[int, ...]) -> None:
        self.geometry.check_fits(grid)
