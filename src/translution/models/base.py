"""What the model families share: a stack of blocks, optional learned positions, and initialisation."""

import math
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from translution.mixers.base import Mixer
from translution.mixers.registry import create_mixer
from translution.models.block import Block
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
        host = {"head_dim": config.head_dim, "causal": causal, "class_token": class_token, "dropout": config.dropout}
        mixers = [
            create_mixer(spec, config.dim, config.heads, config.grid, backend=backend, **host) for spec in config.mixers
        ]
        if config.positions == "auto":
            config = replace(config, positions="learned" if any(m.wants_positions for m in mixers) else "none")
        self.config = config
        slots = class_token + math.prod(config.grid)
        self.positions = nn.Parameter(torch.empty(slots, config.dim)) if config.positions == "learned" else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            Block(mixer, config.dim, mlp_dim=config.mlp_dim, dropout=config.dropout) for mixer in mixers
        )
        self.norm = nn.LayerNorm(config.dim)

    @property
    def mixers(self) -> list[Mixer]:
        return [block.mixer for block in self._blocks()]

    @property
    def any_length(self) -> bool:
        """Whether the model takes inputs larger than it was built for."""
        return self.positions is None and all(mixer.any_length for mixer in self.mixers)

    def reset_parameters(self) -> None:
        """Draws the parameters that this module holds itself. `init_weights` draws all."""
        for parameter in self.parameters(recurse=False):
            nn.init.normal_(parameter)

    def init_weights(self) -> Self:
        """Draws every parameter afresh, as is needed after `to_empty`."""
        return self.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())

    def attention_maps(self, inputs: Tensor, *, mask: Tensor | None = None) -> list[Tensor]:
        """Each block's (batch, heads, tokens, tokens) weights for these inputs. A class token comes first."""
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


def check_mask(mask: Tensor, batch: int, tokens: int, unit: str) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a torch.bool tensor, True for the {unit} that take part; got {given}")
    if mask.shape != (batch, tokens) and mask.shape != (batch, tokens, tokens):
        raise ValueError(
            f"mask must be (batch, {unit}) = {(batch, tokens)}, or {(batch, tokens, tokens)} for pairs; "
            f"got {tuple(mask.shape)}"
        )
