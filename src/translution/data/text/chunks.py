"""Running text as units for a cut: chunks whose edges the text itself decides, so that an edit moves none far off."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from translution.data.cache import remembered
from translution.data.cut import Cut, key_of
from translution.data.text.corpus import Corpus

_WINDOW = 16  # tokens that decide whether a chunk ends
_LEAST_GRAIN, _CHUNKS = 64, 2**14
_BLOCK = 2**17
_KEPT = 1 - 1e-9  # a draw that no fraction holds out


class Chunks(NamedTuple):
    bounds: np.ndarray  # (chunks, 2): each one's start and stop
    keys: np.ndarray
    draws: np.ndarray


def grain_for(tokens: int) -> int:
    return max(_LEAST_GRAIN, 1 << (tokens // _CHUNKS).bit_length())


def chunks_of(corpus: Corpus, cut: Cut) -> Chunks:
    """Their draws hold out one passage of each long document, and a short document whole or not at all."""
    paths, about = [array.path for array in corpus.arrays], ("chunks", cut.grain, corpus.tokenizer.vocab)
    found = remembered(paths, about, lambda: np.fromiter(_stops_and_keys(corpus, cut.grain), ("<u8", 2)).tobytes())
    stops, keys = np.frombuffer(found, "<u8").reshape(-1, 2).T
    stops, place = stops.astype(np.int64), np.random.RandomState(cut.seed).random_sample()
    draws, divisible = [], set()
    for own in np.split(keys, stops.searchsorted(np.unique(corpus.ends)[:-1], "right")):
        _, firsts, ids = np.unique(own, return_index=True, return_inverse=True)
        if len(firsts) * min(cut.fraction, 1 - cut.fraction) >= 1:  # a chunk that recurs counts once
            ranks = firsts.argsort().argsort()[ids]
            draws.append(((ranks + 0.5) / len(firsts) - place * (1 - cut.fraction)) % 1)
            divisible |= {0, 1, 2}
        else:
            draws.append(cut.draws(own[:1]).repeat(len(own)))
            divisible |= {*own[:1].tolist()}
    if len(divisible) < 3:
        return _one_passage(corpus, cut, place)
    # A new chunk beside one that was trained on may be an edit of its neighbour, so it is not held out.
    edited = np.convolve(np.isin(keys, cut.trained), np.ones(7))[3:-3] > 0
    return Chunks(np.stack([np.append(0, stops[:-1]), stops], 1), keys, np.where(edited, _KEPT, np.concatenate(draws)))


def _one_passage(corpus: Corpus, cut: Cut, place: float) -> Chunks:
    """For a text too short or too repetitive for chunks: what comes before a passage, the passage, and the rest."""
    held = max(2, round((tokens := int(corpus.ends[-1])) * cut.fraction))
    start = int(place * max(0, tokens - held + 1))
    edges = np.array([0, start, start + held, tokens]).clip(max=tokens)
    keys = np.array([key_of(b"".join([*corpus.digests, edges.tobytes(), bytes(n)])) for n in range(3)], np.uint64)
    chunks = Chunks(np.stack([edges[:-1], edges[1:]], 1), keys, np.array([_KEPT, 0, _KEPT]))
    return Chunks._make(part[edges[:-1] < edges[1:]] for part in chunks)


def _stops_and_keys(corpus: Corpus, grain: int) -> Iterator[tuple[int, int]]:
    """A chunk ends where a hash of its last tokens says so, within a half and eight times the `grain`."""
    start = 0
    for end in corpus.ends.tolist():
        while start < end:
            ids, first = corpus.read(start, min(end, start + _BLOCK + 8 * grain)), start
            mixed = (ids.astype(np.uint32) + np.uint32(1)) * np.uint32(0x9E3779B1)
            sums = np.cumsum((mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B), dtype=np.uint32)
            edges = np.flatnonzero(sums[_WINDOW:] - sums[:-_WINDOW] < 2**32 // grain) + _WINDOW + 1
            while start < end and start - first < _BLOCK:
                begin = start - first
                later = edges[edges.searchsorted(begin + grain // 2) :][:1].tolist()
                stop = min(*later, begin + 8 * grain, len(ids))
                stop = len(ids) if first + len(ids) == end and len(ids) - stop < grain // 2 else stop
                yield (start := first + stop), key_of(ids[begin:stop].astype("<u4"))
