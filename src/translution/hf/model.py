"""Our language model behind transformers' interface. `.model` is the model itself, which does all the computing."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

from translution.hf.cache import TranslutionCache, next_logits
from translution.interop.folders.marks import HUB_OPTIONS
from translution.models.block import Block
from translution.models.build import build_empty
from translution.models.config import GPTConfig, config_from_dict
from translution.models.storage import FORMAT
from translution.runs.data import DATA, TOKENIZER

RUN_FOLDER = "translution"  # holds the run's own tokenizer and data.json, for `--init`
_RUN_FILES = (f"{RUN_FOLDER}/{DATA}", f"{RUN_FOLDER}/{TOKENIZER}")


class TranslutionConfig(PreTrainedConfig):
    """`translution` is a saved model's config.json. The usual sizes follow from it, for the tools that read them."""

    model_type = "translution"
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012

    translution: dict[str, Any] | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    tie_word_embeddings: bool = False
    use_cache: bool = True

    def __post_init__(self, **keywords: Any) -> None:
        super().__post_init__(**keywords)
        if self.translution is not None:
            self.describe(self.own())

    def own(self) -> GPTConfig:
        source = self.name_or_path or "the config"
        FORMAT.version_of(source, self.translution)
        values = {key: value for key, value in (self.translution or {}).items() if key not in FORMAT.header()}
        if not isinstance(config := config_from_dict(values), GPTConfig):
            raise ValueError(f"{source} describes a {config.family}, which is no causal language model")
        return config

    def describe(self, config: GPTConfig) -> Self:
        self.translution = FORMAT.header() | config.to_dict()
        self.vocab_size, self.hidden_size, self.max_position_embeddings = config.vocab, config.dim, config.context
        self.num_hidden_layers, self.num_attention_heads = config.depth, config.heads
        return self


class CheckpointedBlock(GradientCheckpointingLayer, Block):
    """A reentrant checkpoint follows only the tensors that are given by position."""

    def __call__(self, x: Tensor, first: Tensor | None = None, **options: Any) -> Tensor:
        return super().__call__(x, first, **options)

    def forward(self, x: Tensor, first: Tensor | None = None, **options: Any) -> Tensor:  # type: ignore[override]
        return Block.forward(self, x, first=first, **options)


class TranslutionForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config: TranslutionConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True  # each mixer chooses for itself
    _no_split_modules = ["GPT"]  # noqa: RUF012

    def __init__(self, config: TranslutionConfig, backend: str = "auto") -> None:
        super().__init__(config)
        self.model: Any = build_empty(config.own(), backend=backend).to_empty(device=torch.get_default_device())
        for block in self.model.blocks:
            block.__class__ = CheckpointedBlock
        self.run_files: dict[str, bytes] = {}
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """Positions follow from the mask, so `position_ids` only tell where packed documents begin.

        There is a cache only if one is given or `use_cache` is true.
        """
        for name in ("inputs_embeds", "past_key_values", "output_attentions", "output_hidden_states"):
            if keywords.get(name) is not None and keywords[name] is not False:
                raise ValueError(f"a Translution model takes no {name}")
        if input_ids is None:
            raise ValueError("a Translution model needs input_ids")
        mask = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        keep = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        last_only = keep == slice(-1, None) or (cache is not None and input_ids.shape[1] == 1)
        if mask is not None and last_only:
            self._check_padding(mask)
        if cache is not None or (use_cache and not (self.training and self.is_activation_checkpointing)):
            cache = TranslutionCache.of(cache)
            logits = cache.feed(self.model, input_ids, mask, last_only)
        elif attention_mask is None and position_ids is not None and (begins := position_ids.diff() != 1).any():
            documents = nn.functional.pad(begins.cumsum(-1), (1, 0)).expand_as(input_ids)
            logits = self.model(input_ids, documents=documents)
        elif last_only:
            logits = next_logits(self.model, input_ids, mask)
        else:
            logits = self.model(input_ids, mask=mask)
        logits = logits[:, keep]
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **keywords)
        outputs = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
        return outputs if (self.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()

    def _check_padding(self, mask: Tensor) -> None:
        if not mask[:, -1].all():
            raise ValueError('a prompt ends in padding; pad on the left, with padding_side="left"')
        for mixer in self.model.mixers:
            mixer.require("left_padding", ", so pass them singly")

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.model.embedding = value

    def get_output_embeddings(self) -> nn.Module:
        return self.model.head

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.model.head = value

    def resize_token_embeddings(self, *args: Any, **keywords: Any) -> nn.Embedding:
        embedding = super().resize_token_embeddings(*args, **keywords)
        if self.config.vocab_size != self.model.config.vocab:
            self.model.config, self.run_files = replace(self.model.config, vocab=self.config.vocab_size), {}
            self.config.describe(self.model.config)
        return embedding

    def init_weights(self) -> None:
        if self.device.type != "meta":
            self.model.init_weights()

    def _init_weights(self, module: nn.Module) -> None:
        getattr(module, "reset_parameters", lambda: None)()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **keywords: Any) -> Any:
        wants_report = keywords.pop("output_loading_info", False)
        load: Any = super().from_pretrained
        model, report = load(pretrained_model_name_or_path, *args, **keywords, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{pretrained_model_name_or_path} is incomplete: it lacks {missing[0]}")
        if model.name_or_path:
            own = str(model.name_or_path) == str(pretrained_model_name_or_path)  # or that holds only adapters
            hub = {key: keywords[key] for key in HUB_OPTIONS if keywords.get(key) and (own or key != "revision")}
            model.run_files = {name: path.read_bytes() for name, path in run_files(model.name_or_path, **hub).items()}
        return (model, report) if wants_report else model

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **keywords: Any) -> None:
        if self.should_save_on_this_rank(is_main_process):
            for name in _RUN_FILES:
                Path(save_directory, name).unlink(missing_ok=True)
            for name, content in self.run_files.items():
                Path(save_directory, RUN_FOLDER).mkdir(parents=True, exist_ok=True)
                Path(save_directory, name).write_bytes(content)
        super().save_pretrained(save_directory, is_main_process, *args, **keywords)

    def _get_files_timestamps(self, working_dir: Any) -> dict[str, float]:
        """A push leaves out what was in the folder before transformers began to write."""
        return {name: time for name, time in super()._get_files_timestamps(working_dir).items() if name != RUN_FOLDER}


def run_files(source: Any, **hub: Any) -> dict[str, Path]:
    """Where those of the run's files lie that a folder or a repository has."""
    found = {name: cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub) for name in _RUN_FILES}
    return {name: Path(path) for name, path in found.items() if path}
