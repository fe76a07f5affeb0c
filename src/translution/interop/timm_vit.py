"""timm's `VisionTransformer` as a host."""

from typing import Any

from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from translution.interop.host import Converted, Host


class _Grids:
    """A hook on the patch projection. timm tells its blocks only the number of tokens, so this notes their grid.

    It keeps the latest grid of each size, as checkpointing may recompute a block after other images have passed.
    """

    def __init__(self) -> None:
        self.by_patches: dict[int, tuple[int, int]] = {}

    def __call__(self, module: nn.Module, args: Any, patches: Tensor) -> None:
        height, width = patches.shape[-2:]
        self.by_patches[height * width] = height, width


class ConvertedTimmAttention(Converted, Attention):
    grids: _Grids

    def forward(self: Any, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        geometry = self.translution.geometry
        grid = self.grids.by_patches.get(x.shape[1] - geometry.class_token, geometry.grid)
        if geometry.tokens(grid) != x.shape[1]:
            raise ValueError(f"a converted block needs all {geometry.tokens(grid)} tokens, got {x.shape[1]}")
        if is_causal and attn_mask is not None:
            raise ValueError("got both attn_mask and is_causal=True; give one mask that is also causal")
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4)
        mixed, _ = self.translution(
            x,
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
    if vit.num_prefix_tokens > 1:
        raise ValueError(
            f"this ViT has {vit.num_prefix_tokens} class, register or distillation tokens; convert takes at most one"
        )
    if not isinstance(vit.patch_drop, nn.Identity):
        raise ValueError("this ViT drops patches, which loses their offsets: build it with patch_drop_rate=0")

    def prepare() -> None:
        grids = _Grids()
        vit.patch_embed.proj.register_forward_hook(grids)
        for layer in attentions:
            layer.grids = grids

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
        class_token=vit.num_prefix_tokens == 1,
        prepare=prepare,
    )
