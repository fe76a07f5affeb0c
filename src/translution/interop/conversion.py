"""Gives a pretrained transformer a relative branch: α's, or the depthwise layer's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import nn

from translution import checks, memory
from translution.interop.branch import OPTIONS, AnyBranch, build_branch, default_options
from translution.interop.host import Converted, Host, Link
from translution.layers.registry import resolve
from translution.layers.spec import MixerSpec, parse_mixers

Model = TypeVar("Model", bound=nn.Module)

SUPPORTED = (
    "Hugging Face GPT-2, Llama, Mistral, Qwen2, Qwen3, Gemma, BERT, RoBERTa, DistilBERT, Whisper, ViT, DINOv2, CLIP "
    "and SigLIP, and timm's VisionTransformer"
)
DEFAULT_SHARE = 0.05  # the default rank shrinks until the branches are at most this share of the host

_LIBRARIES = {"transformers": "families", "timm": "timm_vit"}
_UNFIT_PEFT = ("PREFIX_TUNING", "CARTRIDGE", "ADAPTION_PROMPT")  # they fill the cache, or replace the attention


def convert(
    pretrained: Model,
    mixer: str | Sequence[str] | None = None,
    layers: Iterable[int] | None = None,
    *,
    freeze: bool = False,
) -> Model:
    """Adds a relative branch to a model's attention, in place, and returns the model.

    Its output stays the same until the branch is trained. If this raises, the model is as it was.

    Args:
        pretrained: a Hugging Face GPT-2, Llama, Mistral, Qwen2, Qwen3, Gemma, BERT, RoBERTa, DistilBERT, Whisper, ViT,
            DINOv2, CLIP or SigLIP with any head, or timm's `VisionTransformer`. It may be wrapped by PEFT. Of a
            multimodal model such as Gemma 3 or LLaVA, the language model is converted.
        mixer: "depthwise" or "alpha", with any options as in "alpha:rank=8,radius=16"; or one for each of `layers`.
            The default is "depthwise" for text and sound, and "alpha" for images. Options left out suit the host.
        layers: the indices of the blocks to convert, or all. Negative ones count back. A later call may add others.
        freeze: leave only the branches trainable.

    Raises:
        TypeError: for a model of no supported family, or a block whose attention is patched.
        ValueError: for a bad option, a block that is already converted, or a PEFT method that cannot work.

    Example:
        from transformers import GPT2Config, GPT2LMHeadModel

        model = convert(GPT2LMHeadModel(GPT2Config(n_embd=24, n_layer=2, n_head=2)), "depthwise", freeze=True)
    """
    checks.flag("freeze", freeze)
    host = find_host(pretrained, to_change=True)
    indices = _indices(layers, len(host.attentions))
    specs = parse_mixers(("alpha" if host.patches else "depthwise") if mixer is None else mixer)
    if len(specs) == 1 and (mixer is None or (isinstance(mixer, str) and "*" not in mixer)):
        specs *= len(indices)
    if len(specs) != len(indices):
        raise ValueError(f"mixer {mixer!r} names {len(specs)} block(s), but {len(indices)} are to be converted")
    branches = {i: build_branch(host, _options(host, spec)) for i, spec in zip(indices, specs, strict=True)}
    allocate(host, branches)
    attach(host, branches)
    if freeze:
        freeze_host(host)
    return pretrained


def find_host(model: Any, *, to_change: bool = False) -> Host:
    """The supported model inside any PEFT, `torch.compile` and data-parallel wrappers."""
    wrapper: Any = None
    while isinstance(model, nn.Module):
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            if to_change:
                raise TypeError(f"{type(model).__name__} would not see the new parameters: convert before wrapping")
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif hasattr(type(model), "get_base_model"):
            wrapper, model = model, model.get_base_model()  # type: ignore[operator]
            methods = {getattr(config.peft_type, "value", "") for config in wrapper.peft_config.values()}
            if unfit := methods.intersection(_UNFIT_PEFT):
                raise ValueError(f"PEFT's {min(unfit)} does not work on a converted model; LoRA and most others do")
        else:
            break
    origins = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    for library, module in _LIBRARIES.items():
        if library in origins and (host := import_module(f"translution.interop.{module}").describe(model)):
            return replace(host, wrapper=wrapper)
    raise TypeError(f"{type(model).__name__} is not a supported host; expected one of {SUPPORTED}")


def hosts_in(model: nn.Module) -> Iterator[Host]:
    """The supported models that `model` is or holds, from the outside in."""
    for part in model.modules():
        with suppress(TypeError):
            yield find_host(part)


def _indices(layers: Iterable[int] | None, depth: int) -> list[int]:
    if layers is not None and (not isinstance(layers, Iterable) or isinstance(layers, str)):
        raise TypeError(f"layers must be a list of block indices, such as [0, -1], got {layers!r}")
    given = list(range(depth) if layers is None else layers)
    for index in given:
        if isinstance(index, bool) or not isinstance(index, Integral):
            raise TypeError(f"layers must hold integers, got {index!r}")
        if not -depth <= index < depth:
            raise ValueError(f"layers names block {index}, but the model has blocks 0 to {depth - 1}")
    indices = [int(index) % depth for index in given]
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"layers must name at least one block and none twice, got {given}")
    return indices


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _options(host: Host, spec: MixerSpec) -> dict[str, Any]:
    if spec.name not in OPTIONS:
        raise ValueError(f"convert takes an 'alpha' mixer or a 'depthwise' one, got {spec.name!r}")
    for key in spec.options:
        if key not in OPTIONS[spec.name]:
            raise ValueError(f"convert has no mixer option {key!r}; expected one of {', '.join(OPTIONS[spec.name])}")
    options, room = (
        default_options(spec.name, len(host.grid)),
        DEFAULT_SHARE * _count(host.model) / len(host.attentions),
    )
    while options["rank"] > 1 and _count(build_branch(host, options)) > room:
        options["rank"] -= 1
    # The depthwise layer itself has no rank.
    checked = resolve(MixerSpec("alpha", spec.options)).options
    given = {key: value for key, value in checked.items() if key in spec.options}
    return {**options, **({"radius": None} if given.get("sharing") == "none" else {}), **given}


def allocate(host: Host, branches: Mapping[int, AnyBranch]) -> None:
    """Checks that each block can take its branch, and initialises that on the block's device. The host is untouched."""
    for index, branch in branches.items():
        layer = host.attentions[index]
        if isinstance(layer, Converted):
            raise ValueError(f"block {index} is already converted; leave it out of layers, or start from a fresh copy")
        if type(layer) is not host.plain or ("forward" in vars(layer) and not hasattr(layer, "_hf_hook")):
            raise TypeError(
                f"block {index}'s attention is a wrapped or patched {type(layer).__name__}; "
                f"convert needs a plain {host.plain.__name__}"
            )
        if hasattr(layer, "_hf_hook") and host.weight(index).is_meta:
            raise ValueError(f"block {index} is offloaded; load the model with a device_map that keeps it on a device")
        floats = (p for p in (host.weight(index), *host.model.parameters()) if p.is_floating_point())
        # As with LoRA, 16 bits would round the updates away, and AdamW's squares would underflow.
        branch.to(torch.promote_types(next(p.dtype for p in floats if p.element_size() > 1), torch.float32))
    for device in {host.weight(index).device for index in branches}:
        here = [branch for index, branch in branches.items() if host.weight(index).device == device]
        size = sum(parameter.nbytes for branch in here for parameter in branch.parameters())
        memory.require(size, device, "the added branches", "sharing=log, a smaller radius or a smaller rank")
        for branch in here:
            branch.to_empty(device=device).reset_parameters()


def attach(host: Host, branches: Mapping[int, AnyBranch]) -> None:
    link = next((layer.link for layer in host.attentions if isinstance(layer, Converted)), None)
    import_module("translution.interop.folders.saving").keep_branches(host, first=link is None)
    if link is None:
        link = Link(host.model)
        host.prepare()
        if host.patches is not None:
            host.patches.register_forward_hook(link.note_grid)
    link.wrapper = link.wrapper if host.wrapper is None else host.wrapper
    for index, branch in branches.items():
        layer = host.attentions[index]
        layer.__class__ = host.converted
        layer.translution, layer.link, layer.prefix = branch.train(layer.training), link, host.prefix
        if hasattr(layer, "_old_forward"):  # where a device_map's hook keeps the method that it wraps
            layer._old_forward = host.converted.forward.__get__(layer)


def freeze_host(host: Host) -> None:
    host.model.requires_grad_(False)
    for branch in host.branches().values():
        branch.requires_grad_(True)
