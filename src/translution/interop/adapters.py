"""A converted model's branches as one small safetensors file."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from translution import checks
from translution.atomic import replacing
from translution.checks import some
from translution.formats import Format
from translution.interop import host_weights
from translution.interop.branch import AnyBranch, build_branch
from translution.interop.conversion import Model, allocate, attach, find_host, freeze_host
from translution.interop.host import Host
from translution.ops import BACKENDS

FORMAT = Format("translution-adapter", 2)


class Adapter(NamedTuple):
    host: dict[str, Any]
    blocks: dict[int, Any]
    weights: list[str]  # the host's keys that have a fingerprint
    model: dict[str, Any]  # its class and config, where a folder has nothing else to tell them
    tensors: dict[str, Tensor]

    def options(self) -> dict[str, Any]:
        """All but the tensors, for JSON."""
        options = {"host": self.host, "blocks": self.blocks, "weights": self.weights}
        return options | ({"model": self.model} if self.model else {})

    def write(self, path: Path) -> None:
        data = save(self.tensors, FORMAT.header() | {"options": json.dumps(self.options())})
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write_bytes(data)


def save_adapter(model: torch.nn.Module, path: str | os.PathLike[str], *, include: Sequence[str] = ()) -> None:
    """Writes what `convert` added, with its options, to one safetensors file. If it fails, an earlier file stays whole.

    A head that was newly drawn or is trainable goes with it. `include` names other submodules of the host to save.

    Raises:
        ValueError: if the model is not converted, or `include` names nothing. It warns of unsaved trainable weights.

    Example:
        from transformers import GPT2Config, GPT2LMHeadModel

        model = convert(GPT2LMHeadModel(GPT2Config(n_embd=24, n_layer=2, n_head=2)), "depthwise", freeze=True)
        save_adapter(model, "adapter.safetensors")
    """
    host, path = find_host(model), Path(path).expanduser()
    if not host.branches():
        raise ValueError(f"this {type(host.model).__name__} has no adapter to save: call convert first")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; expected a file name such as {path / 'adapter.safetensors'}")
    extras = _included(host, [include] if isinstance(include, str) else include)
    pack_adapter(host, extras=extras).write(path)
    _warn_of_unsaved(host, {*extras, *host_weights.head_keys(host).values()})


def pack_adapter(host: Host, *, extras: Sequence[str] = (), state: Mapping[str, Tensor] = {}) -> Adapter:
    """`state` has tensors to take in the place of the host's own."""
    state, branches = (
        {**dict(host.model.named_buffers()), **dict(host.model.named_parameters()), **state},
        host.branches(),
    )
    if extras:
        state = host.model.state_dict() | state
    names = {id(p): key for key, p in host.model.named_parameters()}
    keys = {f"blocks.{i}.{key}": names[id(p)] for i, branch in branches.items() for key, p in branch.named_parameters()}
    keys |= {f"host.{key}": key for key in extras}
    keys |= {f"head.{plain}": key for plain, key in host_weights.head_keys(host).items() if key not in extras}
    tensors = {name: state[key] for name, key in keys.items()}
    for key, value in tensors.items():
        if value.is_meta or hasattr(value, "full_tensor"):
            raise ValueError(f"cannot save {key}: it is {'on the meta device' if value.is_meta else 'sharded'}")
    fingerprints = host_weights.fingerprints(host, state)
    tensors |= {
        "samples": host_weights.query_samples(host, state),
        "fingerprints": torch.stack([*fingerprints.values()]),
    }
    described = _describe(host) | {"causal": next(iter(branches.values())).geometry.causal}
    copies = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    return Adapter(described, {i: branch.options() for i, branch in branches.items()}, [*fingerprints], {}, copies)


def load_adapter(
    model: Model, path: str | os.PathLike[str], *, freeze: bool = False, check_host: bool = True, backend: str = "auto"
) -> Model:
    """Converts `model` in place as the file says, gives it the saved weights, and returns it.

    A model already converted in the same way has its weights replaced. If this raises, the model is as it was.

    Args:
        freeze: leave only the branches trainable.
        check_host: refuse a host of the right shape whose weights are not those that the adapter was saved with, and
            warn if only some differ.
        backend: that of the branches that this adds.

    Raises:
        ValueError: for a damaged or newer file, or a host of another family or shape. It names the difference.

    Example:
        from transformers import GPT2Config, GPT2LMHeadModel

        model = convert(GPT2LMHeadModel(GPT2Config(n_embd=24, n_layer=2, n_head=2)), "depthwise", freeze=True)
        save_adapter(model, "adapter.safetensors")
        load_adapter(model, "adapter.safetensors")
    """
    checks.flag("freeze", freeze)
    checks.flag("check_host", check_host)
    checks.one_of("backend", backend, BACKENDS)
    path = Path(path).expanduser()
    apply_adapter(model, read_adapter(path), path, check_host=check_host, backend=backend)
    if freeze:
        freeze_host(find_host(model))
    return model


def empty_branches(host: Host, adapter: Adapter, path: object, backend: str = "auto") -> dict[int, AnyBranch]:
    """The adapter's branches on the meta device, if it is for a host of this family and shape."""
    saved, blocks = adapter.host, adapter.blocks
    if saved.get("causal") is True and getattr(getattr(host.model, "config", None), "is_causal", None) is False:
        host = replace(host, causal=True)  # its layers warn that they have no weights for later tokens
    if changes := [
        f"{key} {saved.get(key)}, not {own}" for key, own in _describe(host).items() if saved.get(key) != own
    ]:
        raise ValueError(f"{path} is for another host, with {'; '.join(changes)}")
    try:
        if not blocks or not set(blocks) <= set(range(len(host.attentions))):
            raise ValueError(f"it names the blocks {sorted(blocks)}")
        return {index: build_branch(host, {**options, "backend": backend}) for index, options in blocks.items()}
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is a damaged adapter: {error}") from error


