"""The text encoder: it fills in masked tokens, or classifies a text."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution.models.base import mean_of
from translution.models.config import EncoderConfig
from translution.models.families.text import TextModel

EMBEDDING_DEVIATION = 0.02


class Encoder(TextModel):
    """Embeddings, LayerNorm and blocks that read both ways. The head for tokens is the embedding itself."""

    config: EncoderConfig

    def __init__(self, config: EncoderConfig, *, backend: str = "auto") -> None:
        super().__init__(config, causal=False, backend=backend)
        dim, pooled = config.dim, config.classes is not None
        self.segments = nn.Parameter(torch.empty(config.segments, dim)) if config.segments else None
        self.embedding_norm = nn.LayerNorm(dim, self._blocks()[0].layout.eps)
        self.projection = nn.Linear(dim, dim) if config.projected else nn.Identity()
        self.pooler = nn.Linear(dim, dim) if pooled and config.pool == "first" else None
        self.head = nn.Linear(dim, config.classes) if config.classes else nn.Identity()
        self.token_bias = None if pooled else nn.Parameter(torch.empty(config.vocab))

    def reset_parameters(self) -> None:
        if self.ngrams is not None:
            nn.init.zeros_(self.ngrams.weight)
        for table in (self.embedding.weight, self.positions, self.segments):
            if table is not None:
                nn.init.normal_(table, std=EMBEDDING_DEVIATION)
        if self.token_bias is not None:
            nn.init.zeros_(self.token_bias)

    def forward(
        self, ids: Tensor, *, mask: Tensor | None = None, segments: Tensor | None = None, only: Tensor | None = None
    ) -> Tensor:
        """(batch, tokens) ids in. `mask` is (batch, tokens) or (batch, tokens, tokens), True for what takes part.

        With `classes=None` it returns (batch, tokens, vocab) logits, or (count, vocab) for the tokens that are True in
        `only`. Otherwise it returns (batch, classes) logits, or the (batch, dim) pooled features if `classes=0`.
        """
        x, options = self._embed(ids, mask, segments)
        x = self._run_blocks(x, None, **options)[:, : ids.shape[1]]
        if self.token_bias is not None:
            return F.linear(x if only is None else x[only], self.embedding.weight, self.token_bias)
        if self.pooler is None:
            return self.head(mean_of(x, mask))
        first = x[:, 0] if mask is None or mask.ndim == 3 else x[torch.arange(len(x)), mask.byte().argmax(1)]
        return self.head(self.pooler(first).tanh())

    def _embed(
        self, inputs: Tensor, mask: Tensor | None, segments: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        x = self._look_up(inputs, mask)
        if segments is not None and (self.segments is None or segments.shape != inputs.shape):
            raise ValueError(f"segments needs a model built with segments, and the ids' shape {tuple(inputs.shape)}")
        if self.segments is not None:
            x = x + (self.segments[0] if segments is None else F.embedding(segments, self.segments))
        x = self.dropout(self.projection(self.embedding_norm(x)))
        missing = self.config.context - x.shape[1]
        if missing > 0 and not all("smaller" in mixer.supports for mixer in self.mixers):
            mask = torch.ones_like(inputs, dtype=torch.bool) if mask is None else mask
            x, mask = F.pad(x, (0, 0, 0, missing)), F.pad(mask, (0, missing) * (mask.ndim - 1))
        return x, self._block_options(x, mask)
