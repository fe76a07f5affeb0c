"""A converted model's own `save_pretrained` and `load_adapter`, which `Trainer` and pushes to the Hub go through."""

import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from translution.interop.adapters import Adapter, apply_adapter, pack_adapter
from translution.interop.conversion import hosts_in
from translution.interop.folders.marks import BRANCHES, PEFT_PREFIX, mark_config, mark_peft, peft_branches
from translution.interop.host import Converted, Host

_BRANCH_KEY = re.compile(r"(?:^|\.)(\d+)\.(?:[a-z_]+\.)+translution\.(\w+)$")
_UPLOAD = "_upload_modified_files"


def keep_branches(host: Host, *, first: bool) -> None:
    """Makes the saving and loading of the host, of the models inside it and of PEFT's wrapper cover the branches."""
    if first:
        for part in host.model.modules():
            if hasattr(type(part), _UPLOAD) and host.attentions[0] in part.modules():
                vars(part)["save_pretrained"] = partial(_save, part)
        host.model.register_load_state_dict_pre_hook(_find_renamed)
        host.model.register_state_dict_pre_hook(_mark_for_outer_model)
    if host.wrapper is not None:
        _cover_peft(host.wrapper)


def _is_peft(model: Any) -> bool:
    return hasattr(type(model), "get_base_model")


def _cover_peft(wrapper: Any) -> None:
    wrapper.save_pretrained, wrapper.load_adapter = partial(_save, wrapper), partial(load_with_peft, wrapper)


def _notice_later_peft(parent: Any, name: str, child: Any) -> None:
    """PEFT tells a model nothing when it wraps it, and would save only its own weights."""
    if name == "base_model" and _is_peft(parent) and _has_branches(child):
        _cover_peft(parent)


register_module_module_registration_hook(_notice_later_peft)


def _has_branches(model: Any) -> bool:
    return any(isinstance(part, Converted) for part in model.modules())


def converted_in(model: Any) -> Host | None:
    """The host that has the model's branches, if it has any."""
    if len(links := {part.link for part in model.modules() if isinstance(part, Converted)}) > 1:
        raise ValueError("a folder can hold the branches of only one converted part; save each part on its own")
    return next(host for host in hosts_in(model) if host.branches()) if links else None


def host_for(model: Any, adapter: Adapter, source: object) -> Host:
    """The part of `model` that the adapter is for."""
    for host in hosts_in(model):
        if host.family == adapter.host.get("family"):
            return host
    raise ValueError(f"{source} has branches for a {adapter.host.get('family')}, which a {type(model).__name__} lacks")


def _save(model: Any, save_directory: Any, *args: Any, **keywords: Any) -> Any:
    save = type(model).save_pretrained
    given = inspect.signature(save).bind(model, save_directory, *args).arguments | keywords
    host, main, state = converted_in(model), given.get("is_main_process", True), given.get("state_dict") or {}
    if host is None or not (main if _is_peft(model) else model.should_save_on_this_rank(main)):
        return save(model, save_directory, *args, **keywords)
    # A given state may have been gathered from shards, or have been filtered.
    prefix = next(f"{name}." * bool(name) for name, part in model.named_modules() if part is host.model)
    adapter = pack_adapter(host, state={key.removeprefix(prefix): value for key, value in state.items()})
    if keywords.get("state_dict"):
        keywords["state_dict"] = {key: p for key, p in model.named_parameters() if _BRANCH_KEY.search(key)} | state

    def finish(folder: Any) -> None:
        if _is_peft(model):
            for name in given.get("selected_adapters") or model.peft_config:
                facts = {"peft_type": model.peft_config[name].peft_type, "active": model.active_adapters}
                place, pickled = Path(folder, name * (name != "default")), not given.get("safe_serialization", True)
                mark_peft(place, model.get_base_model(), adapter, facts, pickled=pickled)
        elif model._hf_peft_config_loaded:
            method = model.peft_config[model.active_adapters()[0]].peft_type
            mark_peft(Path(folder), model, adapter, {"peft_type": method, "active": ["default"]})
        else:
            mark_config(Path(folder), model, host, adapter)
        adapter.write(Path(folder, BRANCHES))

    with _before_upload(model, finish):
        result = save(model, save_directory, *args, **keywords)
    finish(save_directory)
    return result


