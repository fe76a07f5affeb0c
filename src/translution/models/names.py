"""The models that `create_model` knows by name. Imports no torch."""

from typing import Any

from translution.checks import one_of

# dim, depth, heads. The paper's "b" is not ViT-Base.
SIZES = {"a": (192, 6, 3), "b": (192, 12, 3), "c": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}

# dim, depth, heads, vocab, ngrams
LM_SIZES = {
    "a": (128, 4, 2, 4096, 16_384),
    "b": (256, 6, 4, 8192, 32_768),
    "c": (384, 12, 6, 8192, 32_768),
    "base": (768, 12, 12, 16_384, 32_768),
}

# dim, depth, heads
PYRAMID_SIZES = {"a": (128, 2, 4), "b": (256, 4, 8), "c": (384, 6, 12), "base": (768, 12, 24)}

# dim, depth of both sides together, heads
SEQ2SEQ_SIZES = {"a": (128, 4, 4), "b": (256, 6, 4), "c": (384, 12, 6), "base": (512, 12, 8)}

_TEXT = {"context": 160, "vocab": 50257, "block": "paper", "ngrams": 0}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"image_size": 224, "patch_size": 16, "channels": 3, "classes": 1000, "stem": "patch", "pool": "auto"},
    "pyramid": {
        "image_size": 224,
        "channels": 3,
        "classes": 1000,
        "stride": None,
        "stages": None,
        "downsample": None,
        "pool": "both",
        "views": 1,
    },
    "gpt": _TEXT,
    "encoder": {**_TEXT, "classes": None, "pool": "mean", "segments": 0, "projected": False},
    "seq2seq": {"context": 160, "vocab": 4097, "block": "lean", "ngrams": 0},
    "convs2s": {"context": 160, "vocab": 4097},
    "points": {"channels": 119, "classes": 1, "cutoff": 5.0, "axes": 3, "symmetry": "rotation", "pool": "sum"}
    | {"states": 0, "core": (), "nuclei": (), "unit": 1.0},
}


def _rival(mixer: str, dim: int, depth: int, **options: Any) -> dict[str, Any]:
    return {"mixer": mixer, "dim": dim, "depth": depth, "heads": dim // 64, **options}


def _mostly_near(depth: int) -> str:
    """`depthwise` in the last block but one and in every third before it, and `near` in the rest."""
    far = range(depth - 2 if depth > 2 else depth - 1, -1, -3)
    return "+".join("depthwise" if index in far else "near" for index in range(depth))


def _both_sides(depth: int) -> str:
    """An lm's plan in the encoder, and in the decoder."""
    return "+".join(_mostly_near(own) for own in (depth // 2, depth - depth // 2) if own)


_IMAGES = {"family": "vit", "stem": "linear"}
_LM = {"family": "gpt", "mixer": _mostly_near, "block": "lean"}
_FNET = {"family": "encoder", "context": 512, "vocab": 32_000, "classes": 0, "pool": "first", "segments": 4}

MODELS: dict[str, dict[str, Any]] = {
    **{
        f"{family}-{size}": {"family": family, "mixer": "alpha", "dim": dim, "depth": depth, "heads": heads}
        for family in ("vit", "gpt", "encoder")
        for size, (dim, depth, heads) in SIZES.items()
    },
    **{
        f"lm-{size}": _LM | dict(zip(("dim", "depth", "heads", "vocab", "ngrams"), sizes, strict=True))
        for size, sizes in LM_SIZES.items()
    },
    **{
        f"pyramid-{size}": {"family": "pyramid", "mixer": "conv", "dim": dim, "depth": depth, "heads": heads}
        for size, (dim, depth, heads) in PYRAMID_SIZES.items()
    },
    **{
        f"{family}-{size}": {"family": family, "mixer": mixer, "dim": dim, "depth": depth * deeper, "heads": heads}
        for family, mixer, deeper in (("seq2seq", _both_sides, 1), ("convs2s", "convs2s", 2))
        for size, (dim, depth, heads) in SEQ2SEQ_SIZES.items()
    },
    "mlp-mixer-s16": _rival("mlp-mixer", 512, 8, **_IMAGES),
    "mlp-mixer-b16": _rival("mlp-mixer", 768, 12, **_IMAGES),
    "ffn-stack-tiny": _rival("ffn-stack", 192, 12, **_IMAGES),
    "ffn-stack-base": _rival("ffn-stack", 768, 12, **_IMAGES),
    "resmlp-s12": _rival("resmlp", 384, 12, **_IMAGES),
    "resmlp-s24": _rival("resmlp:scale=1e-05", 384, 24, **_IMAGES),
    "gmlp-ti": _rival("gmlp", 128, 30, **_IMAGES),
    "gmlp-s": _rival("gmlp", 256, 30, **_IMAGES),
    "fnet-base": _rival("fnet", 768, 12, projected=True, **_FNET),
    **{
        f"points-{size}": {"family": "points", "mixer": "translution", "dim": dim, "depth": depth, "heads": dim // 16}
        for size, dim, depth in (("a", 64, 3), ("b", 128, 4), ("c", 256, 6))
    },
}


def list_models() -> list[str]:
    """The names that `create_model` takes.

    Example:
        assert "vit-a" in list_models()
    """
    return list(MODELS)


def default_mixer(name: str, depth: int) -> str:
    """The mixer string of a named model that has `depth` blocks."""
    mixer = MODELS[name]["mixer"]
    return mixer(depth) if callable(mixer) else mixer


def family_of(name: str) -> str:
    return MODELS[one_of("model", name, MODELS)]["family"]
