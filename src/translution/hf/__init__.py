"""After `import translution.hf`, transformers and PEFT open exported language models and converted ones."""

from importlib import import_module

from translution.extras import require
from translution.hooks import when_imported

_transformers = require("transformers", "transformers")

from translution.hf import converted  # noqa: E402
from translution.hf.model import TranslutionConfig, TranslutionForCausalLM  # noqa: E402

__all__ = ["TranslutionConfig", "TranslutionForCausalLM"]


def _register_with_peft() -> None:
    converted.register_with(peft := import_module("peft"))
    targets = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    targets[TranslutionConfig.model_type] = ["proj", "out", "up", "down"]


_transformers.AutoConfig.register(TranslutionConfig.model_type, TranslutionConfig)
_transformers.AutoModelForCausalLM.register(TranslutionConfig, TranslutionForCausalLM)
converted.register()
when_imported("peft", _register_with_peft)
