"""Dropout on a CPU, where drawing a random number for each entry costs more than the layer before it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from translution.ops.kernel import are_real

_LEVELS = 2**16


def dropout(x: Tensor, share: float) -> Tensor:
    """`F.dropout` in training, from sixteen bits an entry."""
    if not (x.is_cpu and are_real(x) and 0 < (dropped := round(share * _LEVELS)) < _LEVELS):
        return F.dropout(x, share)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = (bits[: x.numel()] >= dropped - _LEVELS // 2).view(torch.uint8).view(x.shape)
    return x * kept.to(x.dtype).mul_(_LEVELS / (_LEVELS - dropped))
