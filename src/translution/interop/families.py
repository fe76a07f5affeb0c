"""The Hugging Face models that can be hosts, each a row of facts."""

from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from translution.interop.host import Host
from translution.interop.huggingface import converted_class, implementation_refusal, pass_grid


class _Family(NamedTuple):
    name: str
    attention_class: str
    blocks: str = "layers"
    attention: str = "self_attn"  # in a block
    queries: str = "q_proj"  # in its attention
    patches: str = ""  # an image's patch projection
    class_token: bool = False


_VIT: dict[str, Any] = {
    "attention": "attention",
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": True,
}
_CLIP: dict[str, Any] = {"blocks": "encoder.layers", "patches": "embeddings.patch_embedding"}
_BERT = ("encoder.layer", "attention.self", "query")

# By the class of the model that holds the blocks.
_FAMILIES = {
    "GPT2Model": _Family("gpt2", "GPT2Attention", "h", "attn", "c_attn"),
    "LlamaModel": _Family("llama", "LlamaAttention"),
    "MistralModel": _Family("mistral", "MistralAttention"),
    "Qwen2Model": _Family("qwen2", "Qwen2Attention"),
    "Qwen3Model": _Family("qwen3", "Qwen3Attention"),
    "GemmaModel": _Family("gemma", "GemmaAttention"),
    "Gemma2Model": _Family("gemma2", "Gemma2Attention"),
    "Gemma3TextModel": _Family("gemma3", "Gemma3Attention"),
    "BertModel": _Family("bert", "BertSelfAttention", *_BERT),
    "RobertaModel": _Family("roberta", "RobertaSelfAttention", *_BERT),
    "XLMRobertaModel": _Family("xlm-roberta", "XLMRobertaSelfAttention", *_BERT),
    "DistilBertModel": _Family("distilbert", "DistilBertSelfAttention", "transformer.layer", "attention", "q_lin"),
    "WhisperEncoder": _Family("whisper", "WhisperAttention"),
    "ViTModel": _Family("vit", "ViTAttention", **_VIT),
    "Dinov2Model": _Family("dinov2", "Dinov2Attention", "encoder.layer", **_VIT),
    "Dinov2WithRegistersModel": _Family("dinov2-registers", "Dinov2WithRegistersAttention", "encoder.layer", **_VIT),
    "CLIPVisionModel": _Family("clip", "CLIPAttention", class_token=True, **_CLIP),
    "SiglipVisionModel": _Family("siglip", "SiglipAttention", **_CLIP),
}


def _find(model: Any) -> tuple[Any, type] | None:
    """The base model or, in CLIP, SigLIP, Whisper and multimodal models, its tower; and the class that it is."""
    base = model.base_model
    base = getattr(getattr(base, "language_model", None), "base_model", base)
    origins = {kind.__module__ for kind in type(base).__mro__ if kind.__module__.startswith("transformers.models.")}
    for part in (base, getattr(base, "vision_model", None), getattr(base, "encoder", None)):
        for kind in type(part).__mro__:
            if kind.__name__ in _FAMILIES and kind.__module__ in origins:
                return part, kind
    return None


def describe(model: Any) -> Host | None:
    """The host that `model` is, or None if it is of no supported family."""
    if not isinstance(model, PreTrainedModel) or (found := _find(model)) is None:
        return None
    tower, kind = found
    family, config = _FAMILIES[kind.__name__], tower.config
    attentions = [block.get_submodule(family.attention) for block in tower.get_submodule(family.blocks)]
    plain, dim, heads = (
        getattr(import_module(kind.__module__), family.attention_class),
        config.hidden_size,
        config.num_attention_heads,
    )
    shape: dict[str, Any]
    if family.patches:
        patches = tower.get_submodule(family.patches)
        patch = getattr(patches, "base_layer", patches).kernel_size
        size = (config.image_size,) * 2 if isinstance(config.image_size, int) else config.image_size
        shape = {
            "grid": tuple([pixels // step for pixels, step in zip(size, patch, strict=True)]),
            "prefix": family.class_token + getattr(config, "num_register_tokens", 0),
            "patches": patches,
            "prepare": partial(tower.register_forward_pre_hook, partial(pass_grid, patch), with_kwargs=True),
        }
    else:
        length = getattr(config, "max_source_positions", None) or config.max_position_embeddings
        causal = getattr(config, "is_causal", None)
        shape = {"grid": (length,), "causal": getattr(attentions[0], "is_causal", True) if causal is None else causal}
    refusal = implementation_refusal(config._attn_implementation)
    if family.name == "gemma2" and config.attn_logit_softcapping is not None:
        refusal = 'α\'s branch cannot join attention with attn_logit_softcapping; convert(model, "depthwise") can'
    outside = [part for part in model.children() if model is not model.base_model and part is not model.base_model]
    if model is model.base_model and tower is not model:  # a classifier on a tower
        outside = [part for name, part in model.named_children() if name in ("classifier", "projector")]
    pooler = getattr(tower, "pooler", None)
    task_heads = [part for part in [*outside, pooler] if part is not None]
    head_dim = getattr(config, "head_dim", None) or dim // heads
    classes = plain, converted_class(plain)
    return Host(
        *(model, family.name, attentions, *classes, family.queries, dim, heads, head_dim),
        task_heads=tuple(task_heads),
        refusal=refusal,
        **shape,
    )
