"""Tiny random hosts of every family."""

import pytest
import torch

VOCAB = 40
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
TEXT = {**SIZES, "vocab_size": VOCAB, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": None}
LLAMA = {**TEXT, "intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
# By name: the model's class, its config's class, and that config's options.
HOSTS = {
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", {**TEXT, "scale_attn_by_inverse_layer_idx": True}),
    "llama": ("LlamaForCausalLM", "LlamaConfig", LLAMA),
    "mistral": ("MistralForCausalLM", "MistralConfig", {**LLAMA, "sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Config", LLAMA),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Config", LLAMA),
    "bert-decoder": ("BertLMHeadModel", "BertConfig", {**TEXT, "intermediate_size": 32, "is_decoder": True}),
    "bert": ("BertForMaskedLM", "BertConfig", {**TEXT, "intermediate_size": 32}),
    "bert-classifier": ("BertForSequenceClassification", "BertConfig", {**TEXT, "intermediate_size": 32}),
    "vit": (
        "ViTForImageClassification",
        "ViTConfig",
        {**SIZES, "intermediate_size": 32, "image_size": (8, 12), "patch_size": 2, "num_labels": 5},
    ),
}


class Hosts:
    @staticmethod
    def build(name, *, seed=0, **options):
        torch.manual_seed(seed)
        if name == "timm":
            vit = pytest.importorskip("timm.models.vision_transformer").VisionTransformer
            sizes = {"img_size": (8, 12), "patch_size": 2, "embed_dim": 24, "depth": 2, "num_heads": 4}
            model = vit(**{**sizes, "num_classes": 5, **options})
        else:
            library, (kind, config, sizes) = pytest.importorskip("transformers"), HOSTS[name]
            model = getattr(library, kind)(getattr(library, config)(**{**sizes, "pad_token_id": 0, **options}))
        with torch.no_grad():  # biases start at zero and norms at one, which would hide losing them
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.1)
        return model.eval()

    @staticmethod
    def inputs(name, tokens=9):
        return torch.randn(2, 3, 8, 12) if name in ("vit", "timm") else torch.randint(2, VOCAB, (2, tokens))

    @staticmethod
    def logits(model, *args, **kwargs):
        out = model(*args, **kwargs)
        return getattr(out, "logits", out)

    @staticmethod
    def added(model):
        return {name: parameter for name, parameter in model.named_parameters() if ".translution." in name}

    def trained(self, name, mixer="alpha:rank=2,radius=2", layers=None, **options):
        """A converted host whose added weights are random."""
        from translution import convert

        model = convert(self.build(name, **options), mixer, layers)
        with torch.no_grad():
            for parameter in self.added(model).values():
                parameter.normal_(0, 0.3)
        return model


@pytest.fixture
def hosts():
    return Hosts()