def apply_adapter(
    model: torch.nn.Module, adapter: Adapter, path: object, *, check_host: bool = True, backend: str = "auto"
) -> None:
    """`load_adapter` for one that has been read."""
    weights, tensors, present = adapter.weights, dict(adapter.tensors), find_host(model).branches()
    host = find_host(model, to_change=not present)
    branches = empty_branches(host, adapter, path, backend)
    try:
        samples = tensors.pop("samples").view(len(host.attentions), host_weights.SAMPLES).float()
        rows = tensors.pop("fingerprints", torch.empty(0)).view(len(weights), host_weights.FINGERPRINT).float()
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is a damaged adapter: {error}") from error
    if check_host and not host_weights.is_close(host_weights.query_samples(host, {}), samples):
        raise ValueError(
            f"{path} is for another host: this {host.family} has the same shape, but other weights. "
            "Load the model that the adapter was trained on, or pass check_host=False"
        )
    if present and {i: b.options() for i, b in present.items()} != {i: b.options() for i, b in branches.items()}:
        raise ValueError(f"the model is converted with other layers or options than {path}; load it onto a fresh copy")
    state = host.model.state_dict()
    own = {f"host.{key}": value for key, value in state.items()}
    own |= {f"head.{plain}": state[key] for plain, key in host_weights.own_keys(host).items() if key in state}
    heads = [key for key in tensors if key.startswith("head.")]
    unfit = {key: tensors.pop(key) for key in heads if key not in own or own[key].shape != tensors[key].shape}
    _check_shapes(path, tensors, _branch_tensors(branches) | {key: own[key] for key in tensors if key in own})

    if not present:
        allocate(host, branches)
        attach(host, branches)
    targets = own | _branch_tensors(host.branches())
    for key, value in tensors.items():
        targets[key].copy_(value)
    found = host_weights.fingerprints(host, state) if check_host else {}
    other = [key for key, row in zip(weights, rows, strict=True) if not host_weights.is_close(found.get(key, row), row)]
    if other := sorted({*other, *(key.removeprefix("head.") for key in unfit if key in own)}):
        warnings.warn(
            f"{path} was trained with other weights in {some(other)}, so the outputs will differ. "
            "save_adapter(include=...) saves such parts",
            stacklevel=3,
        )


def _describe(host: Host) -> dict[str, Any]:
    sizes = {key: getattr(host, key) for key in ("dim", "heads", "head_dim", "causal", "class_token")}
    return {"family": host.family, "depth": len(host.attentions), **sizes}


def _branch_tensors(branches: Mapping[int, AnyBranch]) -> dict[str, Tensor]:
    return {f"blocks.{i}.{key}": x for i, branch in branches.items() for key, x in branch.state_dict().items()}


def _included(host: Host, names: Sequence[str]) -> list[str]:
    keys, found = [key for key in host.model.state_dict() if ".translution." not in key], []
    for name in names:
        if not (part := [key for key in keys if f"{key}.".startswith(f"{name}.")]):
            children = ", ".join(child for child, _ in host.model.named_children())
            raise ValueError(f"include names {name!r}, but the model has no weights there; its parts are {children}")
        found += part
    return found


def _warn_of_unsaved(host: Host, saved: set[str]) -> None:
    """Whoever thaws part of a frozen host means to keep it. PEFT saves its own."""
    added = {id(p) for branch in host.branches().values() for p in branch.parameters()}
    others = {key: p.requires_grad for key, p in host.model.named_parameters() if id(p) not in added}
    unsaved = [key for key, trainable in others.items() if trainable and key not in saved]
    if unsaved and not all(others.values()) and not hasattr(host.model, "peft_config"):
        warnings.warn(f"{unsaved[0]} is trainable, but is not saved: name its module in include=", stacklevel=3)


def read_adapter(path: Path) -> Adapter:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not an adapter: {'it is a folder' if path.is_dir() else 'no such file'}")
    try:
        with safe_open(path, framework="pt") as file:
            header, keys = file.metadata() or {}, file.keys()
            FORMAT.version_of(path, header)
            tensors = {key: file.get_tensor(key) for key in keys}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error
    return parse_adapter(header.get("options"), tensors, path)


def parse_adapter(options: Any, tensors: dict[str, Tensor], path: object) -> Adapter:
    """`options` are those of `Adapter.options`, or their JSON."""
    try:
        options = json.loads(options) if isinstance(options, str) else options
        blocks = {int(index): block for index, block in options["blocks"].items()}
        weights = [*map(str, options.get("weights", ()))]
        return Adapter(dict(options["host"]), blocks, weights, dict(options.get("model", {})), tensors)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is a damaged adapter: its options cannot be read ({error!r})") from error


def _check_shapes(path: object, saved: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for key in sorted({*saved, *expected}):
        there, here = (f"shape {tuple(x[key].shape)}" if key in x else "nothing" for x in (saved, expected))
        if there != here:
            raise ValueError(f"{path} does not fit this model: for {key} the file has {there} and the model {here}")
