"""Tiny random hosts of every family."""

import pytest
import torch

from interop.hub import mock_hub

VOCAB = 40
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
TEXT = {**SIZES, "vocab_size": VOCAB, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": None}
LLAMA = {**TEXT, "intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
BERT = {**TEXT, "intermediate_size": 32}
IMAGE = {**SIZES, "intermediate_size": 32, "image_size": 8, "patch_size": 2}
WHISPER = {"d_model": 24, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 32, "num_mel_bins": 6}
# By name: the model's class, its config's class, and that config's options.
HOSTS = {
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", {**TEXT, "scale_attn_by_inverse_layer_idx": True}),
    "llama": ("LlamaForCausalLM", "LlamaConfig", LLAMA),
    "mistral": ("MistralForCausalLM", "MistralConfig", {**LLAMA, "sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Config", LLAMA),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Config", LLAMA),
    "gemma": ("GemmaForCausalLM", "GemmaConfig", LLAMA),
    "gemma2": ("Gemma2ForCausalLM", "Gemma2Config", {**LLAMA, "sliding_window": 5, "attn_logit_softcapping": None}),
    "gemma3": ("Gemma3ForCausalLM", "Gemma3TextConfig", {**LLAMA, "sliding_window": 5}),
    "bert-decoder": ("BertLMHeadModel", "BertConfig", {**BERT, "is_decoder": True}),
    "bert": ("BertForMaskedLM", "BertConfig", BERT),
    "bert-classifier": ("BertForSequenceClassification", "BertConfig", BERT),
    "roberta": ("RobertaForSequenceClassification", "RobertaConfig", BERT),
    "xlm-roberta": ("XLMRobertaForTokenClassification", "XLMRobertaConfig", BERT),
    "distilbert": ("DistilBertForSequenceClassification", "DistilBertConfig", {**TEXT, "hidden_dim": 32}),
    "whisper": ("WhisperForAudioClassification", "WhisperConfig", {**WHISPER, "max_source_positions": 10}),
    "dinov2": ("Dinov2ForImageClassification", "Dinov2Config", IMAGE),
    "dinov2-registers": ("Dinov2WithRegistersForImageClassification", "Dinov2WithRegistersConfig", IMAGE),
    "clip": ("CLIPVisionModelWithProjection", "CLIPVisionConfig", IMAGE),
    "siglip": ("SiglipVisionModel", "SiglipVisionConfig", IMAGE),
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

    def fixed(self, name):
        """Weights that depend on no library's order of drawing them."""
        model = self.build(name)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.copy_(0.3 * torch.arange(parameter.numel()).double().square().sin().view_as(parameter))
        return model

    @staticmethod
    def inputs(name, tokens=9):
        if name in ("whisper", "dinov2", "dinov2-registers", "clip", "siglip"):
            return torch.randn(2, 6, 20) if name == "whisper" else torch.randn(2, 3, 8, 8)
        return torch.randn(2, 3, 8, 12) if name in ("vit", "timm") else torch.randint(2, VOCAB, (2, tokens))

    @staticmethod
    def logits(model, *args, **kwargs):
        out = model(*args, **kwargs)
        return out if isinstance(out, torch.Tensor) else out[0]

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


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    return mock_hub(monkeypatch, tmp_path / "hub")


@pytest.fixture
def hosts():
    return Hosts()


@pytest.fixture(params=["alpha", "depthwise"])
def mixer(request):
    return f"{request.param}:rank=2,radius=2"


@pytest.fixture(params=[*HOSTS, "timm"])
def any_host(request):
    return request.param
