"""Saving and loading: a folder with config.json and model.safetensors.

Two files cannot be replaced in one step, so the weights go last and decide. They carry a tag of their config. While a
save changes the config, the old one also lies beside them under that tag, and `load` prefers it. Wherever a save
stops, the folder therefore holds the previous model or the new one, whole.
"""

import hashlib
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from translution import atomic
from translution.formats import Format
from translution.models.base import Model
from translution.models.build import assemble, build_empty, check_shapes
from translution.models.config import ModelConfig, config_from_dict
from translution.models.create import cast
from translution.models.memory import check_memory

FORMAT = Format("translution-model")
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
MAX_CONFIG_BYTES = 2**22

_STAGING = ".saving"
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes config.json and model.safetensors into `folder`. If it fails, what the folder held is still whole.

    The model may be compiled, or wrapped in DistributedDataParallel; call this on one rank.

    Raises:
        FileExistsError: if the folder's config.json belongs to another library.
        ValueError: if the model's modules no longer match its config.

    Example:
        save(create_model("gpt-a", depth=1, vocab=256), "saved")
    """
    model = unwrap(model)
    save_state(model.config, model.state_dict(), folder)


def unwrap(model: nn.Module) -> Model:
    """The model inside `torch.compile` and data-parallel wrappers."""
    inner: Any = model
    while not isinstance(inner, Model):
        if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel):
            inner = inner.module
        elif hasattr(inner, "_orig_mod"):
            inner = inner._orig_mod
        else:
            raise TypeError(
                f"expected a model from create_model, load or from_authors, got {type(inner).__name__}; "
                "save any other module through its state_dict"
            )
    return inner


def plain_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state` under the keys that it would have with no block compiled or checkpointed."""
    return {_WRAPPERS.sub("", key): value for key, value in state.items()}


def save_state(config: ModelConfig, state: Mapping[str, Tensor], folder: str | os.PathLike[str]) -> None:
    """`save` for weights held apart from their model, such as those gathered from shards."""
    tensors = {key: value.detach().contiguous() for key, value in plain_state(state).items()}
    for key, value in tensors.items():
        if value.is_meta or hasattr(value, "full_tensor"):
            raise ValueError(f"cannot save {key}: it is {'on the meta device' if value.is_meta else 'sharded'}")
    shapes = {key: tuple(value.shape) for key, value in tensors.items()}
    check_shapes(build_empty(config), shapes, "cannot save weights that no longer match the model's config")
    text = FORMAT.text(config.to_dict())
    header = {"config": hashlib.sha256(text.encode()).hexdigest()[:16], "checksum": checksum(tensors.values())}

    folder = Path(folder).expanduser()
    _refuse_foreign(folder / CONFIG)
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.writing(folder / CONFIG), atomic.staging(folder, _STAGING) as staging:
        (staging / CONFIG).write_text(text, encoding="utf-8")
        try:
            save_file(tensors, staging / WEIGHTS, metadata=header)
        except SafetensorError as error:
            raise OSError(f"could not write {folder / WEIGHTS}: {error}") from error
        shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # safetensors ignores the umask
        _commit(staging, folder)


def checksum(tensors: Iterable[Tensor]) -> str:
    """The sum of the tensors' CRC-32s. safetensors keeps none, so it cannot tell when a file's values are damaged."""
    return f"{sum(zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data) for tensor in tensors):x}"


def _refuse_foreign(path: Path) -> None:
    """Other libraries use the same two names. Their models are not ours to replace."""
    try:
        foreign = json.loads(path.read_bytes()).get("format") != FORMAT.name
    except (OSError, ValueError, AttributeError, RecursionError):
        return
    if foreign:
        raise FileExistsError(f"{path} belongs to something other than a translution model; save to another folder")


def _commit(staging: Path, folder: Path) -> None:
    kept = None
    with suppress(OSError, ValueError), _open_weights(folder / WEIGHTS) as weights:
        kept = _kept_config(folder, weights)
    if kept is not None and not kept.exists() and (folder / CONFIG).exists():
        shutil.copyfile(folder / CONFIG, staging / kept.name)
        atomic.publish(staging / kept.name, kept)
    try:
        atomic.publish(staging / CONFIG, folder / CONFIG)
        atomic.publish(staging / WEIGHTS, folder / WEIGHTS)
    except BaseException:
        if kept is not None and (staging / WEIGHTS).exists():
            with suppress(OSError):
                os.replace(kept, folder / CONFIG)
        raise
    for stale in folder.glob(".config-*.json"):
        stale.unlink()


