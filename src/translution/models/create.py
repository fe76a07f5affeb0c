"""Models by name."""

from collections.abc import Sequence
from typing import Any

import torch

from translution.mixers.registry import resolve_mixers
from translution.mixers.spec import MAX_BLOCKS
from translution.models.base import Model
from translution.models.build import build_empty
from translution.models.config import CONFIGS, bounded_integer
from translution.models.memory import check_memory
from translution.models.names import FAMILY_DEFAULTS, MODELS


def create_model(
    name: str,
    *,
    mixer: str | Sequence[str] | None = None,
    dim: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    head_dim: int | None = None,
    mlp_dim: int | None = None,
    positions: str = "auto",
    norm: str = "own",
    dropout: float = 0.0,
    backend: str = "auto",
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """Builds a freshly initialised ViT, GPT, text encoder or model of points.

    `name` is "vit-", "gpt-" or "encoder-" and a size (a, b, c, base or large), or another of `list_models()`. `dim`,
    `depth` and `heads` override the size's own; `head_dim` defaults to `dim // heads` and `mlp_dim` to `4 * dim`.
    `mixer` is a string such as "alpha:rank=4", a hybrid such as "translution*2+attention*4", or a list with one per
    block; the default is "alpha", or a named model's own. `positions="auto"` adds learned positions if a block asks
    for them; "learned" and "none" override it. `norm="own"` gives each block the norms of its mixer's paper; "pre" and
    "post" override it.

    A ViT also takes `image_size=224`, `patch_size=16` (each one size, or one per axis), `channels=3`, `classes=1000`,
    `stem="patch"` (or "linear" or "polyphase") and `pool="auto"` (or "class" or "mean"). A GPT takes `context=160` and
    `vocab=50257`. An encoder takes those two, `classes=None`, `pool="mean"`, `segments=0` and `projected=False`.
    "points-a", "-b" and "-c" take `channels=119`, `classes=1`, `cutoff=5.0`, `axes=3`, `symmetry="rotation"` and
    `pool="sum"` (or "mean"); their mixers are "translution" and "attention".

    Raises MemoryError, before allocating, if the weights cannot fit on the device.
    """
    if not isinstance(name, str) or name not in MODELS:
        raise ValueError(f"unknown model {name!r}; expected one of {', '.join(MODELS)}")
    named = MODELS[name]
    family = named["family"]
    defaults = {key: named.get(key, default) for key, default in FAMILY_DEFAULTS[family].items()}
    for key in options.keys() - defaults.keys():
        expected = [*defaults, *(create_model.__kwdefaults__ or ())]
        raise TypeError(f"{name} has no option {key!r}; expected one of {', '.join(expected)}")
    dim = bounded_integer("dim", named["dim"] if dim is None else dim)
    depth = bounded_integer("depth", named["depth"] if depth is None else depth, most=MAX_BLOCKS)
    heads = bounded_integer("heads", named["heads"] if heads is None else heads)
    if head_dim is None and heads > dim:
        raise ValueError(f"dim {dim} cannot be split among {heads} heads; use fewer heads, or give head_dim")
    config = CONFIGS[family](
        dim=dim,
        heads=heads,
        head_dim=dim // heads if head_dim is None else head_dim,
        mlp_dim=4 * dim if mlp_dim is None else mlp_dim,
        dropout=dropout,
        positions=positions,
        norm=norm,
        mixers=resolve_mixers(named["mixer"] if mixer is None else mixer, depth, points=family == "points"),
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
