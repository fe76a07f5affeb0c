"""The causal language model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.core.cache import Cache
from translution.models.base import check_mask
from translution.models.block_step import decode
from translution.models.config import GPTConfig
from translution.models.families.generation import ModelCache, Sampler, stream_tokens
from translution.models.families.text import TextModel
from translution.ops.fused.loss import linear_cross_entropy


class GPT(TextModel):
    """Embedding, causal blocks, a LayerNorm, and an untied, bias-free head.

    The paper's blocks are followed by a second LayerNorm, as in its code. After lean blocks the head starts at zero.
    """

    config: GPTConfig

    def __init__(self, config: GPTConfig, *, backend: str = "auto") -> None:
        super().__init__(config, causal=True, backend=backend)
        self.head_norm = nn.Identity() if self.lean else nn.LayerNorm(config.dim)
        self.head = nn.Linear(config.dim, config.vocab, bias=False)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.lean:
            nn.init.zeros_(self.head.weight)

    def forward(
        self,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        cache: ModelCache | None = None,
        last_only: bool = False,
        targets: Tensor | None = None,
    ) -> Tensor:
        """(batch, tokens) ids in, (batch, tokens, vocab) logits out; (batch, 1, vocab) with `last_only`.

        `mask` is (batch, tokens) or (batch, tokens, tokens), True for what takes part. `documents` is (batch, tokens)
        integers, and each run of equal ones gets the logits that it would get alone. With a `cache` from `new_cache`,
        `ids` are only the new tokens, and `mask` is (batch, all tokens so far).

        With `targets`, an id for each row of logits, it returns their summed cross-entropy instead, and never holds
        all logits. A negative target is left out.
        """
        x, options = self._embed(ids, mask, documents, cache.layers[0] if cache else None)
        tokens = ids.shape[1]
        if cache is None:
            x = self._run_blocks(x, (tokens - 1, tokens) if last_only else None, **options)
        else:
            for block, layer_cache in zip(self.blocks, cache.layers, strict=True):
                y = decode(block, x, options["first"], layer_cache) if self.lean and mask is None else None
                x = block(x, cache=layer_cache, **options) if y is None else y
            cache.length += tokens
            x = self.norm(x[:, -1:] if last_only else x)
        x = self.head_norm(x)
        return self.head(x) if targets is None else linear_cross_entropy(x, self.head.weight, targets)

    def new_cache(self) -> ModelCache:
        """An empty cache, for feeding one batch to `forward` piece by piece."""
        return ModelCache([Cache() for _ in self.blocks])

    def stream(
        self,
        ids: Tensor,
        max_new_tokens: int = 20,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        mask: Tensor | None = None,
        stop_token: int | None = None,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        cache: bool = True,
    ) -> Iterator[Tensor]:
        """Yields each step's (batch,) new tokens as soon as they are chosen. The options are `generate`'s."""
        self._check_ids(ids)
        if mask is not None:
            check_mask(mask, ids.shape[0], ids.shape[1], "tokens")
        self._check_range(ids if mask is None or mask.ndim == 3 else ids[mask])
        sampler = Sampler(temperature, top_k, top_p, seed, generator, ids.device)
        return stream_tokens(self, ids, mask, max_new_tokens, sampler, stop_token, self.new_cache() if cache else None)

    def generate(
        self,
        ids: Tensor,
        max_new_tokens: int = 20,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        mask: Tensor | None = None,
        stop_token: int | None = None,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        cache: bool = True,
    ) -> Tensor:
        """Returns (batch, tokens + new) ids: the prompt and what follows it.

        It turns dropout and gradients off, and leaves the model's mode as it was. Past the context, a model that takes
        any length keeps its cache. Any other slides its window, and recomputes it at each step.

        Args:
            temperature: 0 is greedy, and then `top_k` and `top_p` change nothing.
            top_k: draw from this many of the likeliest tokens.
            top_p: of those, draw from the fewest that hold this much of their probability.
            mask: (batch, tokens), False for padding. Pad on the left; each prompt then continues as it would alone.
                Mixers whose weights belong to slots refuse it.
            stop_token: a row that has given it repeats it. Generation ends when every row has.
            seed, generator: by default, torch's global generator draws.
            cache: False recomputes the whole window at every step, for the same logits up to rounding.
        """
        steps = self.stream(
            ids,
            max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            mask=mask,
            stop_token=stop_token,
            seed=seed,
            generator=generator,
            cache=cache,
        )
        return torch.cat([ids, *(step[:, None].to(ids.dtype) for step in steps)], 1)

    def _embed(
        self, inputs: Tensor, mask: Tensor | None, documents: Tensor | None = None, cache: Cache | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        x = self.dropout(self._look_up(inputs, mask, documents, cache))
        return x, self._block_options(x, mask, documents)
