"""Hugging Face hosts. Their attention layers become subclasses, so keys, hooks and `isinstance` stay as they were."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache, PreTrainedModel
from transformers.models.bert.modeling_bert import BertModel, BertSelfAttention
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention, GPT2Model
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaModel, apply_rotary_pos_emb
from transformers.models.mistral.modeling_mistral import MistralAttention, MistralModel
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention, Qwen2Model
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention, Qwen3Model
from transformers.models.vit.modeling_vit import ViTAttention, ViTModel

from translution.interop.host import Converted, Host

Result = tuple[Tensor, Tensor | None]


def _check_implementation(config: Any) -> None:
    """The others give their layers no tensor mask, or pack the batch into one row."""
    if config._attn_implementation not in ("sdpa", "eager"):
        raise ValueError(
            f"a converted model needs attn_implementation 'sdpa' or 'eager', got {config._attn_implementation!r}: "
            "call model.set_attn_implementation('sdpa')"
        )


def _split(x: Tensor, head_dim: int) -> Tensor:
    return x.unflatten(2, (-1, head_dim)).transpose(1, 2)


def _own_cache(cache: Any) -> Any:
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    if not isinstance(cache, Cache):
        raise TypeError(f"a converted model needs a dynamic or static cache, got {type(cache).__name__}")
    return cache


def _newest_last(layer: Any, cache: Any, queries: int, mask: Tensor | None) -> Tensor | None:
    """In a compiled graph, an order of a static cache's slots that has the empty ones first, for the mask to hide.

    Such a cache counts its tokens in a tensor, and cutting it to that length would need a graph for each.
    """
    if cache is None or mask is None or not torch.compiler.is_compiling():
        return None
    seen, slots, axis = cache.get_seq_length(layer.layer_idx), mask.shape[-1], layer.translution.geometry.axes[0]
    if not isinstance(seen, Tensor) or axis.sharing == "absolute" or (slots > axis.size and not axis.any_length):
        return None
    return (torch.arange(slots, device=mask.device) + seen + queries) % slots


def _remember(cache: Any, layer: int, order: Tensor | None, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Appends to a cache, and returns its tokens with the newest last: a static cache has empty slots after that."""
    seen = cache.get_seq_length(layer)
    store: Any = cache.layers[layer] if layer < len(cache.layers) else None
    held = getattr(store, "values", None)
    if held is not None and held.ndim == 4 and held.shape[3] != v.shape[3]:
        if seen:
            raise ValueError("this cache was filled before conversion, or with another mixer; start a new one")
        store.lazy_initialization(k, v)  # it was allocated ahead, at the host's width
    if order is not None:
        k, v = cache.update(k, v, layer)
        return k[:, :, order], v[:, :, order]
    tokens = int(seen) + k.shape[2]
    k, v = cache.update(k, v, layer)
    return k[:, :, :tokens], v[:, :, :tokens]


def _attend(
    layer: Any, x: Tensor, qkv: Any, mask: Tensor | None, cache: Any, dropout_p: float, extra: dict[str, Any]
) -> Result:
    _check_implementation(layer.config)
    cache = None if cache is None else _own_cache(cache)
    order = _newest_last(layer, cache, x.shape[1], mask)
    mixed, weights = layer.translution(
        x,
        *qkv,
        scale=layer.scaling,
        mask=mask if mask is None or order is None else mask[..., order],
        causal=layer.is_causal if extra.get("is_causal") is None else extra["is_causal"],
        dropout_p=dropout_p if layer.training else 0.0,
        grid=extra.get("translution_grid"),
        remember=None if cache is None else partial(_remember, cache, layer.layer_idx, order),
        need_weights=layer.config._attn_implementation == "eager",  # as in the host, only eager returns them
    )
    return mixed, weights if weights is None or order is None else weights[..., order.argsort()]


class _GPT2(Converted):
    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **extra: Any
    ) -> Result:
        qkv = [_split(part, self.head_dim) for part in self.c_attn(hidden_states).split(self.split_size, 2)]
        mixed, weights = _attend(self, hidden_states, qkv, attention_mask, cache, self.attn_dropout.p, extra)
        return self.resid_dropout(self.c_proj(mixed)), weights


class _Llama(Converted):
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **extra: Any,
    ) -> Result:
        q, k, v = (_split(proj(hidden_states), self.head_dim) for proj in (self.q_proj, self.k_proj, self.v_proj))
        if isinstance(self, Qwen3Attention):
            q, k = self.q_norm(q), self.k_norm(k)
        qkv = *apply_rotary_pos_emb(q, k, *position_embeddings), v
        mixed, weights = _attend(self, hidden_states, qkv, attention_mask, cache, self.attention_dropout, extra)
        return self.o_proj(mixed), weights


