"""translution import"""

import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

# What the authors' scripts fix.
HEAD_DIM, IMAGE_SIZE, GPT2_VOCAB = 64, 224, 50257
MEAN, STD, CENTER_CROP = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224 / 256


@dataclass(frozen=True)
class Options:
    """Turns a checkpoint of the authors' scripts into a folder that load, evaluate, predict and generate open."""

    checkpoint: tyro.conf.Positional[Path]
    """A file such as model_best.pth.tar, or a state dict saved by torch or safetensors."""
    out: Path
    """The folder to write. It must be new or empty."""
    revision: Literal["2025-10", "2025-12"]
    """The version of the authors' code that trained it. The two save the same keys, but compute different things."""
    heads: int | None = None
    """Unset: as many as make a head 64 wide, as in all the authors' models."""
    image_size: tuple[int, ...] | None = None
    """A ViT's input: one number, or height and width. Unset: 224."""
    patch_size: tuple[int, ...] | None = None
    """A ViT's patch: one number, or height and width. Unset: the colour square that fits the weights."""
    classes: Path | None = None
    """A ViT's class names: a folder of class folders, such as ImageNet's val, or a text file with one name a line.
    Unset: numbers from 0."""
    tokenizer: str | None = None
    """A GPT's tokenizer: a Hugging Face name, a tokenizer.json, 'bytes' or 'ids:N'. Unset: GPT-2's for its
    vocabulary of 50,257, and otherwise plain ids."""


def run(options: Options) -> None:
    from translution import atomic
    from translution.data.cut import Cut
    from translution.data.pipeline import Fitted
    from translution.interop.authors import from_authors
    from translution.models.storage import save
    from translution.runs.data import save_fitted

    path, out = options.checkpoint.expanduser(), options.out.expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} already exists; give --out a new or empty folder")
    state = _read(path)
    try:
        model = from_authors(state, revision=options.revision, **_shape(state, options))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    describe = _describe_images if model.config.family == "vit" else _describe_text
    kind, inputs = describe(model.config, options)
    out.mkdir(parents=True, exist_ok=True)
    with atomic.staging(out) as staging:
        save(model, staging)
        save_fitted(Fitted(kind, Cut()), staging)
        for file in staging.iterdir():
            atomic.publish(file, out / file.name)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"Wrote {out}: {size:,} parameters, {model.config.heads} heads, {inputs}.")


def _read(path: Path) -> Mapping[str, Any]:
    import torch
    from safetensors.torch import load_file

    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a checkpoint: {'it is a folder' if path.is_dir() else 'no such file'}")
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        saved: Any = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is not a checkpoint of only tensors and plain values. Nothing else is unpickled, as that could "
            "run code; where you trust the file, save its 'state_dict' alone"
        ) from error
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged file raises almost anything
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is truncated or is not a checkpoint ({type(error).__name__}: {cause})") from error
    state = saved.get("state_dict", saved) if isinstance(saved, Mapping) else saved
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise ValueError(f"{path} holds a {type(state).__name__}; expected a state dict, with names for keys")
    return state


def _shape(state: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """`from_authors`' sizes: those given, or else what the authors' scripts would have used."""

    def width(ending: str) -> int:
        shapes = (getattr(value, "shape", ()) for key, value in state.items() if key.endswith(ending))
        return next((shape[-1] for shape in shapes if shape), 0)

    inner = width("to_out.0.weight") or width("layers.0.0.norm.weight")  # one head as wide as the model has no to_out
    if options.heads is None and inner % HEAD_DIM:
        raise ValueError(f"its attention is {inner} wide, which is not a number of heads of {HEAD_DIM}: give --heads")
    image, patch = options.image_size, options.patch_size
    if values := width("to_patch_embedding.1.weight"):
        side = math.isqrt(values // 3)
        if patch is None and 3 * side**2 != values:
            raise ValueError(f"its patches hold {values} values, which is not a colour square: give --patch-size")
        image, patch = image or (IMAGE_SIZE,), patch or (side,)
    sizes = {"image_size": image, "patch_size": patch}
    heads = max(inner // HEAD_DIM, 1) if options.heads is None else options.heads
    return {"heads": heads, **{key: size[0] if size and len(size) == 1 else size for key, size in sizes.items()}}


def _describe_images(config: Any, options: Options) -> tuple[Any, str]:
    from translution.data.files import listing
    from translution.data.images.kind import Images
    from translution.tasks.classification import Classification

    if options.tokenizer is not None:
        raise ValueError(f"--tokenizer does not apply to {options.checkpoint}, which is a ViT")
    if options.classes is None:
        names = [str(index) for index in range(config.classes)]
    elif (path := options.classes.expanduser()).is_dir():
        names, _ = listing(path)
    else:
        names = [name for line in path.read_text(encoding="utf-8-sig").splitlines() if (name := line.strip())]
    if not len(names) == len(set(names)) == config.classes:
        raise ValueError(
            f"{options.classes} has {len(names):,} class names, {len(set(names)):,} of them different, "
            f"but the checkpoint has {config.classes:,} classes"
        )
    colour = config.channels == len(MEAN)
    kind = Images(
        task=Classification(tuple(names)),
        image_size=config.image_size,
        object_size=config.image_size,
        mean=MEAN if colour else (0.0,) * config.channels,
        std=STD if colour else (1.0,) * config.channels,
        center_crop=CENTER_CROP if colour else None,
    )
    size = " × ".join(map(str, config.image_size))
    scaling = "ImageNet's centre crop and normalisation" if colour else "values from 0 to 1"
    naming = "" if options.classes else " named by number (--classes names them)"
    return kind, f"images of {size} with {scaling}, {config.classes:,} classes{naming}"


def _describe_text(config: Any, options: Options) -> tuple[Any, str]:
    from translution.data.text.kind import Text
    from translution.data.text.tokenizers import open_tokenizer

    if options.classes is not None:
        raise ValueError(f"--classes does not apply to {options.checkpoint}, which is a GPT")
    name = options.tokenizer or ("gpt2" if config.vocab == GPT2_VOCAB else f"ids:{config.vocab}")
    tokenizer = open_tokenizer(name)
    if tokenizer.vocab != config.vocab:
        raise ValueError(f"the tokenizer {name} has {tokenizer.vocab:,} ids, but the checkpoint has {config.vocab:,}")
    return Text(
        tokenizer=tokenizer, context=config.context, documents="joined"
    ), f"context {config.context}, tokenizer {name}"
