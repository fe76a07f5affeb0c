"""Checkpoints of the paper's own code, github.com/hehefan/Translution."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from translution.checks import one_of
from translution.layers.registry import resolve
from translution.layers.spec import MixerSpec
from translution.models.build import assemble, build_empty
from translution.models.config import GPTConfig, ModelConfig, ViTConfig, bounded_integer, per_axis

REVISIONS = ("2025-10", "2025-12")

# Our modules, and the authors' names for them.
_VIT = {
    "stem.patch_norm": "to_patch_embedding.1",
    "stem.proj": "to_patch_embedding.2",
    "stem.norm": "to_patch_embedding.3",
    "head": "mlp_head",
    "norm": "stack.norm",
}
_GPT = {"norm": "stack.norm", "head_norm": "norm"}
_BLOCK = {"mixer_norm": "0.norm", "mlp_norm": "1.net.0", "mlp.up": "1.net.1", "mlp.down": "1.net.4"}


class _Checkpoint:
    """The authors' tensors. Each is taken once, so that whatever is left over can be reported."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"expected a state dict, got {type(state).__name__}; read a file with torch.load first")
        state = state.get("state_dict", state)
        self.tensors: dict[str, Tensor] = {}
        for key, value in state.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"expected a state dict of tensors, but {key!r} is {type(value).__name__}")
            key = re.sub(r"^(module\.|_orig_mod\.)+", "", key)
            self.tensors[re.sub(r"^(transformer|translution)\.", "stack.", key)] = value.detach()

    def __contains__(self, key: str) -> bool:
        return key in self.tensors

    def under(self, prefix: str) -> list[str]:
        return [key for key in self.tensors if key.startswith(prefix)]

    def take(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise ValueError(f"not a whole checkpoint of the authors' ViT or GPT: it has no {_shown(key)}")
        return self.tensors.pop(key)

    def take_modules(self, names: Mapping[str, str], prefix: str = "") -> dict[str, Tensor]:
        parts = ("weight", "bias")
        return {f"{ours}.{p}": self.take(f"{prefix}{theirs}.{p}") for ours, theirs in names.items() for p in parts}


def _shown(key: str) -> str:
    return key.replace("stack.", "*.", 1)


def from_authors(
    state_dict: Mapping[str, Any],
    *,
    revision: str,
    heads: int,
    image_size: int | Sequence[int] | None = None,
    patch_size: int | Sequence[int] | None = None,
    backend: str = "auto",
) -> Any:
    """Builds the ViT or GPT that computes what the authors' code computes with these weights, in evaluation mode.

    It takes attention, full or α, any subset of Q, K and V, RoPE and ViT hybrids. Their full-width ViT with RoPE never
    applies it, so it is loaded without, with a warning. With one head as wide as the model, their missing output
    projection becomes an identity. Their `pool="mean"` does not show in the keys: the result reads the class token.

    Args:
        state_dict: their model's, or the whole checkpoint that their scripts save. `module.` prefixes are removed.
        revision: "2025-10" (commit 4fb3d5c) or "2025-12" (13730aa), the version of their code. The two have the same
            keys but exchange the roles of `to_q` and `to_k`, so only you can say which it is.
        heads: their number. All other widths follow from the shapes.
        image_size, patch_size: for a ViT.

    Raises:
        ValueError: for keys or shapes of no such model, or a hybrid GPT, whose attention blocks have no causal mask.

    Example:
        checkpoint = torch.load("model_best.pth.tar", weights_only=True)  # needs a trained run
        model = from_authors(checkpoint, revision="2025-12", heads=3, image_size=224, patch_size=56)
    """
    one_of("revision", revision, REVISIONS)
    heads = bounded_integer("heads", heads)
    source = _Checkpoint(state_dict)
    is_gpt = "wte.weight" in source
    if is_gpt:
        if image_size is not None or patch_size is not None:
            raise ValueError("this checkpoint is a GPT, which takes no image_size or patch_size")
        state = source.take_modules(_GPT)
        state |= {"embedding.weight": source.take("wte.weight"), "head.weight": source.take("output_head.weight")}
        if "wpe.weight" in source:
            state["positions"] = source.take("wpe.weight")
    elif "cls_token" in source:
        if image_size is None or patch_size is None:
            raise ValueError("this checkpoint is a ViT: give the image_size and patch_size that it was trained with")
        state = source.take_modules(_VIT) | {"class_token": source.take("cls_token").flatten()}
        if "pos_embedding" in source:
            state["positions"] = source.take("pos_embedding")[0]
    else:
        raise ValueError("not a checkpoint of the authors' ViT or GPT: it has neither cls_token nor wte.weight")

    mixers: list[MixerSpec] = []
    context = 0
    while not mixers or source.under(f"stack.layers.{len(mixers)}."):
        index = len(mixers)
        prefix = f"stack.layers.{index}."
        block = source.take_modules(_BLOCK, prefix)
        if is_gpt:
            context = _take_context(source, prefix + "0.causal", index)
        spec, weights = _take_mixer(source, prefix + "0.", revision, heads, is_gpt, "positions" in state)
        if "out.weight" not in weights:  # they omit it for one head as wide as the model
            bias = block["mixer_norm.bias"]
            weights |= {"out.weight": torch.ones_like(bias).diag(), "out.bias": torch.zeros_like(bias)}
        block |= {f"mixer.{key}": value for key, value in weights.items()}
        state |= {f"blocks.{index}.{key}": value for key, value in block.items()}
        mixers.append(resolve(spec))
    if source.tensors:
        raise ValueError(
            f"the checkpoint has keys that the authors' models lack, such as {_shown(min(source.tensors))}"
        )

    dim, inner = state["blocks.0.mixer.out.weight"].shape
    common: dict[str, Any] = {
        "dim": dim,
        "heads": heads,
        "head_dim": _per_head(inner, heads),
        "mlp_dim": len(state["blocks.0.mlp.up.bias"]),
        "dropout": 0.0,
        "positions": "learned" if "positions" in state else "none",
        "mixers": tuple(mixers),
    }
    config: ModelConfig
    if is_gpt:
        config = GPTConfig(**common, context=context, vocab=len(state["embedding.weight"]))
        mismatch = f"the checkpoint does not fit heads={heads}"
    else:
        config = _vit_config(state, common, image_size, patch_size)
        mismatch = f"the checkpoint does not fit heads={heads}, image_size={image_size}, patch_size={patch_size}"
    state = {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    return assemble(build_empty(config, backend=backend), state, mismatch).eval()


def _vit_config(state: Mapping[str, Tensor], common: Mapping[str, Any], image_size: Any, patch_size: Any) -> ViTConfig:
    patch = per_axis("patch_size", patch_size, 2)
    values = len(state["stem.patch_norm.bias"])
    if values % math.prod(patch):
        raise ValueError(f"the checkpoint's patches hold {values} values, which does not fit patch_size={patch_size}")
    return ViTConfig(
        **common,
        image_size=per_axis("image_size", image_size, 2),
        patch_size=patch,
        channels=values // math.prod(patch),
        classes=len(state["head.bias"]),
        stem="patch",
    )


def _per_head(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"the checkpoint has a width of {width}, which cannot be split among heads={heads}")
    return width // heads


def _take_context(source: _Checkpoint, key: str, index: int) -> int:
    if key not in source:
        raise ValueError(
            f"block {index} of this GPT has no causal mask. The authors' hybrid GPTs leave it out of their attention "
            "blocks, so they were trained reading the future and are not language models; train the hybrid afresh"
        )
    return source.take(key).shape[-1]


def _take_mixer(
    source: _Checkpoint, prefix: str, revision: str, heads: int, causal: bool, positions: bool
) -> tuple[MixerSpec, dict[str, Tensor]]:
    """One block's mixer, and its weights under our names."""
    buffers = [key for key in source.under(prefix) if key.endswith(("cos_cached", "sin_cached"))]
    for key in buffers:
        source.take(key)
    rope = bool(buffers)
    weights = source.take_modules({"out": "to_out.0"}, prefix) if f"{prefix}to_out.0.weight" in source else {}
    is_alpha = any(f"{prefix}to_{letter}1.weight" in source for letter in "qkv")
    table = prefix + ("to_{}2.unique_params" if is_alpha else "to_{}.unique_params")
    relative = "".join(letter for letter in "qkv" if table.format(letter) in source)

    theirs = {letter: letter for letter in "qkv"}
    if revision == "2025-10" and relative:
        if relative != "qkv":
            raise ValueError(f"revision '2025-10' always has q, k and v tables, but this has {relative}; try '2025-12'")
        theirs |= {"q": "k", "k": "q"}
    for letter in relative:
        weights[f"{letter}_table"] = source.take(table.format(theirs[letter]))
    if "q" in relative:
        weights["q_table"] = _reverse_offsets(weights["q_table"], causal)

    dense = "qkv" if is_alpha else "".join(letter for letter in "qkv" if letter not in relative)
    if dense:
        weights["proj.weight"] = source.take(f"{prefix}to_{dense}.weight")
    if not relative:
        return MixerSpec("attention", {"position": "rope" if rope else "absolute" if positions else "none"}), weights
    if not is_alpha:
        if rope:
            warnings.warn(
                "the authors' full-width RoPE model stores RoPE's buffers but never applies them, "
                "so it is loaded as it was trained, without RoPE",
                stacklevel=3,
            )
        return MixerSpec("translution", {"relative": relative}), weights

    narrow = ("qk" if relative != "v" else "") + ("v" if "v" in relative else "")
    weights["down.weight"] = torch.cat([source.take(f"{prefix}to_{theirs[letter]}1.weight") for letter in narrow])
    if "v" in relative:
        weights["up.weight"] = source.take(f"{prefix}to_v3.weight")
    rank = _per_head(len(weights["down.weight"]) // len(narrow), heads)
    return MixerSpec("alpha", {"rank": rank, "relative": relative, "rope": rope}), weights


def _reverse_offsets(table: Tensor, causal: bool) -> Tensor:
    """They index Q by the swapped pair. That reverses the offsets, and exchanges the class query and class key rows."""
    if causal:
        return table.flip(0)
    return torch.cat([table[:-3].flip(0), table[-3:-2], table[-2:].flip(0)])
