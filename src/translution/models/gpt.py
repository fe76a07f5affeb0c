"""The causal language model."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from translution.mixers.cache import Cache
from translution.models.base import ANY_LENGTH_OPTIONS, Model, check_mask
from translution.models.config import GPTConfig
from translution.models.generation import Sampler, stream_tokens


class GPT(Model):
    """Embedding, causal blocks, two LayerNorms in a row as in the paper, and an untied, bias-free head."""

    config: GPTConfig

    def __init__(self, config: GPTConfig, *, backend: str = "auto") -> None:
        super().__init__(config, causal=True, class_token=False, backend=backend)
        self.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocab, config.dim), freeze=False)
        self.head_norm = nn.LayerNorm(config.dim)
        self.head = nn.Linear(config.dim, config.vocab, bias=False)

    def forward(
        self, ids: Tensor, *, mask: Tensor | None = None, cache: "ModelCache | None" = None, last_only: bool = False
    ) -> Tensor:
        """(batch, tokens) ids in, (batch, tokens, vocab) logits out; (batch, 1, vocab) with `last_only`.

        `mask` is (batch, tokens) or (batch, tokens, tokens), True for what takes part. With a `cache` from
        `new_cache`, `ids` are only the new tokens, and `mask` is (batch, all tokens so far).
        """
        x, options = self._embed(ids, mask, cache.length if cache else 0)
        tokens = ids.shape[1]
        if cache is None:
            x = self._run_blocks(x, (tokens - 1, tokens) if last_only else None, **options)
        else:
            for block, layer_cache in zip(self.blocks, cache.layers, strict=True):
                x = block(x, cache=layer_cache, **options)
            cache.length += tokens
            x = self.norm(x[:, -1:] if last_only else x)
        return self.head(self.head_norm(x))

    def new_cache(self) -> "ModelCache":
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
        return stream_tokens(self, ids, mask, max_new_tokens, sampler, stop_token, cache)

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

        A `temperature` of 0 is greedy. Above 0, tokens are drawn from the `top_k` likeliest, cut further to the fewest
        that hold `top_p` of the probability, using `generator` or one made from `seed`. Pad unequal prompts on the
        left, False in `mask`. A row that has given `stop_token` repeats it until every row has. Past the context the
        window slides, unless the model takes any length. `cache=False` recomputes the window at every step.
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

    def _embed(self, inputs: Tensor, mask: Tensor | None, seen: int = 0) -> tuple[Tensor, dict[str, Any]]:
        self._check_ids(inputs)
        batch, total = inputs.shape[0], seen + inputs.shape[1]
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
                inputs = inputs.masked_fill(~mask[:, seen:], 0)
        if inputs.device.type == "cpu" and not torch.compiler.is_compiling():  # elsewhere this would stall the device
            self._check_range(inputs)
        x = self.embedding(inputs)
        if self.positions is not None and padding is None:
            x = x + self.positions[seen:total]
        elif self.positions is not None and padding is not None:
            places = ((padding.cumsum(1) > 0).cumsum(1) - 1).clamp(min=0)  # 0 at the first unmasked token
            x = x + nn.functional.embedding(places[:, seen:], self.positions)
        return self.dropout(x), {"mask": mask}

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


class ModelCache:
    """One cache per block, and the number of tokens that they have seen."""

    def __init__(self, layers: Sequence[Cache]) -> None:
        self.layers = layers
        self.length = 0
