"""Refusing a model that cannot fit, before it is allocated."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from translution.layers.registry import describe_mixers, resolve
from translution.layers.spec import MixerSpec
from translution.memory import free_memory, in_bytes
from translution.models.base import Model
from translution.models.build import build_empty
from translution.models.config import ModelConfig


def check_memory(model: Model, *, copies: float = 1, device: torch.device | str = "cpu", purpose: str = "") -> None:
    """Raises MemoryError, naming a smaller model, unless `copies` times the parameters fit in what `device` has free.

    Call it on a model that is still on the meta device. Training with AdamW takes 4 copies, or 4 / ranks when
    sharded; say so in `purpose`, as in "to train with AdamW". Activations are not counted.
    """
    device = torch.device(device)
    free = free_memory(device)
    count = _count(model)
    needed = copies * sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    if free is None or needed <= free:
        return
    advice = "no smaller mixer or width fits; reduce the input size, vocabulary or classes"
    for choice, config in _smaller(model.config):
        smaller = _count(build_empty(config))
        if needed * smaller / count <= free:
            advice = f"{choice} would have {smaller:,} parameters and need {in_bytes(needed * smaller / count)}"
            break
    raise MemoryError(
        f"this {model.config.family} has {count:,} parameters and needs {in_bytes(needed)}{purpose and ' ' + purpose}, "
        f"but {device} has {in_bytes(free)} free; {advice}"
    )


def _smaller(config: ModelConfig) -> Iterator[tuple[str, ModelConfig]]:
    """Smaller models, the least changed first."""
    alpha = [
        resolve(MixerSpec("alpha", spec.options)) if spec.name == "translution" else spec for spec in config.mixers
    ]
    shared = [
        resolve(MixerSpec(spec.name, {**spec.options, "sharing": "log", "radius": 2}))
        if spec.options.get("sharing") in ("none", "absolute")
        else spec
        for spec in alpha
    ]
    for mixers in (alpha, shared):
        yield f"mixer {describe_mixers(mixers)!r}", replace(config, mixers=tuple(mixers))
    for dim in (768, 384, 192, 64):
        if dim < config.dim:
            mixers = shared[:12]
            choice = f"mixer {describe_mixers(mixers)!r} with dim {dim}, heads {dim // 64} and depth {len(mixers)}"
            yield choice, replace(config, dim=dim, heads=dim // 64, head_dim=64, mlp_dim=4 * dim, mixers=tuple(mixers))


def _count(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
