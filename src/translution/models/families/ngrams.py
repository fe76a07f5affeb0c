"""Which rows of a hashed table stand for the last two and the last three tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Stored models depend on these. With ids under 2²⁴, no sum leaves 64 bits.
PRIME = 2**31 - 1
FACTORS = (1_103_515_245, 742_938_285, 1_343_714_438)  # of a token's id, and of each before it
REACH = len(FACTORS) - 1


def ngram_rows(ids: Tensor, rows: int, mask: Tensor | None, documents: Tensor | None) -> Tensor:
    """(batch, tokens) ids in, (batch, tokens, REACH) rows out: one for each n-gram that ends with a token.

    An earlier token that is masked, or in another document, counts as a place before the start does.
    """
    ids, found = ids.long(), []
    code = ids * FACTORS[0]
    for back, factor in enumerate(FACTORS[1:], 1):
        earlier = _earlier(ids + 1, back)
        if mask is not None:
            earlier = earlier * (_earlier(mask, back) if mask.ndim == 2 else _earlier(mask, back).diagonal(0, 1, 2))
        if documents is not None:
            earlier = earlier * (_earlier(documents, back) == documents)
        code = code + (earlier + 1) * factor
        found.append(code)
    return torch.stack(found, -1) % PRIME % rows


def _earlier(x: Tensor, back: int) -> Tensor:
    """What lies `back` places before each entry on the last axis, or zero."""
    return F.pad(x, (back, 0))[..., :-back]
