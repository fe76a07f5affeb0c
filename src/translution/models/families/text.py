"""What the language model and the text encoder share: checking ids, and embedding them with their positions."""

import torch
from torch import Tensor, nn

from translution.models.base import ANY_LENGTH_OPTIONS, Model, check_mask
from translution.models.config import TextConfig


class TextModel(Model):
    config: TextConfig

    def __init__(self, config: TextConfig, *, causal: bool, backend: str) -> None:
        super().__init__(config, causal=causal, class_token=False, backend=backend)
        self.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocab, config.dim), freeze=False)

    def _look_up(self, ids: Tensor, mask: Tensor | None, seen: int = 0) -> Tensor:
        """The embeddings of `ids`, which follow `seen` earlier tokens. `mask` covers both."""
        self._check_ids(ids)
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
        if ids.device.type == "cpu" and not torch.compiler.is_compiling():  # elsewhere this would stall the device
            self._check_range(ids)
        x = self.embedding(ids)
        if self.positions is None:
            return x
        if padding is None:
            return x + self.positions[seen:total]
        places = ((padding.cumsum(1) > 0).cumsum(1) - 1).clamp(min=0)  # 0 at the first unmasked token
        return x + nn.functional.embedding(places[:, seen:], self.positions)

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
