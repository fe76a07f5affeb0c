"""A converted model's branches as one small safetensors file."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from translution import checks
from translution.atomic import replacing
from translution.interop.branch import Branch
from translution.interop.conversion import Model, allocate, attach, build_branch, find_host, freeze_host
from translution.interop.host import Host
from translution.ops import BACKENDS

FORMAT = "translution-adapter"
VERSION = 1
SAMPLES = 64  # entries of each block's query projection, by which a file knows its host
TOLERANCE = 2**-7  # their relative distance; rounding to bfloat16 moves them by at most half of this


def save_adapter(model: torch.nn.Module, path: str | os.PathLike[str], *, include: Sequence[str] = ()) -> None:
    """Writes what `convert` added, with its options, to one safetensors file. If it fails, an earlier file stays whole.

    `include` names submodules of the host to save as well, such as a newly trained "classifier".
    """
    host, path = find_host(model), Path(path).expanduser()
    if not (branches := host.branches()):
        raise ValueError(f"this {type(host.model).__name__} has no adapter to save: call convert first")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; expected a file name such as {path / 'adapter.safetensors'}")
    extras = _included(host, [include] if isinstance(include, str) else include)
    tensors = _branch_tensors(branches) | {f"host.{key}": value for key, value in extras.items()}
    for key, value in tensors.items():
        if value.is_meta or hasattr(value, "full_tensor"):
            raise ValueError(f"cannot save {key}: it is {'on the meta device' if value.is_meta else 'sharded'}")
    _warn_of_unsaved(host, extras)
    tensors["samples"] = _samples(host)
    options = {"host": _describe(host), "blocks": {index: _options(branch) for index, branch in branches.items()}}
    data = save(
        {key: value.to("cpu", copy=True).contiguous() for key, value in tensors.items()},
        {"format": FORMAT, "version": str(VERSION), "options": json.dumps(options)},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write_bytes(data)


def load_adapter(
    model: Model, path: str | os.PathLike[str], *, freeze: bool = False, check_host: bool = True, backend: str = "auto"
) -> Model:
    """Converts `model` in place as the file says, gives it the saved weights, and returns it.

    A model already converted in the same way has its weights replaced. If this raises, the model is as it was.

    Args:
        freeze: leave only the branches trainable.
        check_host: refuse a host of the right shape whose weights are not those that the adapter was saved with.
        backend: that of the branches that this adds.
    """
    checks.flag("freeze", freeze)
    checks.flag("check_host", check_host)
    checks.one_of("backend", backend, BACKENDS)
    path = Path(path).expanduser()
    saved, blocks, tensors = _read(path)
    present = find_host(model).branches()
    host = find_host(model, to_change=not present)
    if changes := [
        f"{key} {saved.get(key)}, not {own}" for key, own in _describe(host).items() if saved.get(key) != own
    ]:
        raise ValueError(f"{path} is for another host, with {'; '.join(changes)}")
    try:
        if not blocks or not set(blocks) <= set(range(len(host.attentions))):
            raise ValueError(f"it names the blocks {sorted(blocks)}")
        branches = {index: build_branch(host, {**options, "backend": backend}) for index, options in blocks.items()}
        samples = tensors.pop("samples").view(len(host.attentions), SAMPLES).float()
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is a damaged adapter: {error}") from error
    if check_host and not torch.dist(_samples(host), samples) <= TOLERANCE * samples.norm():
        raise ValueError(
            f"{path} is for another host: this {host.family} has the same shape, but other weights. "
            "Load the model that the adapter was trained on, or pass check_host=False"
        )
    if present and {i: _options(b) for i, b in present.items()} != {i: _options(b) for i, b in branches.items()}:
        raise ValueError(f"the model is converted with other layers or options than {path}; load it onto a fresh copy")
    own = {f"host.{key}": value for key, value in host.model.state_dict().items()}
    _check_shapes(path, tensors, _branch_tensors(branches) | {key: own[key] for key in tensors if key in own})

    if not present:
        allocate(host, branches)
        attach(host, branches)
    targets = own | _branch_tensors(host.branches())
    for key, value in tensors.items():
        targets[key].copy_(value)
    if freeze:
        freeze_host(host)
    return model


def _describe(host: Host) -> dict[str, Any]:
    sizes = {key: getattr(host, key) for key in ("dim", "heads", "head_dim", "causal", "class_token")}
    return {"family": host.family, "depth": len(host.attentions), **sizes}


def _options(branch: Branch) -> dict[str, Any]:
    axes = branch.geometry.axes
    return {
        "rank": branch.rank,
        "relative": branch.relative,
        "sharing": axes[0].sharing,
        "radius": None if axes[0].sharing == "none" else [axis.radius for axis in axes],
        "grid": list(branch.geometry.grid),
    }


def _branch_tensors(branches: Mapping[int, Branch]) -> dict[str, Tensor]:
    return {f"blocks.{i}.{key}": x for i, branch in branches.items() for key, x in branch.state_dict().items()}


def _samples(host: Host) -> Tensor:
    weights = [host.weight(index).detach().flatten() for index in range(len(host.attentions))]
    return torch.stack([x[torch.arange(SAMPLES) * (len(x) - 1) // (SAMPLES - 1)].float().cpu() for x in weights])


def _included(host: Host, names: Sequence[str]) -> dict[str, Tensor]:
    state = {key: value for key, value in host.model.state_dict().items() if ".translution." not in key}
    found: dict[str, Tensor] = {}
    for name in names:
        if not (part := {key: value for key, value in state.items() if f"{key}.".startswith(f"{name}.")}):
            children = ", ".join(child for child, _ in host.model.named_children())
            raise ValueError(f"include names {name!r}, but the model has no weights there; its parts are {children}")
        found |= part
    return found


def _warn_of_unsaved(host: Host, extras: Mapping[str, Tensor]) -> None:
    """Whoever thaws part of a frozen host means to keep it. PEFT saves its own."""
    added = {id(p) for branch in host.branches().values() for p in branch.parameters()}
    others = {key: p.requires_grad for key, p in host.model.named_parameters() if id(p) not in added}
    unsaved = [key for key, trainable in others.items() if trainable and key not in extras]
    if unsaved and not all(others.values()) and not hasattr(host.model, "peft_config"):
        warnings.warn(f"{unsaved[0]} is trainable, but is not saved: name its module in include=", stacklevel=3)


def _read(path: Path) -> tuple[dict[str, Any], dict[int, Any], dict[str, Tensor]]:
    """The file's host, its options by block, and its tensors."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not an adapter: {'it is a folder' if path.is_dir() else 'no such file'}")
    try:
        with safe_open(path, framework="pt") as file:
            header, keys = file.metadata() or {}, file.keys()
            if header.get("format") != FORMAT:
                raise ValueError(f"{path} is not from save_adapter: expected the format {FORMAT!r} in its metadata")
            if header.get("version") != str(VERSION):
                raise ValueError(
                    f"{path} has format version {header.get('version')}, but this release reads version {VERSION}; "
                    "if a newer release wrote it, upgrade translution"
                )
            tensors = {key: file.get_tensor(key) for key in keys}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error
    try:
        options = json.loads(header["options"])
        return dict(options["host"]), {int(index): block for index, block in options["blocks"].items()}, tensors
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is a damaged adapter: its options cannot be read ({error!r})") from error


def _check_shapes(path: Path, saved: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for key in sorted({*saved, *expected}):
        there, here = (f"shape {tuple(x[key].shape)}" if key in x else "nothing" for x in (saved, expected))
        if there != here:
            raise ValueError(f"{path} does not fit this model: for {key} the file has {there} and the model {here}")
