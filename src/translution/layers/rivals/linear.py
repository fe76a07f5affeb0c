"""Approximations of attention at a cost linear in the tokens: Linformer and Performer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from translution import checks
from translution.geometry import Region
from translution.layers.core.base import Grid
from translution.layers.core.token_mixer import Features, TokenMixer, no_autocast, precise, query_rows
from translution.ops.relative.definition import join_heads, split_heads

_CHUNK = 128  # tokens that a causal Performer takes pair by pair
_NEVER = -1e30  # the logarithm of a padded key's weight: finite, so that differences of it are


class _LinearCost(TokenMixer):
    wants_positions = wants_class_token = True

    def __init__(self, dim: int, heads: int, grid: Grid, **host: Any) -> None:
        super().__init__(dim, heads, grid, **host)
        self.proj = nn.Linear(dim, 3 * self.heads * self.head_dim, bias=False)
        self.out = nn.Linear(self.heads * self.head_dim, dim)


class Linformer(_LinearCost):
    """Keys and values are compressed along the tokens, to `rank` of each for all heads (arXiv 2006.04768).

    The default is a quarter of the tokens, up to 256.
    """

    supports = ("class_token", "padding", "smaller")

    def __init__(self, dim: int, heads: int, grid: Grid, *, rank: int | None = None, **host: Any) -> None:
        super().__init__(dim, heads, grid, **host)
        rank = min(256, math.ceil(self.tokens / 4)) if rank is None else checks.integer("rank", rank)
        self.compress = nn.Parameter(torch.empty(2, rank, self.tokens))  # for keys, then for values
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.compress, -((3 / self.tokens) ** 0.5), (3 / self.tokens) ** 0.5)

    def why_not(self, ability: str) -> str:
        return (
            "each compressed key mixes all tokens" if ability in ("causal", "pairs") else "its weights belong to slots"
        )

    def _mix_region(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        x = features["x"]  # zero under the mask, and so in the keys and values too
        q, k, v = self.proj(x).chunk(3, -1)
        for_keys, for_values = self.compress[..., self._slots(region, x.device)[1]]
        k, v = (torch.bmm(matrix.expand(x.shape[0], -1, -1), y) for matrix, y in ((for_keys, k), (for_values, v)))
        q, k, v = (split_heads(part, self.head_dim) for part in (query_rows(q, region), k, v))
        rate = self.dropout if self.training else 0.0
        return self.out(join_heads(F.scaled_dot_product_attention(q, k, v, dropout_p=rate)))


class Performer(_LinearCost):
    """Softmax attention through positive, orthogonal random features (arXiv 2009.14794).

    There are `head_dim · ln(head_dim)` by default. They are drawn once, with the weights, and are not trained.
    """

    supports = ("causal", "class_token", "padding", "left_padding", "smaller", "larger")
    takes_documents = True

    def __init__(self, dim: int, heads: int, grid: Grid, *, features: int | None = None, **host: Any) -> None:
        super().__init__(dim, heads, grid, **host)
        usual = max(1, round(self.head_dim * math.log(self.head_dim)))
        count = usual if features is None else checks.integer("features", features)
        self.directions = nn.Parameter(torch.empty(count, self.head_dim), requires_grad=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.directions.is_meta:
            return
        count, width = self.directions.shape
        q, r = torch.linalg.qr(torch.randn(math.ceil(count / width), width, width, device="cpu"))
        unit = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT.flatten(0, 1)[:count]  # QR's own signs are biased
        self.directions.copy_(unit * torch.randn(count, width, device="cpu").norm(dim=1, keepdim=True))

    def why_not(self, ability: str) -> str:
        return "it never forms the weight of a pair"

    def _features(self, x: Tensor) -> Features:
        """The queries, the logarithms of the keys' features, and the values with a 1 that sums the weights."""
        q, k, v = (precise(split_heads(part, self.head_dim)) for part in self.proj(x).chunk(3, 2))
        k = k * self.head_dim**-0.25
        with no_autocast(x):
            log_k = k @ precise(self.directions).T - k.square().sum(-1, keepdim=True) / 2
        return {"q": q, "log_k": log_k, "v": F.pad(v, (0, 1), value=1)}

    def _mix_region(self, features: Features, region: Region, mask: Tensor | None) -> Tensor:
        log_k, v = features["log_k"], features["v"]
        if mask is not None:
            log_k = log_k.masked_fill(~mask[:, None, :, None], _NEVER)
        with no_autocast(v):
            # A factor common to a query's features cancels, so its norm is left out and a softmax may stand for exp.
            log_q = query_rows(features["q"], region) @ (precise(self.directions).T * self.head_dim**-0.25)
            if self.causal:
                stop = region.queries[1]
                sums = _prefix_sums(log_q.softmax(-1), log_k[:, :, :stop], v[:, :, :stop])
            else:
                peak = log_k.detach().amax(2, keepdim=True)
                sums = (log_q + (peak - peak.amax(3, keepdim=True))).softmax(-1) @ ((log_k - peak).exp().mT @ v)
            mixed = sums[..., :-1] / sums[..., -1:].clamp(min=1e-30)
        return self.out(join_heads(mixed).to(self.out.weight.dtype))


def _prefix_sums(q: Tensor, log_k: Tensor, v: Tensor) -> Tensor:
    """Σ_{j ≤ i} (q_i · exp(log_k_j)) v_j, up to a factor for each i. The queries are the last of the keys' tokens.

    That factor is the largest feature of any key so far. One taken over all keys would leak the future.
    """
    peak = log_k.detach().amax(3, keepdim=True)
    k, so_far, past = (log_k - peak).exp(), peak.cummax(2).values, log_k.shape[2] - q.shape[2]
    level = so_far[:, :, max(past - 1, 0)][:, :, None]  # the factor that `state` is divided by
    state = (k[:, :, :past] * (peak[:, :, :past] - level).exp()).mT @ v[:, :, :past]
    chunks = zip(q.split(_CHUNK, 2), *(x[:, :, past:].split(_CHUNK, 2) for x in (k, v, peak, so_far)), strict=True)
    sums = []
    for q, k, v, peak, so_far in chunks:
        within = (q @ k.mT) * (peak.mT - so_far).clamp(max=0).exp().tril()
        sums.append(within @ v + (q @ state) * (level - so_far).exp())
        last = so_far[:, :, -1:]
        state, level = state * (level - last).exp() + (k * (peak - last).exp()).mT @ v, last
    return torch.cat(sums, 2)
