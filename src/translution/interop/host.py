"""What conversion needs to know of a model from another library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from translution.interop.branch import AnyBranch

_BASE = "__base__"  # among PEFT's `adapter_names`, the host alone


class Link:
    """What a model's converted layers need to know of the whole: its images' grids, and whether PEFT has them off."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.wrapper: Any = None  # PEFT's, if `convert` was given it
        self.grids: dict[int, tuple[int, ...]] = {}
        self._peft_config: Any = None
        self._tuner: Any = None

    def note_grid(self, _: nn.Module, __: Any, patches: Tensor) -> None:
        """A hook on the patch projection. Checkpointing recomputes blocks later, so each size keeps its last grid."""
        height, width = patches.shape[-2:]
        self.grids[height * width] = height, width

    def is_off(self) -> bool:
        """The branches follow PEFT's adapters, whichever came first."""
        if (config := getattr(self.model, "peft_config", None)) is not self._peft_config:
            tuners = (part for part in self.model.modules() if hasattr(type(part), "enable_adapters"))
            self._peft_config = config
            self._tuner = next((part for part in tuners if hasattr(part, "_disable_adapters")), None)
        if getattr(self._tuner, "_disable_adapters", False) or getattr(self.wrapper, "_adapters_disabled", False):
            return True
        return set(self._adapter_names()) == {_BASE}

    def admit(self, x: Tensor) -> Tensor:
        """A branch's input: zero, so that it adds nothing, in the rows of a batch that asked for the bare host."""
        if _BASE not in (names := self._adapter_names()):
            return x
        rows = [names[row * len(names) // len(x)] != _BASE for row in range(len(x))]  # an encoder has no beams
        return x.where(torch.tensor(rows, device=x.device)[:, None, None], 0)

    def _adapter_names(self) -> Sequence[str]:
        """For one call, PEFT hands `adapter_names` to its own layers through hooks."""
        for hook in () if self._tuner is None else self._tuner._forward_pre_hooks.values():
            if isinstance(hook, partial) and "adapter_names" in hook.keywords:
                return hook.keywords["adapter_names"]
        return ()


class Converted(nn.Module):
    """The base of the subclasses that a host's attention layers become, so that keys and hooks stay as they were."""

    translution: AnyBranch
    link: Link
    prefix: int  # the class and register tokens before an image's patches

    def grid_of(self, x: Tensor, given: tuple[int, ...] | None = None) -> tuple[int, ...] | None:
        """The shape of the patches in `x`, or None for a sequence."""
        if len(built := self.translution.geometry.grid) == 1:
            return None
        height, width = given or self.link.grids.get(x.shape[1] - self.prefix, built)
        if (tokens := self.prefix + height * width) != x.shape[1]:
            raise ValueError(f"a converted block needs all {tokens} tokens, got {x.shape[1]}")
        return height, width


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
    prefix: int = 0  # the first of these tokens is taken for the class token, and the rest for registers
    patches: nn.Module | None = None  # the convolution that makes them
    task_heads: tuple[nn.Module, ...] = ()  # what a checkpoint of the backbone may lack
    refusal: str = ""  # why α's branch cannot join this host's attention
    prepare: Callable[[], object] = lambda: None  # changes outside the attention layers, made once
    wrapper: Any = None  # PEFT's model around it

    @property
    def class_token(self) -> bool:
        return self.prefix > 0

    def branches(self) -> dict[int, AnyBranch]:
        return {i: layer.translution for i, layer in enumerate(self.attentions) if isinstance(layer, Converted)}

    def weight(self, index: int) -> Tensor:
        """A block's query projection, even under PEFT's wrappers."""
        layer = getattr(self.attentions[index], self.projection)
        while hasattr(layer, "base_layer"):
            layer = layer.base_layer
        return layer.weight
