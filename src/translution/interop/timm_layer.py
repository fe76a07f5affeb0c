"""Any mixer as timm's `attn_layer`, for training from scratch. It needs only timm's calling convention."""

import copyreg
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from translution import checks
from translution.geometry import as_grid
from translution.layers.core.base import Grid
from translution.layers.registry import build_mixer, resolve
from translution.layers.spec import MixerSpec, parse_mixers


class _Configured(type):
    """timm insists on a class, so each set of options gets one. Having no name to be found by, it pickles as those."""

    options: tuple[Any, ...]


class TimmMixer(nn.Module):
    options: ClassVar[tuple[MixerSpec, tuple[int, ...], bool]]  # the mixer, its grid, and whether it has a class token

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        qkv_bias: bool = False,  # on by default in timm, while no mixer has these biases
        qk_norm: bool = False,
        scale_norm: bool = False,
        proj_bias: bool = True,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        norm_layer: Any = None,  # only for the two norms
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if qk_norm or scale_norm or not proj_bias:
            raise ValueError("timm_attention needs qk_norm=False, scale_attn_norm=False and proj_bias=True")
        spec, grid, class_token = self.options
        self.mixer = build_mixer(
            spec, dim, num_heads, grid, class_token=class_token, dropout=attn_drop, device=device, dtype=dtype
        )
        self.proj_drop = nn.Dropout(proj_drop)

    @property
    def proj(self) -> Any:
        """timm's name for the output projection, which its `fix_init` rescales."""
        for name in ("out", "down"):
            if hasattr(self.mixer, name):
                return getattr(self.mixer, name)
        raise ValueError(f"{type(self.mixer).__name__} has no output projection to rescale; use fix_init=False")

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if is_causal:
            raise ValueError("a layer from timm_attention cannot be made causal by a call; pass a causal attn_mask")
        batch, tokens, _ = x.shape
        if tokens != (expected := self.mixer.geometry.tokens(self.mixer.geometry.grid)):
            raise ValueError(
                f"timm passed {tokens} tokens, but timm_attention was told of {expected}: its grid must be the image's "
                "patches and its class_token the model's, with no register tokens and no patch dropout"
            )
        if attn_mask is not None:
            if attn_mask.dtype != torch.bool or (attn_mask.ndim > 2 and attn_mask.shape[-3] != 1):
                raise ValueError(
                    "attn_mask must be boolean and the same for all heads, like (batch, 1, tokens, tokens), "
                    f"got {attn_mask.dtype} of shape {tuple(attn_mask.shape)}"
                )
            attn_mask = attn_mask.expand(batch, 1, tokens, tokens)[:, 0]
        return self.proj_drop(self.mixer(x, mask=attn_mask))


def timm_attention(mixer: str, grid: Grid, *, class_token: bool = True) -> type[nn.Module]:
    """The `attn_layer` that gives every block of a timm `VisionTransformer` this mixer.

    Args:
        mixer: a mixer string, such as "alpha:sharing=clip,radius=3".
        grid: the image's patches, as (rows, columns). One number stands for a square.
        class_token: whether the model has one.

    Each block's `attn.mixer` is the ordinary layer, in timm's block. timm initialises its linear maps, the tables keep
    their own `init`, and `qkv_bias` has no effect. The convolutions and "hamburger" need `class_token=False`, here and
    in timm. Every image must have the grid given. `attn_mask` must be boolean and the same for all heads.

    Raises:
        ValueError: for `qk_norm`, `scale_attn_norm`, `proj_bias=False`, registers, patch dropout, `is_causal`, or an
            image of another grid.

    Example:
        import timm

        layer = timm_attention("depthwise", grid=14)
        model = timm.create_model("vit_tiny_patch16_224", depth=1, attn_layer=layer, pos_embed="none")
        logits = model(torch.randn(1, 3, 224, 224))  # (1, 1000)
    """
    specs = parse_mixers(mixer)
    if len(specs) != 1:
        raise ValueError(f"timm builds all blocks alike, so mixer must name one, got {mixer!r}")
    spec, sizes = resolve(specs[0]), as_grid(grid if isinstance(grid, Sequence) else (grid, grid))
    checks.flag("class_token", class_token)
    return _layer_class(spec, sizes, class_token)


def _layer_class(*options: Any) -> Any:
    return _Configured("TimmMixer", (TimmMixer,), {"options": options})


def _watch_images(model: Any, _: str, blocks: Any) -> None:
    """timm tells a layer only how many tokens there are, so the model that takes these blocks checks their shape."""
    if isinstance(blocks, nn.Sequential) and hasattr(getattr(model, "patch_embed", None), "dynamic_feat_size"):
        for grid in {part.options[1] for part in blocks.modules() if isinstance(part, TimmMixer)}:
            model.patch_embed.register_forward_pre_hook(partial(_check_grid, grid))


def _check_grid(grid: tuple[int, ...], patch_embed: Any, inputs: tuple[Tensor, ...]) -> None:
    found = patch_embed.dynamic_feat_size(inputs[0].shape[-2:])
    if len(grid) == 2 and tuple(found) != grid and math.prod(found) == math.prod(grid):
        raise ValueError(
            f"this image has {found[0]} × {found[1]} patches, but timm_attention was told of {grid[0]} × {grid[1]}"
        )


register_module_module_registration_hook(_watch_images)
copyreg.pickle(_Configured, lambda kind: (_layer_class, kind.options))
