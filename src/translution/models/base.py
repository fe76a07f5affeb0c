"""What the model families share: a stack of blocks, optional learned positions, and initialisation."""

import math
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from translution.layers.core.base import Mixer
from translution.layers.registry import build_mixer
from translution.models.block import Block, make_norm
from translution.models.config import ModelConfig

ANY_LENGTH_OPTIONS = "sharing=clip or sharing=log with a radius, or a max_distance"


class Model(nn.Module):
    """Base of the families. `config` describes the model in full, and `blocks` holds its blocks in order.

    A constructor leaves embeddings undrawn, for `init_weights`: on the meta device, where models are first built,
    drawing from a normal distribution imports torch's compiler, which takes a second.
    """

    config: ModelConfig

    def __init__(self, config: ModelConfig, *, causal: bool, class_token: bool, backend: str) -> None:
        super().__init__()
        mixers = self._build_mixers(config, backend, causal=causal, class_token=class_token)
        for mixer in mixers:
            check_initialisable(mixer)
        if config.positions == "auto":
            config = replace(config, positions="learned" if any(m.wants_positions for m in mixers) else "none")
        self.config = config
        slots = class_token + math.prod(config.grid)
        self.positions = nn.Parameter(torch.empty(slots, config.dim)) if config.positions == "learned" else None
        self.dropout = nn.Dropout(config.dropout)
        layouts = [
            mixer.layout if config.norm == "own" else mixer.layout._replace(norm=config.norm) for mixer in mixers
        ]
        self.lean = lean = config.block == "lean"
        self.blocks = nn.ModuleList(map(self._block, mixers, layouts))
        self.norm = nn.Identity() if layouts[-1].norm == "post" else make_norm(layouts[-1], config.dim, lean)

    @staticmethod
    def _build_mixers(config: Any, backend: str, **host: Any) -> list[Any]:
        host |= {"head_dim": config.head_dim, "dropout": config.dropout, "backend": backend}
        return [
            build_mixer(spec, config.dim, config.heads, config.grid, index=index, **host)
            for index, spec in enumerate(config.mixers)
        ]

    def _block(self, mixer: Any, layout: Any) -> nn.Module:
        config = self.config
        return Block(mixer, config.dim, mlp_dim=config.mlp_dim, dropout=config.dropout, layout=layout, lean=self.lean)

    @property
    def mixers(self) -> list[Mixer]:
        return [block.mixer for block in self._blocks()]

    @property
    def any_length(self) -> bool:
        """Whether the model takes inputs larger than it was built for."""
        return self.positions is None and all(mixer.any_length for mixer in self.mixers)

    @property
    def takes_documents(self) -> bool:
        """Whether every mixer can keep packed documents apart."""
        return all(mixer.takes_documents for mixer in self.mixers)

    def hidden(self) -> list[nn.Module]:
        """The parts between the input and the head, whose matrices Muon updates."""
        return [self.blocks]

    def count_parameters(self) -> int:
        """How many numbers training changes."""
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def reset_parameters(self) -> None:
        """Draws the parameters that this module holds itself. `init_weights` draws all."""
        for parameter in self.parameters(recurse=False):
            nn.init.normal_(parameter)

    def init_weights(self) -> Self:
        """Draws every parameter afresh, as is needed after `to_empty`."""
        return self.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())

    def attention_maps(self, inputs: Tensor, *, mask: Tensor | None = None) -> list[Tensor | None]:
        """Each block's (batch, heads, tokens, tokens) weights, or None if it has none. A class token comes first."""
        x, options = self._embed(inputs, mask)
        maps = []
        for block in self._blocks():
            maps.append(block.attention_weights(x, **options))
            x = block(x, **options)
        return maps

    def _blocks(self) -> list[Any]:
        # Blocks, or whatever the caller has wrapped them in to compile or checkpoint them.
        return list(self.blocks)

    def _embed(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, dict[str, Any]]:
        """Checks the inputs, and returns the first block's tokens and the keyword arguments for every block."""
        raise NotImplementedError

    def _run_blocks(self, x: Tensor, queries: tuple[int, int] | None, **options: Any) -> Tensor:
        """The normalised output of the stack. The last block computes only the rows in `queries`."""
        *early, last = self.blocks
        for block in early:
            x = block(x, **options)
        return self.norm(last(x, queries=queries, **options))


def check_initialisable(mixer: Mixer) -> None:
    """Models are built on the meta device and filled later, which would leave anything else as garbage."""
    for module in mixer.modules():
        name = type(module).__name__
        for key, _ in module.named_buffers(recurse=False):
            raise ValueError(f"{name} holds the buffer {key!r}; in a mixer use nn.Parameter(..., requires_grad=False)")
        if getattr(type(module), "reset_parameters", Mixer.reset_parameters) is Mixer.reset_parameters:
            for key, _ in module.named_parameters(recurse=False):
                raise ValueError(f"{name} holds the parameter {key!r}, so it must draw it in a reset_parameters method")


def mean_of(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over the tokens that take part."""
    if mask is None:
        return x.mean(1)
    present = (mask if mask.ndim == 2 else mask.any(1) | mask.any(2))[..., None]
    return x.where(present, 0).sum(1) / present.sum(1).clamp(min=1)


def check_mask(mask: Tensor, batch: int, tokens: int, unit: str) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a torch.bool tensor, True for the {unit} that take part; got {given}")
    if mask.shape != (batch, tokens) and mask.shape != (batch, tokens, tokens):
        raise ValueError(
            f"mask must be (batch, {unit}) = {(batch, tokens)}, or {(batch, tokens, tokens)} for pairs; "
            f"got {tuple(mask.shape)}"
        )
