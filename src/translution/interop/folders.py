"""`save_pretrained`, and so `Trainer`, also writes an adapter, so that `load` gives the whole model back."""

import os
import re
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from translution.interop.adapters import load_adapter, read_adapter, write_adapter
from translution.interop.conversion import find_host
from translution.interop.host import Host

BRANCHES = "translution.safetensors"

_BRANCH_KEY = re.compile(r"(?:^|\.)(\d+)\.(?:[a-z_]+\.)+translution\.(\w+)$")


def keep_branches(host: Host, *, first: bool) -> None:
    """Makes the host's and PEFT's own saving and loading cover the branches."""
    model: Any = host.model
    if first and hasattr(model, "save_pretrained"):
        model.save_pretrained = partial(_save, model)
        model.register_load_state_dict_pre_hook(_find_renamed)
    if first:
        model.register_state_dict_pre_hook(_warn_of_later_peft)
    if host.wrapper is not None:
        host.wrapper.save_pretrained = partial(_save, host.wrapper)
        host.wrapper.load_adapter = partial(_reload, host.wrapper)


def load_folder(folder: Path, device: Any, dtype: torch.dtype | None, backend: str) -> Any:
    """The host's class comes from transformers, and under PEFT its weights from where PEFT's config says."""
    library, described = import_module("transformers"), read_adapter(folder / BRANCHES).model
    kind: Any = getattr(library, str(described.get("class")), None)
    if library.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ValueError(
            f"{folder} holds a {described.get('class', 'model')} from outside transformers: "
            f"load that yourself, then call load_adapter(model, {os.fspath(folder / BRANCHES)!r})"
        )
    options, level = {"dtype": dtype or "auto", "use_safetensors": True}, library.logging.get_verbosity()
    source, tuned = folder, (folder / "adapter_config.json").is_file()
    if tuned:
        peft = import_module("peft")
        if not (source := peft.PeftConfig.from_pretrained(folder).base_model_name_or_path):
            raise ValueError(f"{folder} holds adapters, but does not name their host: load it, then call load_adapter")
        options = {"dtype": dtype or described["config"].get("dtype") or "auto", "ignore_mismatched_sizes": True}
        options["config"] = kind.config_class.from_dict(described["config"])
    library.logging.set_verbosity_error()  # it would report the branches as unexpected
    try:
        model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    finally:
        library.logging.set_verbosity(level)
    if not tuned and (missing := sorted(report["missing_keys"])):
        raise ValueError(f"{folder} is incomplete: it lacks {missing[0]}")
    model = peft.PeftModel.from_pretrained(model, folder) if tuned else model
    model = load_adapter(model, folder / BRANCHES, backend=backend)
    return model.to(torch.get_default_device() if device is None else device).eval()


def _save(model: Any, save_directory: Any, *args: Any, **keywords: Any) -> Any:
    host, state = find_host(model), keywords.get("state_dict")
    if keywords.get("is_main_process", True):
        if state:  # gathered from its shards, perhaps, and under PEFT with that prefix
            prefix = next(f"{name}." * bool(name) for name, part in model.named_modules() if part is host.model)
            state = {key.removeprefix(prefix): value for key, value in state.items()}
        config = getattr(host.model, "config", None)
        described = {} if config is None else {"class": type(host.model).__name__, "config": config.to_diff_dict()}
        write_adapter(host, Path(save_directory) / BRANCHES, state=state or {}, model=described)
    return type(model).save_pretrained(model, save_directory, *args, **keywords)


def _reload(wrapper: Any, model_id: Any, adapter_name: str, *args: Any, **keywords: Any) -> Any:
    """`Trainer` resumes, and takes its best checkpoint, by loading an adapter that the model already has."""
    known, folder = adapter_name in wrapper.peft_config, Path(model_id)
    result = type(wrapper).load_adapter(wrapper, model_id, adapter_name, *args, **keywords)
    places = [folder, folder.parent] if folder.name == adapter_name else [folder]
    file = next((place / BRANCHES for place in places if (place / BRANCHES).is_file()), None)
    if known and file:
        load_adapter(wrapper, file)
    elif known:
        warnings.warn(f"{folder} has no branches, so they stay as they are: save_adapter writes them", stacklevel=2)
    elif file:
        warnings.warn(
            f"the model keeps its branches; load_adapter(model, {os.fspath(file)!r}) swaps them", stacklevel=2
        )
    return result


def _warn_of_later_peft(model: Any, *_: Any) -> None:
    """PEFT's model is out of reach if it came after `convert`, and it saves only its own weights."""
    if hasattr(model, "peft_config") and not getattr(model, "_hf_peft_config_loaded", False):
        layers = [layer for layer in find_host(model).attentions if hasattr(layer, "translution")]
        if layers[0].link.wrapper is None and any(layer.translution.down.requires_grad for layer in layers):
            warnings.warn(
                "PEFT was applied after convert, so its save_pretrained and Trainer's checkpoints leave out the "
                "branches: call save_adapter too, or apply PEFT first",
                stacklevel=2,
            )


def _find_renamed(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`save_pretrained` writes some families' blocks under older names, which `Trainer` does not translate back."""
    own = {match.groups(): prefix + key for key, _ in model.named_parameters() if (match := _BRANCH_KEY.search(key))}
    for key in [key for key in state if key.startswith(prefix)]:
        if (match := _BRANCH_KEY.search(key)) and match.groups() in own:
            state[own[match.groups()]] = state.pop(key)
