"""Teaches the loaders of transformers and PEFT the marks of `interop/folders/marks.py`.

Neither library lets a config add layers to one of its own classes, so three of their methods are wrapped. For files
with no branches those do as they did.
"""

import copy
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from translution.checks import some
from translution.interop.adapters import empty_branches, read_adapter
from translution.interop.conversion import allocate, attach
from translution.interop.folders.marks import BRANCHES, KEY, NOTICE, peft_branches, unmark_config
from translution.interop.folders.saving import add_branches, check_shared, host_for, load_with_peft

plain_from_pretrained: Callable[..., Any] = vars(PreTrainedModel)["from_pretrained"].__func__
_plain_load_adapter = PreTrainedModel.load_adapter


def register() -> None:
    PreTrainedModel.from_pretrained = classmethod(_from_pretrained)  # type: ignore[assignment]
    PreTrainedModel.load_adapter = _load_adapter  # type: ignore[method-assign]


def register_with(peft: Any) -> None:
    class Marked(peft.PeftConfig):  # type: ignore[name-defined]
        """Stands for whichever config the mark has replaced."""

        def __new__(cls, **options: Any) -> Any:
            return peft.PeftConfig.from_peft_type(**options | {"peft_type": options.pop(KEY)["peft_type"]})

    @wraps(peft.PeftModel.load_adapter)
    def load_adapter(*args: Any, **keywords: Any) -> Any:
        return load_with_peft(*args, **keywords)

    peft.PEFT_TYPE_TO_CONFIG_MAPPING[NOTICE], peft.PeftModel.load_adapter = Marked, load_adapter


@wraps(plain_from_pretrained)
def _from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **keywords: Any) -> Any:
    source, wants_report = pretrained_model_name_or_path, keywords.get("output_loading_info", False)
    try:
        model, report = plain_from_pretrained(cls, source, *args, **keywords | {"output_loading_info": True})
    except ValueError as error:
        if NOTICE not in str(error):
            raise
        model, report = load_marked(cls, source, *args, **keywords)
    if stray := stray_branches(report):
        path = Path(source or "", keywords.get("subfolder") or "", BRANCHES)
        if source is None or not path.is_file():
            raise ValueError(
                f"{source} has branches that its config does not describe, such as {stray[0]}: pass no other config, "
                "or convert the host as before and call load_state_dict"
            )
        add_branches(model, read_adapter(path), path, trainable=True)
    return (model, report) if wants_report else model


def stray_branches(report: dict[str, Any]) -> list[str]:
    """Those among the weights whose config had no marks: an early one, one saved over, or one from elsewhere."""
    return sorted(key for key in report["unexpected_keys"] if ".translution." in key)


def load_marked(cls: Any, source: Any, *args: Any, backend: str = "auto", **keywords: Any) -> tuple[Any, Any]:
    """`from_pretrained` with its report, for a class that is converted as soon as it is built."""

    def build(_: type, config: Any, *args: Any, **keywords: Any) -> Any:
        adapter = unmark_config(config, source)
        host = host_for(model := cls(config, *args, **keywords), adapter, source)
        branches = empty_branches(host, adapter, source, backend)
        allocate(host, branches)
        attach(host, branches)
        return model

    if isinstance(keywords.get("config"), PreTrainedConfig):
        keywords["config"] = copy.deepcopy(keywords["config"])
        keywords["config"].transformers_weights = None
    else:
        keywords["transformers_weights"] = None
    converting = type(cls.__name__, (cls,), {"__new__": build, "__module__": cls.__module__})
    model, report = plain_from_pretrained(converting, source, *args, **keywords | {"output_loading_info": True})
    lost = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if lost := sorted(key for key in lost if ".translution." in key):
        raise ValueError(f"{source} is incomplete: it lacks {some(lost)}")
    return model, report


@wraps(_plain_load_adapter)
def _load_adapter(self: Any, peft_model_id: Any = None, adapter_name: Any = None, *args: Any, **keywords: Any) -> Any:
    """transformers' own way to PEFT, which its `from_pretrained` takes for a folder of adapters."""
    load = partial(_plain_load_adapter, self, peft_model_id, adapter_name, *args, **keywords)
    hub = getattr(keywords.get("load_config"), "download_kwargs", {}) | (keywords.get("adapter_kwargs") or {})
    if peft_model_id is None or keywords.get("adapter_state_dict") is not None:
        return load()
    adapter, weights = peft_branches(peft_model_id, keywords | hub)
    if adapter is None:
        return load()
    if further := self._hf_peft_config_loaded and (adapter_name or "default") not in self.peft_config:
        check_shared(self, adapter, peft_model_id)
    result = load() if weights is None else load(adapter_state_dict=weights)
    if not further:
        add_branches(self, adapter, peft_model_id, trainable=keywords.get("is_trainable", False))
    return result
