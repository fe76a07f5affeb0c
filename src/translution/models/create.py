"""Models by name."""

from collections.abc import Sequence
from typing import Any

import torch

from translution.layers.registry import resolve_mixers
from translution.layers.spec import MAX_BLOCKS
from translution.models.base import Model
from translution.models.build import build_empty
from translution.models.config import CONFIGS, bounded_integer
from translution.models.memory import check_memory
from translution.models.names import FAMILY_DEFAULTS, MODELS, default_mixer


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
    """Builds a freshly initialised ViT, pyramid, language model, text encoder, encoder-decoder or model of points.

    Args:
        name: "vit-", "gpt-" or "encoder-" and a size (a, b, c, base or large); "lm-", "pyramid-", "seq2seq-" or
            "convs2s-" and a size up to base; or another of `list_models()`.
        mixer: a string such as "alpha:rank=4", a hybrid such as "translution*2+attention*4", or a list with one per
            block. The default is "alpha", or a named model's own.
        dim, depth, heads: override the size's own. A model has at most 1,024 blocks.
        head_dim, mlp_dim: by default `dim // heads` and `4 * dim`.
        positions: "auto" adds learned positions if a block asks for them. "learned" and "none" override it.
        norm: "own" gives each block the norms of its mixer's paper. "pre" and "post" override it.
        dropout: on the embedded tokens, the attention weights, the MLP's hidden layer and both residual branches.
        backend: that of every Translution block that names none itself.

    ViT options:
        image_size, patch_size: 224 and 16. Each is one size for a square, or one per axis: three for volumes.
        channels, classes: 3 and 1000.
        stem: "patch" (the default), "linear", "polyphase" or "polyphase-conv".
        pool: "class" reads a class token and "mean" the mean of the patches. The default, "auto", is "class" if
            every block's paper has one.

    Pyramid options:
        image_size, channels, classes: as for a ViT. The size only decides the next three, and the mixers' grids.
        stride, stages: that of the stem, and how many maps follow. By default the last is 4 to 7 places a side.
        downsample: a stage pools "before" or "after" its first convolution. "after" is dearer and generalises better,
            and is the default of a classifier with a `dim` over 128 and a `stride` of 2 on two axes.
        pool: "both" (the default) adds the "mean" and the "max" of the last map. "none" adds a decoder, and gives
            logits for each pixel.
        views: 1. With 2 it also learns mirror images, through a head of their own, and answers with the mean of both.

    GPT, lm and encoder options:
        context, vocab: 160 and 50257. An lm's vocab follows its size.
        block: "paper", or "lean" as in an lm: norms with no weights, ReLU², output projections that start at zero.
        ngrams: rows of a hashed table that embeds the last two and three tokens. Only an lm has one by default.

    Encoder options:
        classes: None (the default) predicts tokens, through the embedding and a `token_bias`. 0 gives pooled features.
        pool: "mean" (the default) of the unmasked tokens, or "first", through a `pooler` and tanh as in BERT.
        segments: 0, the number of learned vectors for kinds of token. A call's `segments` picks each token's.
        projected: False. True adds a Linear `projection` after the embeddings' LayerNorm, as in FNet.

    Encoder-decoder options:
        context, vocab: 160 and 4097, of which the last id ends a text. `depth` counts both sides, the encoder first.

    Points options:
        channels, classes: 119 elements or features, and 1 output.
        cutoff, axes, symmetry: 5.0, 3 and "rotation", as in `PointTranslution`.
        pool: "sum" (the default) or "mean".
        states: 0, the numbers that a call's `state` gives for each example, such as for its charge and spin.
        core, nuclei, unit: none. For every two elements the distance within which ZBL's repulsion is added, each
            element's atomic number, and the output's unit in eV.

    Raises:
        ValueError: for an unknown name or mixer, or a value that does not fit.
        MemoryError: before allocating, if the weights cannot fit on the device. It names a model that would.

    Example:
        model = create_model("vit-a", mixer="depthwise", depth=2, image_size=32, patch_size=4, classes=10)
        logits = model(torch.randn(2, 3, 32, 32))  # (2, 10)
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
        mixers=resolve_mixers(default_mixer(name, depth) if mixer is None else mixer, depth, points=family == "points"),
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
