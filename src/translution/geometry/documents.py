"""Documents that are packed into one sequence. Each is a run of equal ids."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_STEP = 8  # lengths are padded to a multiple of it, so that they share plans


def numbered(ids: Tensor) -> Tensor:
    """(batch, tokens) ids as 0, 1, 2 and so on along each row, so that an id which comes back starts a new document."""
    return (ids != torch.cat([ids[:, :1], ids[:, :-1]], 1)).cumsum(1)


def each_alone(
    run: Callable[[list[Any], Tensor | None], Sequence[Any]],
    documents: Tensor,
    tensors: Sequence[Tensor | None],
    mask: Tensor | None,
    causal: bool,
) -> list[Any]:
    """Unpacks the documents into batches of similar lengths, runs those, and packs the results. It reads the ids.

    `tensors` are (batch, ..., tokens, width), and `mask` is of padding or of pairs. `run` takes a batch's part of both,
    and gives (documents, length, width) tensors. A short document repeats its last token, masked unless `causal`.
    """
    (batch, tokens), device = documents.shape, documents.device
    starts = np.flatnonzero(F.pad(documents.diff() != 0, (1, 0), value=True).cpu().numpy())
    lengths = np.diff(starts, append=batch * tokens)
    octaves = np.ceil(np.log2(lengths.clip(min=2 * _STEP)))
    sources, present = [], []  # for each batch, (documents, length)
    for group in (octaves == octave for octave in np.unique(octaves)):
        length, place = lengths[group, None], np.arange(min(-(-lengths[group].max() // _STEP) * _STEP, tokens))
        sources.append(torch.as_tensor(starts[group, None] + np.minimum(place, length - 1), device=device))
        present.append(torch.as_tensor(place < length, device=device))
    source, real = (torch.cat([x.flatten() for x in parts]) for parts in (sources, present))

    def unpacked(x: Tensor) -> list[Tensor]:
        parts = x.movedim(-2, 1).flatten(0, 1).index_select(0, source).split([x.numel() for x in sources])
        return [part.unflatten(0, x.shape).movedim(1, -2) for part, x in zip(parts, sources, strict=True)]

    def mask_of(source: Tensor, present: Tensor) -> Tensor | None:
        if mask is None:
            return None if causal or present.all() else present
        if mask.ndim == 2:
            return mask.flatten()[source] & present
        return mask.flatten(0, 1)[source[..., None], source[:, None] % tokens] & present[..., None] & present[:, None]

    parts = {id(x): unpacked(x) for x in {id(x): x for x in tensors if x is not None}.values()}  # one may come twice
    results = [
        run([None if x is None else parts[id(x)][index] for x in tensors], mask_of(*group))
        for index, group in enumerate(zip(sources, present, strict=True))
    ]
    back = real.nonzero()[:, 0][source[real].argsort()]
    return [
        None
        if ys[0] is None
        else torch.cat([y.flatten(0, 1) for y in ys]).index_select(0, back).view(batch, tokens, -1)
        for ys in zip(*results, strict=True)
    ]
