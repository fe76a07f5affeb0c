"""The host's weights that an adapter depends on: the heads that it saves, and samples by which it knows the rest."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from translution.interop.host import Host

SAMPLES = 64  # entries of each block's query projection
FINGERPRINT = 8  # entries of every other weight
TOLERANCE = 2**-7  # their relative distance; rounding to bfloat16 moves them by at most half of this


def own_keys(host: Host) -> dict[str, str]:
    """From each of the host's parameters' keys before PEFT wrapped it to its key now. Tied weights count once."""
    added = [name for name, part in host.model.named_modules() if type(part).__module__.startswith("peft.")]
    wrapped, keys = {f"{name}." for name in added}, {}
    for key, _ in host.model.named_parameters():
        places = [match.end() for match in re.finditer(r"\.", key) if key[: match.end()] in wrapped]
        if ".translution." not in key and all(re.match("base_layer|original_module", key[at:]) for at in places):
            keys[re.sub(r"\.(base_layer|original_module)\b", "", key)] = key
    return keys


def head_keys(host: Host) -> dict[str, str]:
    """Those of the heads, which loading the host again may draw anew.

    A frozen weight that transformers marks as read from a checkpoint is left out. So is a frozen vocabulary projection.
    """
    named, vocabulary = (
        dict(host.model.named_parameters()),
        getattr(host.model, "get_output_embeddings", lambda: None)(),
    )
    in_heads = {id(p) for part in host.task_heads for p in part.parameters()}
    embeddings = host.model.get_input_embeddings() if vocabulary is not None else None  # type: ignore[operator]
    in_heads -= {id(getattr(embeddings, "weight", None))}
    marked = any(getattr(p, "_is_hf_initialized", False) for p in named.values())

    def may_differ(p: Tensor) -> bool:
        loaded = getattr(p, "_is_hf_initialized", False) if marked else p is getattr(vocabulary, "weight", None)
        return id(p) in in_heads and (p.requires_grad or not loaded)

    return {plain: key for plain, key in own_keys(host).items() if may_differ(named[key])}


def query_samples(host: Host, state: Mapping[str, Tensor]) -> Tensor:
    keys = {id(p): key for key, p in host.model.named_parameters()}
    weights = [host.weight(index) for index in range(len(host.attentions))]
    return torch.stack([_sampled(state.get(keys.get(id(x), ""), x), SAMPLES) for x in weights])


def fingerprints(host: Host, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    held = {plain: state[key] for plain, key in own_keys(host).items() if key in state}
    usable = (key for key, x in held.items() if x.is_floating_point() and x.numel() and not x.is_meta)
    return {key: _sampled(held[key], FINGERPRINT) for key in usable}


def is_close(found: Tensor, saved: Tensor) -> bool:
    return bool(torch.dist(found, saved) <= TOLERANCE * saved.norm() + 1e-6)


def _sampled(x: Tensor, count: int) -> Tensor:
    return x.detach().flatten()[torch.arange(count) * (x.numel() - 1) // (count - 1)].float().cpu()
