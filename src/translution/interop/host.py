"""What conversion needs to know of a model from another library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from translution.interop.branch import Branch


class Converted(nn.Module):
    """The base of the subclasses that a host's attention layers become. Each repeats its parent's projections."""

    translution: Branch


@dataclass(frozen=True)
class Host:
    model: nn.Module  # the whole model, with its head
    family: str
    attentions: list[Any]  # each block's self-attention
    plain: type[nn.Module]  # their class before conversion
    converted: type[Converted]  # and after it
    projection: str  # the name of the submodule that makes their queries
    dim: int
    heads: int
    head_dim: int
    grid: tuple[int, ...]  # the longest text, or an image's patches
    causal: bool = False
    class_token: bool = False
    prepare: Callable[[], object] = lambda: None  # changes outside the attention layers, made once

    def branches(self) -> dict[int, Branch]:
        return {i: layer.translution for i, layer in enumerate(self.attentions) if isinstance(layer, Converted)}

    def weight(self, index: int) -> Tensor:
        """A block's query projection, even under a LoRA wrapper."""
        return getattr(self.attentions[index], self.projection).weight
