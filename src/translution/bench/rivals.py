"""What a layer is timed against."""

import copy
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor, nn

from translution.layers.core.tables import TranslutionBase
from translution.ops.relative import definition


def multihead_attention(
    dim: int, heads: int, causal: bool, device: torch.device
) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """`nn.MultiheadAttention` at its fastest: no weights returned, and causality as a hint to the fused kernel."""
    module = nn.MultiheadAttention(dim, heads, batch_first=True, device=device)
    unread_mask = torch.zeros(1, 1, device=device) if causal else None  # the hint needs a mask, which it then replaces
    return module, lambda x: module(x, x, x, need_weights=False, attn_mask=unread_mask, is_causal=causal)[0]


def _gathered(x: Tensor, table: Tensor, token: Tensor, row: Tensor, heads: int) -> Tensor:
    subscripts = "bic" if token.stride(1) == 0 else "bjc"  # a query's index is the same along the keys
    return torch.einsum(f"{subscripts},ijcd->bijd", x, table[row]).unflatten(3, (heads, -1)).permute(0, 3, 1, 2, 4)


class PerPairGather(nn.Module):
    """The same layer, by its definition with a matrix gathered for every pair. The batch shares those matrices."""

    def __init__(self, layer: TranslutionBase) -> None:
        super().__init__()
        self.layer = copy.copy(layer)
        self.layer.backend = "reference"

    def forward(self, x: Tensor) -> Tensor:
        with mock.patch.object(definition, "pair_vectors", _gathered):
            return self.layer(x)
