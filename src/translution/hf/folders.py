"""`translution.load` and `--init` for the folders that transformers and PEFT write."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from translution.checks import one_of
from translution.hf.converted import load_marked, plain_from_pretrained, stray_branches
from translution.hf.model import TranslutionConfig, TranslutionForCausalLM, run_files
from translution.interop.adapters import load_adapter
from translution.interop.alpha_branch import Branch
from translution.interop.folders.marks import (
    BRANCHES,
    CONFIG,
    KEY,
    PEFT_CONFIG,
    is_named_adapter,
    peft_branches,
    unmarked_branches,
)
from translution.interop.folders.saving import converted_in
from translution.models.build import assemble, build_empty
from translution.models.config import GPTConfig
from translution.ops import BACKENDS


def load_folder(folder: Path, device: Any, dtype: torch.dtype | None, backend: str) -> Any:
    """A converted model as it was saved; or one of our own, with its PEFT adapter merged."""
    one_of("backend", backend, BACKENDS)
    adapters = _peft_adapters(folder)
    place = next(iter(adapters.values()), folder)
    try:
        with quietly():
            if adapters and (saved := peft_branches(place, {})[0]):
                model = _with_peft(_host_under_peft(folder, saved, place, dtype), adapters, backend)
            elif adapters or (config := _read(folder / CONFIG)).get("model_type") == TranslutionConfig.model_type:
                model = _own(folder, adapters, dtype, backend)
            else:
                model = _converted(folder, config, dtype, backend)
    except SafetensorError as error:
        raise ValueError(f"{folder} holds weights that are truncated or are not safetensors: {error}") from error
    return model.to(torch.get_default_device() if device is None else device).eval()


def load_config(folder: Path) -> GPTConfig:
    """That of one of our own models."""
    config = TranslutionConfig.get_config_dict(_base(folder))[0]
    if config.get("model_type") != TranslutionConfig.model_type:
        raise ValueError(f"{folder} holds a {config.get('model_type', 'model')} of transformers, not one of our own")
    return TranslutionConfig.from_dict(config, name_or_path=os.fspath(folder)).own()


def run_folder(folder: Path) -> Path:
    """Where the data.json of the run behind one of our own models lies, if it has been kept."""
    return next((path.parent for path in run_files(_base(folder)).values()), folder)


@contextmanager
def quietly() -> Iterator[None]:
    """transformers would draw a bar for each file, and report the branches of a bare host's weights as unexpected."""
    logging = transformers.logging
    level = logging.get_verbosity()
    bars = logging.set_tqdm_hook(lambda make, args, keywords: make(*args, **keywords | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(bars)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from error


def _peft_adapters(folder: Path) -> dict[str, Path]:
    """By name. PEFT saves each but "default" in a subfolder."""
    found = {"default": folder} if (folder / PEFT_CONFIG).is_file() else {}
    if found or not (folder / CONFIG).is_file():
        found |= {place.name: place for place in sorted(folder.iterdir()) if is_named_adapter(place)}
    return found


def _base(folder: Path) -> Any:
    """The folder or repository that has the whole model's weights."""
    if not (adapters := _peft_adapters(folder)):
        return folder
    if not (source := _read(next(iter(adapters.values())) / PEFT_CONFIG).get("base_model_name_or_path")):
        raise ValueError(f"{folder} holds adapters, but does not name their host: load it, then give it to PeftModel")
    return source


def _class_named(folder: Path, name: Any) -> Any:
    kind = getattr(transformers, str(name), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ValueError(
            f"{folder} holds a {name or 'model'} from outside transformers: import translution.hf, and load it as "
            f"you would without branches. load_adapter takes those alone from {os.fspath(folder / BRANCHES)!r}"
        )
    return kind


def _converted(folder: Path, config: dict[str, Any], dtype: torch.dtype | None, backend: str) -> Any:
    kind = _class_named(folder, next(iter(config.get("architectures") or ()), None))
    options: dict[str, Any] = {"dtype": dtype, "use_safetensors": True, "output_loading_info": True}
    if KEY in config:
        model, report = load_marked(kind, folder, backend=backend, **options)
    else:
        model, report = plain_from_pretrained(kind, folder, **options)
        if not (stray_branches(report) or unmarked_branches(folder)):
            raise ValueError(f"{folder} holds a {kind.__name__} with no branches; open it with from_pretrained")
        load_adapter(model, folder / BRANCHES, backend=backend)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{folder} is incomplete: it lacks {missing[0]}")
    return model


def _host_under_peft(folder: Path, saved: Any, place: Path, dtype: torch.dtype | None) -> Any:
    """Bare, and with the head that it had. The adapter has the weights of a head that is new."""
    kind = _class_named(folder, saved.model.get("class"))
    config = kind.config_class.from_dict(saved.model["config"])
    options = {"dtype": dtype or config.dtype, "revision": _read(place / PEFT_CONFIG).get("revision") or "main"}
    return plain_from_pretrained(kind, _base(folder), config=config, ignore_mismatched_sizes=True, **options)


def _with_peft(model: Any, adapters: dict[str, Path], backend: str = "auto") -> Any:
    (name, first), *others = adapters.items()
    model = import_module("peft").PeftModel.from_pretrained(model, os.fspath(first), name)
    for name, place in others:
        model.load_adapter(os.fspath(place), name)
    if active := [name for name in _read(first / PEFT_CONFIG).get(KEY, {}).get("active", ()) if name in adapters]:
        model.set_adapter(active[0], inference_mode=True)
    if len(active) > 1:
        model.base_model.set_adapter(active, inference_mode=True)
    for branch in host.branches().values() if (host := converted_in(model)) else ():
        if isinstance(branch.requires_grad_(), Branch):
            branch.backend = backend
    return model


def _own(folder: Path, adapters: dict[str, Path], dtype: torch.dtype | None, backend: str) -> Any:
    empty = build_empty(load_config(folder), backend=backend)
    model = TranslutionForCausalLM.from_pretrained(_base(folder), dtype=dtype, use_safetensors=True)
    model = _with_peft(model, adapters).merge_and_unload() if adapters else model
    # Copied, because transformers' tensors may be views of a mapping that would break if the file were overwritten.
    return assemble(empty, {key: value.clone() for key, value in model.model.state_dict().items()}, str(folder))