def _kept_config(folder: Path, weights: Any) -> Path:
    """Where these weights' config lies while a save is replacing config.json."""
    tag = (weights.metadata() or {}).get("config", "")
    return folder / f".config-{tag if re.fullmatch('[0-9a-f]{16}', tag) else 'untagged'}.json"


def load(
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Any:
    """Opens a folder written by `save`, a training run or `save_pretrained`, in evaluation mode.

    A run gives its best weights, and its subfolder `last` the last. `predict` also applies the run's preprocessing.
    A converted model comes back as it was saved. An exported one comes back as our own, with any LoRA merged.
    `dtype` defaults to that of the saved weights, and `device` to torch's default device.

    Raises:
        FileNotFoundError: if the folder holds no model.
        ValueError: for a truncated, foreign or newer file, or weights that fail their checksum. It names the file.
        MemoryError: before allocating, if the weights cannot fit on the device.

    Example:
        save(create_model("gpt-a", depth=1, vocab=256), "saved")
        model = load("saved", dtype=torch.bfloat16)
    """
    folder = Path(folder).expanduser()
    if is_of_transformers(folder):
        return import_module("translution.hf.folders").load_folder(folder, device, dtype, backend)
    config = load_config(folder)
    device = torch.get_default_device() if device is None else torch.device(device)
    source = f"{folder / WEIGHTS} does not match {CONFIG}"
    with _open_weights(folder / WEIGHTS) as weights:
        model = build_empty(config, backend=backend)
        keys = weights.keys()
        shapes = {key: tuple(weights.get_slice(key).get_shape()) for key in keys}
        check_shapes(model, shapes, source)
        saved = weights.get_tensor(min(keys, key=lambda key: math.prod(shapes[key]))).dtype
        check_memory(cast(model, dtype or (saved if saved.is_floating_point else None)), device=device)
        stored = (weights.metadata() or {}).get("checksum")
        if stored is not None and stored != checksum(map(weights.get_tensor, keys)):
            raise ValueError(
                f"{folder / WEIGHTS} is damaged: its weights are not those that were saved. Restore it or, if you "
                "edited it, save it without the checksum in its metadata"
            )
        # Copied, because the file's own tensors are views of a mapping that would break if the file were overwritten.
        state = {key: weights.get_tensor(key).to(device, dtype, copy=True) for key in keys}
    return assemble(model, state, source).eval()


def load_config(folder: str | os.PathLike[str]) -> ModelConfig:
    """The config of the model saved in `folder`, without reading its weights."""
    folder = Path(folder).expanduser()
    if is_of_transformers(folder):
        return import_module("translution.hf.folders").load_config(folder)
    if folder.is_file():
        raise NotADirectoryError(
            f"{folder} is a file; expected the folder that holds {CONFIG} and {WEIGHTS} "
            "(from_authors reads the authors' checkpoints)"
        )
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            problem = f"it has no {name}" if folder.is_dir() else "there is no such folder"
            raise FileNotFoundError(f"{folder} is not a saved model: {problem}")
    with _open_weights(folder / WEIGHTS) as weights:
        kept = _kept_config(folder, weights)
    path = kept if kept.exists() else folder / CONFIG
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is not a model's config: it is larger than {MAX_CONFIG_BYTES:,} bytes")
    values = FORMAT.read(path)
    try:
        return build_empty(config_from_dict(values)).config  # building has the mixers check their options
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def is_of_transformers(folder: Path) -> bool:
    """Whether `save_pretrained` wrote the folder: for a converted or an exported model, or for PEFT's adapters."""
    with suppress(OSError, ValueError, TypeError, RecursionError), (folder / CONFIG).open("rb") as file:
        keys = {*json.loads(file.read(MAX_CONFIG_BYTES))}
        if "format" in keys or keys & {"translution", "translution_branches"}:
            return "format" not in keys
    named = [path for path in folder.glob("*/adapter_config.json") if (folder / "README.md").is_file()]
    return any(path.is_file() for path in (folder / "translution.safetensors", folder / "adapter_config.json", *named))


@contextmanager
def _open_weights(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as weights:
            yield weights
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error
