"""Choosing a language model's next tokens, step by step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution.layers.core.cache import Cache
from translution.models.config import bounded_integer
from translution.models.families.text import TextModel


class ModelCache:
    """One cache per block, and the number of tokens that they have seen."""

    def __init__(self, layers: Sequence[Cache]) -> None:
        self.layers = layers
        self.length = 0


class Sampler:
    """Turns (batch, vocab) logits into (batch,) tokens."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        generator: torch.Generator | None,
        device: torch.device,
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 (greedy) or a finite positive number, got {temperature}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        if seed is not None:
            if generator is not None:
                raise ValueError("got both seed and generator; expected at most one")
            generator = torch.Generator(device).manual_seed(bounded_integer("seed", seed, least=0, most=2**64 - 1))
        self.temperature = temperature
        self.top_k = None if top_k is None else bounded_integer("top_k", top_k)
        self.top_p = None if top_p == 1 else top_p
        self.generator = generator

    def __call__(self, logits: Tensor) -> Tensor:
        if self.temperature < torch.finfo(torch.float32).tiny:
            return logits.argmax(-1)
        logits, tokens = logits.float(), None
        if self.top_k is not None or self.top_p is not None:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        chances = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_p is not None:
            chances[:, 1:].masked_fill_(chances.cumsum(-1)[:, :-1] >= self.top_p, 0)
        choice = torch.multinomial(chances, 1, generator=self.generator)
        return (choice if tokens is None else tokens.gather(1, choice))[:, 0]


def stream_tokens(
    model: TextModel,
    ids: Tensor,
    mask: Tensor | None,
    steps: int,
    sampler: Sampler,
    stop_token: int | None,
    cache: ModelCache | None,
) -> Iterator[Tensor]:
    """Checks the request now, and returns the iterator that carries it out."""
    bounded_integer("max_new_tokens", steps, least=0, most=2**63 - 1)
    if stop_token is not None:
        bounded_integer("stop_token", stop_token, least=0, most=model.config.vocab - 1)
    if mask is not None:
        if mask.ndim != 2:
            raise ValueError(f"to generate, mask must be (batch, tokens) = {tuple(ids.shape)}, got {tuple(mask.shape)}")
        if not mask[:, -1].all():
            row = int((~mask[:, -1]).nonzero()[0])
            raise ValueError(f"prompt {row} ends in a masked token; pad prompts on the left, and leave none empty")
        mask = None if mask.all() else mask
    for mixer in model.mixers if mask is not None else ():
        mixer.require("left_padding", ", so pass them singly")
    return _steps(model, ids.long(), mask, steps, sampler, stop_token, cache)


def _steps(
    model: TextModel,
    ids: Tensor,
    mask: Tensor | None,
    steps: int,
    sampler: Sampler,
    stop_token: int | None,
    cache: ModelCache | None,
) -> Iterator[Tensor]:
    window = None if model.any_length else model.config.context
    stopped = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    modules = list(model.modules())
    for _ in range(steps):
        if window is not None and ids.shape[1] > window:
            # Every cached state has read the token that now leaves the window, so none can be kept.
            cache, ids, mask = None, ids[:, -window:], None if mask is None else mask[:, -window:]
        with evaluating(modules):
            tokens = sampler(
                model(ids[:, cache.length :] if cache else ids, mask=mask, cache=cache, last_only=True)[:, 0]
            )
        if stop_token is not None:
            tokens = tokens.masked_fill(stopped, stop_token)
            stopped = tokens == stop_token
        ids = torch.cat([ids, tokens[:, None]], 1)
        mask = None if mask is None else F.pad(mask, (0, 1), value=True)
        yield tokens.clone()  # an ordinary tensor, which autograd may use
        if stop_token is not None and stopped.all():
            return


@contextmanager
def evaluating(modules: list[nn.Module]) -> Iterator[None]:
    """No dropout and no gradients. Held for one step only, so that nothing leaks to the consumer of a stream."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in training:
            module.training = True