class _Bert(Converted):
    def forward(
        self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, cache: Any = None, **extra: Any
    ) -> Result:
        qkv = [_split(proj(hidden_states), self.attention_head_size) for proj in (self.query, self.key, self.value)]
        return _attend(self, hidden_states, qkv, attention_mask, cache, self.dropout.p, extra)


class _ViT(Converted):
    def forward(self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **extra: Any) -> Result:
        extra.setdefault("translution_grid", self.translution.geometry.grid)
        qkv = [_split(proj(hidden_states), self.head_dim) for proj in (self.q_proj, self.k_proj, self.v_proj)]
        mixed, weights = _attend(self, hidden_states, qkv, attention_mask, None, self.attention_dropout, extra)
        return self.o_proj(mixed), weights


class ConvertedGPT2Attention(_GPT2, GPT2Attention): ...


class ConvertedLlamaAttention(_Llama, LlamaAttention): ...


class ConvertedMistralAttention(_Llama, MistralAttention): ...


class ConvertedQwen2Attention(_Llama, Qwen2Attention): ...


class ConvertedQwen3Attention(_Llama, Qwen3Attention): ...


class ConvertedBertAttention(_Bert, BertSelfAttention): ...


class ConvertedViTAttention(_ViT, ViTAttention): ...  # type: ignore[misc]  # its weights may be None


# By base model: the family, its blocks, a block's attention, that layer's query projection, and its new class.
_FAMILIES: dict[type, tuple[str, str, str, str, type[Converted]]] = {
    GPT2Model: ("gpt2", "h", "attn", "c_attn", ConvertedGPT2Attention),
    LlamaModel: ("llama", "layers", "self_attn", "q_proj", ConvertedLlamaAttention),
    MistralModel: ("mistral", "layers", "self_attn", "q_proj", ConvertedMistralAttention),
    Qwen2Model: ("qwen2", "layers", "self_attn", "q_proj", ConvertedQwen2Attention),
    Qwen3Model: ("qwen3", "layers", "self_attn", "q_proj", ConvertedQwen3Attention),
    BertModel: ("bert", "encoder.layer", "attention.self", "query", ConvertedBertAttention),
    ViTModel: ("vit", "layers", "attention", "q_proj", ConvertedViTAttention),
}


def _patch_grid(vit: Any, size: Any) -> tuple[int, ...]:
    patch = vit.embeddings.patch_embeddings.patch_size
    return tuple([pixels // step for pixels, step in zip(size, patch, strict=True)])


def _pass_grid(vit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A ViT hands its keywords down to every attention layer, and replays them when it recomputes a block."""
    pixels = args[0] if args else kwargs["pixel_values"]
    return args, {**kwargs, "translution_grid": _patch_grid(vit, pixels.shape[-2:])}


def _find_renamed(vit: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`save_pretrained` writes a ViT's blocks under older names, which `Trainer` does not translate when it resumes."""
    old = f"{prefix}encoder.layer."
    for key in [key for key in state if key.startswith(old) and ".attention.translution." in key]:
        state[f"{prefix}layers.{key.removeprefix(old)}"] = state.pop(key)


def _prepare_vit(vit: Any) -> None:
    vit.register_forward_pre_hook(_pass_grid, with_kwargs=True)
    vit.register_load_state_dict_pre_hook(_find_renamed)


def describe(model: Any) -> Host | None:
    """The host that `model` is, or None if it is of no supported family."""
    base: Any = model.base_model if isinstance(model, PreTrainedModel) else None
    found = next((entry for kind, entry in _FAMILIES.items() if isinstance(base, kind)), None)
    if found is None:
        return None
    (family, blocks, attention, projection, converted), config = found, base.config
    _check_implementation(config)
    attentions = [block.get_submodule(attention) for block in base.get_submodule(blocks)]
    shape: dict[str, Any]
    if family == "vit":
        shape = {
            "grid": _patch_grid(base, base.embeddings.image_size),
            "class_token": True,
            "prepare": partial(_prepare_vit, base),
        }
    else:
        shape = {"grid": (config.max_position_embeddings,), "causal": family != "bert" or config.is_decoder}
    dim, heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or dim // heads
    return Host(model, family, attentions, converted.__bases__[1], converted, projection, dim, heads, head_dim, **shape)
