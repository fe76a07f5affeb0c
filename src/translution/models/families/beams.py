"""Beam search over a batch of sources, each of which ends on its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from translution.layers.core.cache import Cache
from translution.layers.cross import Source
from translution.models.config import bounded_integer

MOST_BEAMS = 256


@dataclass
class Decoding:
    """The encoder's output once it is known, and a cache for each of the decoder's blocks, or none."""

    layers: Sequence[Cache] = ()
    source: Source | None = None


def beam_search(
    model: Any, source: Tensor, mask: Tensor | None, state: Decoding, beams: int, penalty: float
) -> list[list[int]]:
    """A source is done when `beams` hypotheses have ended, or at its limit. The best for its length is its answer."""
    bounded_integer("beams", beams, most=MOST_BEAMS)
    if not 0 <= penalty < math.inf:
        raise ValueError(f"length_penalty must be finite and 0 or more, got {penalty}")
    end, device = model.config.vocab - 1, source.device
    lengths = torch.full((len(source),), source.shape[1], device=device) if mask is None else mask.sum(1)
    limits, places = (2 * lengths + 16).clamp(max=model.config.context), torch.arange(len(source), device=device)
    ids, scores = source.new_full((len(source), 1), end), torch.zeros(len(source), 1, device=device)
    ended, best = torch.zeros_like(places), [(-math.inf, list[int]())] * len(source)
    while len(places):
        logits = model(source, ids[:, -1:] if state.layers else ids, mask=mask, cache=state)[:, -1]
        if not logits.isfinite().all():
            raise FloatingPointError("the model's outputs are not finite")
        # At most one of a hypothesis' tokens is the end, so twice the beams leave enough that go on.
        logs, tokens = logits.float().log_softmax(1).topk(min(2 * beams, end + 1))
        totals = (scores.view(-1, 1) + logs).view(len(places), -1)
        totals, chosen = totals.topk(min(2 * beams, totals.shape[1]))
        rows = chosen // tokens.shape[1] + scores.shape[1] * torch.arange(len(places), device=device)[:, None]
        tokens, last = tokens.view(len(places), -1).gather(1, chosen), ids.shape[1] >= limits
        ending = ((tokens == end) | last[:, None])[:, :beams]
        for sentence, rank in ending.nonzero().tolist():
            place, score = int(places[sentence]), float(totals[sentence, rank]) / ids.shape[1] ** penalty
            if score > best[place][0]:
                best[place] = score, [*ids[rows[sentence, rank], 1:].tolist(), int(tokens[sentence, rank])]
        ended += ending.sum(1)
        going = ((ended < beams) & ~last).nonzero()[:, 0]
        scores, kept = totals.masked_fill(tokens == end, -math.inf)[going].topk(min(beams, totals.shape[1]))
        rows, tokens = (x[going].gather(1, kept).flatten() for x in (rows, tokens))
        ids = torch.cat([ids[rows], tokens[:, None]], 1)
        for layer in state.layers:
            layer.select(rows)
        if len(going) < len(places) and state.source is not None:
            state.source, places, limits, ended = state.source.select(going), places[going], limits[going], ended[going]
    return [own for _, own in best]
