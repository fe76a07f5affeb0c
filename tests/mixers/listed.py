"""Every mixer in the registry and its variants, with weights under which each of them mixes."""

from functools import cache

import torch

from translution import create_mixer, list_mixers

VARIANTS = [
    *(f"attention:position={position}" for position in ("none", "rope", "shaw", "swin", "convit")),
    "attention:position=swin,radius=2",
    "attention:position=rope,taps=4",
    "attention:position=shaw,taps=3",
    "depthwise:radius=1,rope=false,max_distance=2",
    "depthwise:radius=7,kv_heads=1",
    "depthwise:conv=false",
    *(f"synthesizer:kind={kind}" for kind in ("random", "fixed", "factorised-dense", "factorised-random")),
    "synthesizer:kind=dense/random/dot",
    "gmlp:matrix=dense",
    "lightconv:taps=4,dilation=2",
]
EVERY = [*list_mixers(), *VARIANTS]


@cache
def able(ability):
    return [mixer for mixer in EVERY if ability in create_mixer(mixer, 8, 2, 8, device="meta").supports]


def unable(ability):
    return [mixer for mixer in EVERY if mixer not in able(ability)]


@torch.no_grad()
def shaken(module, size=0.2):
    """Several mixers start with no mixing at all, which would pass any test of causality."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.add_(size * torch.randn_like(parameter))
    return module.eval()


def layer(mixer, grid=8, dim=8, heads=2, **options):
    return shaken(create_mixer(mixer, dim, heads, grid, **{"dtype": torch.float64} | options))


def tokens(count=8, batch=2, dim=8):
    return torch.randn(batch, count, dim, dtype=torch.float64)
