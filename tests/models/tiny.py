"""Models small enough to build by the hundred."""

import torch

from translution import create_model

SMALL = {"dim": 16, "depth": 2, "heads": 2, "mlp_dim": 24, "dtype": torch.float64}

CAUSAL_MIXERS = [
    "attention",
    "attention:position=rope",
    "attention:position=none,max_distance=3",
    "alpha:rank=2",
    "alpha:rank=2,relative=v,rope=true",
    "alpha:rank=2,sharing=log,radius=1",
    "translution",
    "translution:relative=kv,sharing=clip,radius=2",
    "translution:max_distance=3",
    "translution+attention",
    "alpha:rank=2,max_distance=2+attention:position=rope",
]


def vit(mixer="alpha:rank=2", **options):
    sizes = {"image_size": (8, 12), "patch_size": (4, 2), "channels": 2, "classes": 5}
    return create_model("vit-a", mixer=mixer, **SMALL | sizes | options).eval()


def gpt(mixer="alpha:rank=2", **options):
    return create_model("gpt-a", mixer=mixer, **SMALL | {"context": 8, "vocab": 23} | options).eval()


def lm(mixer=None, **options):
    sizes = {"depth": 3, "context": 8, "vocab": 23, "ngrams": 101}
    return create_model("lm-a", mixer=mixer, **SMALL | sizes | options).eval()


def encoder(mixer="alpha:rank=2", **options):
    return create_model("encoder-a", mixer=mixer, **SMALL | {"context": 8, "vocab": 23} | options).eval()


def images(*size, batch=2):
    return torch.randn(batch, 2, *(size or (8, 12)), dtype=torch.float64)


def ids(tokens=8, batch=2):
    return torch.randint(23, (batch, tokens))