@contextmanager
def _before_upload(model: Any, action: Callable[[Any], None]) -> Iterator[None]:
    """`save_pretrained(push_to_hub=True)` uploads before it returns."""
    upload = getattr(model, _UPLOAD)

    def act_then_upload(folder: Any, *args: Any, **keywords: Any) -> Any:
        action(folder)
        return upload(folder, *args, **keywords)

    vars(model)[_UPLOAD] = act_then_upload
    try:
        yield
    finally:
        del vars(model)[_UPLOAD]


def _mark_for_outer_model(*_: Any) -> None:
    """If `convert` was given a part of a model, the whole is out of reach until its `save_pretrained` is under way."""
    for frame, _line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_qualname == "PreTrainedModel.save_pretrained" and frame.f_locals["save_on_this_rank"]:
            model, folder = frame.f_locals["self"], Path(frame.f_locals["save_directory"])
            if _UPLOAD not in vars(model) and (host := converted_in(model)):
                if model._hf_peft_config_loaded:
                    raise ValueError("this would leave out the branches: give convert the whole model, not a part")
                mark_config(folder, model, host, pack_adapter(host))


def load_with_peft(wrapper: Any, model_id: Any, adapter_name: str, *args: Any, **keywords: Any) -> Any:
    """`PeftModel.load_adapter`. Its `from_pretrained`, and `Trainer`, load an adapter that the model already has."""
    load = partial(inspect.unwrap(type(wrapper).load_adapter), wrapper, model_id, adapter_name, *args, **keywords)
    (adapter, _), known = peft_branches(model_id, keywords), adapter_name in wrapper.peft_config
    if adapter is None:
        if known and (host := converted_in(wrapper)) and any(p.requires_grad for p in branch_weights(host)):
            warnings.warn(f"{model_id} has no branches, so they stay as they are", stacklevel=2)
        return load()
    if not known:
        check_shared(wrapper, adapter, model_id)
    with wrapper.register_load_state_dict_pre_hook(_drop_branches):
        result = load()
    if known:
        add_branches(wrapper, adapter, model_id, trainable=args[0] if args else keywords.get("is_trainable", False))
        _cover_peft(wrapper)
    return result


def check_shared(model: Any, adapter: Adapter, source: object) -> None:
    """All of a model's PEFT adapters share its branches, so a further adapter cannot bring its own."""
    if (host := converted_in(model)) is None:
        raise ValueError(f"{source} has branches, which would change the model's other adapters: load it first")
    own = pack_adapter(host).tensors
    if not all(key in own and own[key].equal(x) for key, x in adapter.tensors.items() if key.startswith("blocks.")):
        warnings.warn(f"the model keeps its branches, which are not those that {source} was saved with", stacklevel=3)


def add_branches(model: Any, adapter: Adapter, source: object, *, trainable: bool) -> None:
    host, new = host_for(model, adapter, source), not _has_branches(model)
    apply_adapter(host.model if host.wrapper is None else host.wrapper, adapter, source)
    for weight in branch_weights(host) if new else ():
        weight.requires_grad_(trainable)


def branch_weights(host: Host) -> list[Tensor]:
    return [weight for branch in host.branches().values() for weight in branch.parameters()]


def _drop_branches(_: Any, state: dict[str, Tensor], *__: Any) -> None:
    for key in [key for key in state if key.startswith((PEFT_PREFIX, "translution."))]:  # under a prompt, the second
        del state[key]


def _find_renamed(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`save_pretrained` writes some families' blocks under older names, which `Trainer` does not translate back."""
    own = {match.groups(): prefix + key for key, _ in model.named_parameters() if (match := _BRANCH_KEY.search(key))}
    for key in [key for key in state if key.startswith(prefix)]:
        if (match := _BRANCH_KEY.search(key)) and match.groups() in own:
            state[own[match.groups()]] = state.pop(key)
        elif match and match[2].endswith("_table") and (match[1], "near_weight") in own:
            raise ValueError(f'{key} is of α\'s branch, but the model has the depthwise one: convert it with "alpha"')
