"""Models by name."""

from collections.abc import Sequence
from typing import Any

import torch

from translution.mixers.registry import resolve_mixers
from translution.mixers.spec import MAX_BLOCKS
from translution.models.base import Model
from translution.models.build import build_empty
from translution.models.config import CONFIGS, whole
from translution.models.memory import check_memory

# dim, depth, heads. The paper's "b" is not ViT-Base.
SIZES = {"a": (192, 6, 3), "b": (192, 12, 3), "c": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}

FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"image_size": 224, "patch_size": 16, "channels": 3, "classes": 1000, "stem": "patch"},
    "gpt": {"context": 160, "vocab": 50257},
}


def list_models() -> list[str]:
    return [f"{family}-{size}" for family in FAMILY_DEFAULTS for size in SIZES]


def create_model(
    name: str,
    *,
    mixer: str | Sequence[str] = "alpha",
    dim: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    head_dim: int | None = None,
    mlp_dim: int | None = None,
    positions: str = "auto",
    dropout: float = 0.0,
    backend: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """Builds a freshly initialised ViT or GPT.

    `name` is "vit-" or "gpt-" and a size: a, b, c, base or large. `dim`, `depth` and `heads` override the size's own;
    `head_dim` defaults to `dim // heads` and `mlp_dim` to `4 * dim`. `mixer` is a string such as "alpha:rank=4", a
    hybrid such as "translution*2+attention*4", or a list with one per block. `positions="auto"` adds learned
    positions if a block asks for them; "learned" and "none" override it.

    A ViT also takes `image_size=224`, `patch_size=16` (each one size, or one per axis), `channels=3`, `classes=1000`
    and `stem="patch"` (or "linear" or "polyphase"). A GPT also takes `context=160` and `vocab=50257`.

    Raises MemoryError, before allocating, if the weights cannot fit on the device.
    """
    if name not in list_models():
        raise ValueError(f"unknown model {name!r}; expected one of {', '.join(list_models())}")
    family, _, size = name.partition("-")
    defaults = FAMILY_DEFAULTS[family]
    for key in options.keys() - defaults.keys():
        expected = [*defaults, *(create_model.__kwdefaults__ or ())]
        raise TypeError(f"{name} has no option {key!r}; expected one of {', '.join(expected)}")
    dim = whole("dim", SIZES[size][0] if dim is None else dim)
    depth = whole("depth", SIZES[size][1] if depth is None else depth, most=MAX_BLOCKS)
    heads = whole("heads", SIZES[size][2] if heads is None else heads)
    if head_dim is None and heads > dim:
        raise ValueError(f"dim {dim} cannot be split among {heads} heads; use fewer heads, or give head_dim")
    config = CONFIGS[family](
        dim=dim,
        heads=heads,
        head_dim=dim // heads if head_dim is None else head_dim,
        mlp_dim=4 * dim if mlp_dim is None else mlp_dim,
        dropout=dropout,
        positions=positions,
        mixers=resolve_mixers(mixer, depth),
        **defaults | options,
    )
    device = torch.get_default_device() if device is None else torch.device(device)
    model = cast(build_empty(config, backend=backend), dtype)
    if device.type == "meta":
        return model
    check_memory(model, device=device)
    return model.to_empty(device=device).init_weights()


def cast(model: Model, dtype: torch.dtype | None) -> Model:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
    return model if dtype is None else model.to(dtype)
