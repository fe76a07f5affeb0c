"""Times generation near the end of the context, with a cache and by recomputing."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from translution.models.create import create_model

MIXERS = ("attention", "depthwise", "alpha", "translution:sharing=clip,radius=16")
CONTEXT, CACHED_TOKENS, RECOMPUTED_TOKENS = 512, 32, 3


def _next(stream: Iterator[Tensor]) -> tuple[int, float]:
    start = time.perf_counter()
    token = int(next(stream))
    return token, time.perf_counter() - start


def run_decoding(*, backend: str, device: torch.device) -> Iterator[dict[str, Any]]:
    """One row for each mixer in a byte-level `gpt-a` at batch 1. Times are per token, after the prompt's pass."""
    torch.manual_seed(0)
    prompt = torch.randint(256, (1, CONTEXT - CACHED_TOKENS), device=device)
    models: dict[str, Any] = {
        mixer: create_model("gpt-a", mixer=mixer, context=CONTEXT, vocab=256, backend=backend, device=device).eval()
        for mixer in MIXERS
    }
    streams = {mixer: model.stream(prompt, CACHED_TOKENS, temperature=0.0) for mixer, model in models.items()}
    # In turns of a few tokens, so that a change in the machine's speed hits all mixers alike.
    steps: dict[str, list[tuple[int, float]]] = {mixer: [] for mixer in MIXERS}
    for _ in range(CACHED_TOKENS // 8):
        for mixer, stream in streams.items():
            steps[mixer] += [_next(stream) for _ in range(8)]
    cached = {mixer: statistics.median(seconds for _, seconds in steps[mixer][1:]) for mixer in MIXERS}
    for mixer, model in models.items():
        stream = model.stream(prompt, RECOMPUTED_TOKENS, temperature=0.0, cache=False)
        tokens, seconds = zip(*(_next(stream) for _ in range(RECOMPUTED_TOKENS)), strict=True)
        if tokens != tuple(token for token, _ in steps[mixer][:RECOMPUTED_TOKENS]):
            raise RuntimeError(f"with {mixer!r}, cached generation and recomputing gave different tokens")
        yield {
            "mixer": mixer,
            "seconds": cached[mixer],
            "times_faster_than_recomputing": statistics.median(seconds) / cached[mixer],
            "times_attention": cached[mixer] / cached["attention"],
        }
