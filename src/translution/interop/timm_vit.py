"""timm's `VisionTransformer` as a host."""

from functools import partial
from typing import Any

from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from translution.interop import masks
from translution.interop.depthwise_branch import DepthwiseBranch
from translution.interop.host import Converted, Host


class ConvertedTimmAttention(Converted, Attention):
    def forward(self: Any, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if self.link.is_off():
            return Attention.forward(self, x, attn_mask, is_causal)
        branch, grid, own = self.translution, self.grid_of(x), self.link.admit(x)
        if is_causal and attn_mask is not None:
            raise ValueError("got both attn_mask and is_causal=True; give one mask that is also causal")
        if isinstance(branch, DepthwiseBranch):
            sees = (
                masks.in_order if is_causal else None if attn_mask is None else partial(masks.by_pairs, attn_mask, None)
            )
            return Attention.forward(self, x, attn_mask, is_causal) + branch(*branch.project(own), grid=grid, sees=sees)
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4)
        mixed, _ = branch(
            own,
            self.q_norm(q),
            self.k_norm(k),
            v,
            scale=self.scale,
            mask=attn_mask,
            causal=is_causal,
            dropout_p=self.attn_drop.p if self.training else 0.0,
            grid=grid,
        )
        mixed = self.norm(mixed)
        return self.proj_drop(self.proj(mixed if self.gate is None else mixed * self.gate(x).sigmoid()))


def describe(model: Any) -> Host | None:
    """The host that `model` is, or None if it is not a ViT of plain attention over a grid of patches."""
    if not isinstance(model, VisionTransformer):
        return None
    vit: Any = model
    attentions: list[Any] = [getattr(block, "attn", None) for block in vit.blocks]
    if not attentions or not all(isinstance(layer, Attention) for layer in attentions):
        return None
    if not isinstance(getattr(vit.patch_embed, "proj", None), nn.Conv2d):
        return None
    if not isinstance(vit.patch_drop, nn.Identity):
        raise ValueError("this ViT drops patches, which loses their offsets: build it with patch_drop_rate=0")
    return Host(
        model,
        "timm-vit",
        attentions,
        Attention,
        ConvertedTimmAttention,
        "qkv",
        vit.embed_dim,
        attentions[0].num_heads,
        attentions[0].head_dim,
        tuple(vit.patch_embed.grid_size),
        prefix=vit.num_prefix_tokens,
        patches=vit.patch_embed.proj,
        task_heads=tuple(part for name, part in vit.named_children() if name.startswith(("head", "fc_norm"))),
    )
