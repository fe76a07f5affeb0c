"""Mixers in the shapes that other PyTorch code expects."""

from typing import Any

import torch
from torch import Tensor, nn

from translution import checks
from translution.layers.core.base import Mixer
from translution.layers.core.softmax import Extras, SoftmaxMixer
from translution.layers.core.tables import TranslutionBase

BLOCKED = -1e4  # an additive mask at or below this leaves a pair out


def _check_layer(layer: Any) -> Mixer:
    if not isinstance(layer, Mixer):
        raise TypeError(f"layer must be a Translution layer or come from create_mixer, got {type(layer).__name__}")
    return layer


class ChannelsFirst(nn.Module):
    """Lets a layer take `(batch, channels, *grid)` maps, as a U-Net has them, and return the same shape.

    Maps of another size work if the layer takes other grids.

    Raises:
        ValueError: for a map whose shape the layer does not take.

    Example:
        block = ChannelsFirst(DepthwiseTranslution(32, heads=2, grid=(8, 8)))
        y = block(torch.randn(4, 32, 12, 20))  # (4, 32, 12, 20)
    """

    def __init__(self, layer: Mixer) -> None:
        super().__init__()
        self.layer = _check_layer(layer)
        if layer.geometry.class_token:
            raise ValueError("a map has no class token, so ChannelsFirst needs a layer with class_token=False")

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is (batch, *grid), and True for what takes part."""
        dim, rank, grid = self.layer.dim, len(self.layer.geometry.axes), tuple(x.shape[2:])
        if x.ndim != 2 + rank or x.shape[1] != dim:
            raise ValueError(f"x must be (batch, {dim}, *grid) with {rank} axes in the grid, got {tuple(x.shape)}")
        if mask is not None and mask.shape != (x.shape[0], *grid):
            raise ValueError(f"mask must be (batch, *grid) = {(x.shape[0], *grid)}, got {tuple(mask.shape)}")
        y = self.layer(x.flatten(2).mT.contiguous(), mask=None if mask is None else mask.flatten(1), grid=grid)
        return y.mT.unflatten(2, grid).contiguous()


class _NoFusedWeights:
    """Stands where PyTorch's transformers look for the weights of their fused path, and makes them decline it."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise TypeError("AsMultiheadAttention has no in_proj or out_proj weights; its parameters are those of .layer")

    @property
    def weight(self) -> "_NoFusedWeights":
        return self

    bias = weight


class AsMultiheadAttention(nn.Module):
    """Lets a layer take the place of `nn.MultiheadAttention`, with its arguments, masks and return value.

    Inputs are (tokens, batch, dim), or (batch, tokens, dim) with `batch_first`. A call whose query, key and value are
    one tensor is self-attention. Any other is cross-attention, which needs `Translution` or `AlphaTranslution`. On
    more than one axis, the tokens must fill the layer's own grid. A causal layer stays causal whatever the call says.

    A floating-point mask is added to the scores. At −10,000 or below it leaves the pair out, also of the depthwise
    layer's window. Mixers with no softmax over pairs take only masks that leave pairs out, and return no weights. A
    padded token's own output differs from PyTorch's, since its input is zeroed. A query with no keys gives no NaN.

    Raises:
        ValueError: for a mask, a shape or a kind of attention that the layer does not take.

    Example:
        attention = AsMultiheadAttention(DepthwiseTranslution(64, 4, 10), batch_first=True)
        x = torch.randn(2, 10, 64)
        y, weights = attention(x, x, x)  # (2, 10, 64) and (2, 10, 10)
    """

    _qkv_same_embed_dim = False
    in_proj_weight = in_proj_bias = out_proj = _NoFusedWeights()

    def __init__(self, layer: Mixer, *, batch_first: bool = False) -> None:
        super().__init__()
        self.layer, self.batch_first = _check_layer(layer), checks.flag("batch_first", batch_first)
        self.embed_dim, self.num_heads = layer.dim, layer.heads

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Unlike in the layers' own masks, True marks what is left out. The weights are None if a mixer has none."""
        x, batched = self._batch_first(query), query.ndim == 3
        source = None if key is query and value is query else self._batch_first(key)
        if source is not None and not isinstance(self.layer, TranslutionBase):
            raise ValueError(f"{type(self.layer).__name__} takes no source; Translution and AlphaTranslution do")
        shape = x.shape[0], self.num_heads, x.shape[1], (x if source is None else source).shape[1]

        if is_causal and self.layer.geometry.causal:
            attn_mask = None  # the hint says that it is the causal mask, which the layer applies by itself
        elif is_causal and attn_mask is None:
            attn_mask = torch.ones(shape[2:], dtype=torch.bool, device=x.device).triu(1)
        mask, bias = _convert_masks(key_padding_mask, attn_mask, shape, batched, x.dtype)

        if isinstance(self.layer, SoftmaxMixer):
            extras = Extras(None if value is key else self._batch_first(value), bias, need_weights)
            masks = {"mask": mask} if source is None else {"source": source, "source_mask": mask}
            result = self.layer(x, **masks, extras=extras)
            y, weights = result if need_weights else (result, None)
        else:
            if bias is not None:
                torch._assert_async(~bias.any(), "this mixer has no scores to add a mask to; use 0 and -inf alone")
            y, weights = self.layer(x, mask=mask), None
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if not batched:
            return y[0], None if weights is None else weights[0]
        return y if self.batch_first else y.transpose(0, 1), weights

    def _batch_first(self, x: Tensor) -> Tensor:
        if x.is_nested:
            raise TypeError("AsMultiheadAttention takes no nested tensors; pad them, and pass key_padding_mask")
        return x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)


def _convert_masks(
    padding: Tensor | None, pairs: Tensor | None, shape: tuple[int, ...], batched: bool, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """PyTorch's two masks as a layer's mask, and as whatever else they add to the scores."""
    batch, heads, queries, keys = shape
    terms = []
    if padding is not None:
        _check_mask("key_padding_mask", padding, [(batch, keys) if batched else (keys,)])
        terms.append(padding.reshape(batch, 1, 1, keys))
    if pairs is not None:
        _check_mask("attn_mask", pairs, [(queries, keys), (batch * heads, queries, keys)])
        terms.append(pairs[None, None] if pairs.ndim == 2 else pairs.reshape(shape))
    if not terms:
        return None, None
    first, *others = (term.to(dtype) if term.is_floating_point() else term.to(dtype) * BLOCKED * 2 for term in terms)
    added = sum(others, first)
    allowed = (added > BLOCKED).any(1)
    bias = added.clamp(min=2 * BLOCKED).where(allowed[:, None], 0)
    needs_bias = added.shape[1] > 1 or any(term.is_floating_point() for term in terms)
    if needs_bias and bias.is_cpu and not (torch.compiler.is_compiling() or bias.requires_grad):
        needs_bias = bool(bias.any())  # the kernels take no bias. On a GPU, asking would stall it.
    return allowed[:, 0] if pairs is None else allowed.expand(batch, queries, keys), bias if needs_bias else None


def _check_mask(name: str, mask: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be boolean or floating point, got {mask.dtype}")
    if tuple(mask.shape) not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {tuple(mask.shape)}")
