"""What the language model and the text encoder share: checking ids, and embedding them with their positions."""

from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.core.cache import Cache
from translution.models.base import ANY_LENGTH_OPTIONS, Model, check_mask
from translution.models.config import TextConfig
from translution.models.families.ngrams import REACH, ngram_rows


class TextModel(Model):
    config: TextConfig

    def __init__(self, config: TextConfig, *, causal: bool, backend: str) -> None:
        super().__init__(config, causal=causal, class_token=False, backend=backend)
        self.embedding = _undrawn(config.vocab, config.dim)
        self.ngrams = _undrawn(config.ngrams, config.dim) if config.ngrams else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.ngrams is not None:
            nn.init.zeros_(self.ngrams.weight)  # so a row that training never met adds nothing

    def _look_up(
        self, ids: Tensor, mask: Tensor | None, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        """The embeddings of `ids`, which follow the tokens that `cache` has seen. `mask` covers both."""
        self._check_ids(ids)
        seen = 0 if cache is None else cache.seen
        batch, total = ids.shape[0], seen + ids.shape[1]
        if total > self.config.context and not self.any_length:
            remedy = ANY_LENGTH_OPTIONS if self.positions is None else "a mixer that needs no learned positions"
            raise ValueError(
                f"got {total} tokens, but the model's context is {self.config.context}; "
                f"use resize(model, context={total}), or build it with {remedy}"
            )
        padding = None
        if mask is not None:
            check_mask(mask, batch, total, "tokens")
            if mask.ndim == 2:
                padding = mask
                ids = ids.masked_fill(~mask[:, seen:], 0)
        if documents is not None:  # the first mixer's checks, which must come before the ids are read
            documents = self.mixers[0]._number_documents(ids, documents, cache)
        if ids.device.type == "cpu" and not torch.compiler.is_compiling():  # elsewhere this would stall the device
            self._check_range(ids)
        x = self.embedding(ids)
        if self.ngrams is not None:
            held = min(seen, REACH)
            ids = ids if cache is None else cache.recent("ids", ids[..., None], held)[..., 0]
            rows = ngram_rows(ids, self.config.ngrams, _since(mask, seen - held), documents)
            x = x + self.ngrams(rows[:, held:]).sum(2)
        if self.positions is None:
            return x
        if padding is None and documents is None:
            return x + self.positions[seen:total]
        return x + nn.functional.embedding(_places(padding, documents)[:, seen:], self.positions)

    def _block_options(self, x: Tensor, mask: Tensor | None, documents: Tensor | None = None) -> dict[str, Any]:
        """The keyword arguments of every block, when `x` enters the first."""
        options = {"documents": documents, "first": x if self.lean else None}
        return {"mask": mask, **{key: value for key, value in options.items() if value is not None}}

    def _check_ids(self, ids: Tensor) -> None:
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            given = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise TypeError(f"ids must be a torch.int64 or torch.int32 tensor, got {given}")
        if ids.ndim != 2 or ids.shape[1] == 0:
            raise ValueError(f"ids must be (batch, tokens) with at least one token, got {tuple(ids.shape)}")

    def _check_range(self, ids: Tensor) -> None:
        for extreme in map(int, torch.aminmax(ids)) if ids.numel() else ():
            if not 0 <= extreme < self.config.vocab:
                raise ValueError(f"token id {extreme} is outside the vocabulary, 0 to {self.config.vocab - 1}")


def _undrawn(rows: int, dim: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, dim), freeze=False)


def _since(mask: Tensor | None, start: int) -> Tensor | None:
    return None if mask is None else mask[:, start:] if mask.ndim == 2 else mask[:, start:, start:]


def _places(padding: Any, documents: Any) -> Tensor:
    """Each token's position, which is 0 at the first unmasked token of its document."""
    if documents is None:
        return ((padding.cumsum(1) > 0).cumsum(1) - 1).clamp(min=0)
    numbers = torch.arange(documents.shape[1], device=documents.device)
    own = documents[:, :, None] == documents[:, None]
    return (numbers - (own if padding is None else own & padding[:, None]).byte().argmax(2)).clamp(min=0)
