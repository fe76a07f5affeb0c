"""What a layer is timed against."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from translution.geometry import Region
from translution.mixers.translution_base import TranslutionBase


def multihead_attention(
    dim: int, heads: int, causal: bool, device: torch.device
) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """`nn.MultiheadAttention` at its fastest: no weights returned, and causality as a hint to the fused kernel."""
    module = nn.MultiheadAttention(dim, heads, batch_first=True, device=device)
    unread_mask = torch.zeros(1, 1, device=device) if causal else None  # the hint needs a mask, which it then replaces
    return module, lambda x: module(x, x, x, need_weights=False, attn_mask=unread_mask, is_causal=causal)[0]


class _Gather(TranslutionBase):
    def _per_pair(self, subscripts: str, x: Tensor, table: Tensor | None, region: Region) -> Tensor:
        assert table is not None
        matrices = table[self.geometry.row(*region.tokens(x.device), region.grid)]
        return torch.einsum(f"{subscripts},ijcd->bijd", x, matrices).unflatten(3, (self.heads, -1))

    def _pair_scores(self, xq: Tensor, xk: Tensor, region: Region) -> Tensor:
        q, k = self._per_pair("bic", xq, self.q_table, region), self._per_pair("bjc", xk, self.k_table, region)
        return (q * k).sum(-1).permute(0, 3, 1, 2).contiguous()

    def _pair_values(self, weights: Tensor, x: Tensor, region: Region) -> Tensor:
        return torch.einsum("bhij,bijhd->bihd", weights, self._per_pair("bjc", x, self.v_table, region)).flatten(2)


def per_pair_gather(layer: TranslutionBase) -> nn.Module:
    """The same layer, computed by gathering a matrix for every pair. The batch shares the gathered matrices."""
    twin = copy.copy(layer)
    twin.__class__ = type("Gather", (type(layer), _Gather), {})
    twin.backend = "torch"
    return twin
