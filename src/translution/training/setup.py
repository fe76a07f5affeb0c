"""From the options as given, and the data, to a run with nothing left open."""

import json
import math
import os
from dataclasses import dataclass, replace
from typing import Any

from translution.checks import one_of
from translution.data.batches import TrainBatches
from translution.data.description import GridDescription, SequenceDescription
from translution.data.files import VERSION
from translution.data.loading import HOLDS, Data, open_data
from translution.layers.spec import format_value
from translution.models.config import ModelConfig
from translution.models.create import create_model
from translution.models.names import MODELS, family_of
from translution.models.storage import load_config
from translution.training import finetune
from translution.training.options import MAX_STEPS, Architecture, TrainOptions

DEFAULT_STEPS = 1000
PATCHES = 64
_NO_PATCH = "no patch size suits images of"
FAMILY = {
    "images": "vit",
    "sequences": "vit",
    "text": "gpt",
    "masked": "encoder",
    "labelled": "encoder",
    "points": "points",
}
BATCH_SIZE = {"images": 64, "sequences": 32, "text": 16, "masked": 16, "labelled": 32, "points": 32}


@dataclass(frozen=True)
class RunSetup:
    options: TrainOptions
    data: Data
    config: ModelConfig
    steps: int
    batch_size: int
    batches: TrainBatches
    eval_every: int
    metric: str
    notes: list[str]

    def identity(self) -> dict[str, Any]:
        """What a resumed run must have in common with this one, as JSON holds it."""
        options = self.options.hyperparameters() | {"batch_size": self.batch_size}
        if self.options.recipe.epochs is None:
            options["steps"] = self.steps
        return json.loads(
            json.dumps({"options": options, "data": self.data.fingerprint, "model": self.config.to_dict()})
        )


def open_for(source: str | os.PathLike[str], options: TrainOptions, version: int = VERSION) -> Data:
    """Opens data for the chosen model. Images that no patch size suits are resized a little, and sequences padded."""
    architecture = options.architecture
    pool = load_config(architecture.init).to_dict().get("pool") if architecture.init else architecture.pool
    data = open_data(os.fspath(source), options.inputs, kind=_kind_wanted(architecture), version=version, pool=pool)
    if isinstance(data.description, SequenceDescription):
        (length,) = data.description.image_size
        patch_size = (
            load_config(architecture.init).to_dict()["patch_size"] if architecture.init else architecture.patch_size
        )
        patch = (patch_size or choose_patch((length,))[0])[0]
        return data.described(replace(data.description, image_size=(patch * math.ceil(length / patch),)))
    if data.description.kind != "images" or architecture.init or architecture.patch_size or options.inputs.image_size:
        return data
    size = data.description.model_options()["image_size"]
    if (fitted := choose_patch(size)[1]) == tuple(size):
        return data
    data = open_data(data.path, replace(options.inputs, image_size=fitted), kind="images", version=version)
    data.notes.append(f"Resizing the images to {format_value(fitted)}, since {_NO_PATCH} {format_value(size)}.")
    return data


def make_setup(source: str | os.PathLike[str] | Data, options: TrainOptions, version: int = VERSION) -> RunSetup:
    architecture, recipe = options.architecture, options.recipe
    wanted = _kind_wanted(architecture)
    data = source if isinstance(source, Data) else open_for(source, options, version)
    kind = data.description.kind
    if wanted is not None and FAMILY[wanted] != FAMILY[kind]:
        raise ValueError(f"{data.path} holds {HOLDS[kind]}, but the model reads {HOLDS[wanted]}")
    notes: list[str] = []
    if architecture.init is not None:
        config, notes = finetune.adapt_config(architecture, data.description)
    else:
        name = architecture.model or f"{FAMILY[kind]}-a"
        patch_size = architecture.patch_size
        if isinstance(data.description, GridDescription):
            size = data.description.image_size
            if patch_size is None:
                patch_size, fitted = choose_patch(size)
                if fitted != tuple(size):
                    advice = f"use --image-size {format_value(fitted)}, or give --patch-size"
                    raise ValueError(f"{_NO_PATCH} {format_value(size)}; {advice}")
            patch_size = patch_size * len(size) if len(patch_size) == 1 else patch_size
        options = options.updated(model=name, mixer=architecture.mixer or MODELS[name]["mixer"], patch_size=patch_size)
        config = _fresh_config(options, data)

    if getattr(data.description, "forces", None) and (
        options.execution.compile or options.execution.parallel == "fsdp"
    ):
        raise ValueError("training on forces takes second derivatives, which --compile and --parallel fsdp do not")
    batch_size = recipe.batch_size or BATCH_SIZE[kind]
    epoch = math.ceil((recipe.epoch_size or len(data.splits["train"])) / batch_size)
    if recipe.epochs is not None and recipe.epochs * epoch > MAX_STEPS:
        raise ValueError(f"{recipe.epochs:g} epochs are more than the limit of {MAX_STEPS:,} steps")
    steps = recipe.steps or (DEFAULT_STEPS if recipe.epochs is None else max(1, round(recipe.epochs * epoch)))
    every = options.execution.eval_every
    eval_every = min(max(epoch, 500), 5000) if every is None else every or steps
    metrics = data.description.task.metric_names
    metric = one_of(f"--metric for {data.description.task.name}", recipe.metric or metrics[0], metrics)
    batches = TrainBatches(data.splits["train"], batch_size=batch_size, seed=recipe.seed, augment=options.augmentation)
    return RunSetup(options, data, config, steps, batch_size, batches, eval_every, metric, [*data.notes, *notes])


def _kind_wanted(architecture: Architecture) -> str | None:
    """The kind of data that the chosen model reads, if one was chosen."""
    family = None
    if architecture.init is not None:
        family = load_config(architecture.init).family
    elif architecture.model is not None:
        family = family_of(architecture.model)
    return next((kind for kind, reader in FAMILY.items() if reader == family), None)


def choose_patch(size: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A patch size that gives about `PATCHES` patches, and the nearest image size that it divides."""
    side = max(1.0, (math.prod(size) / PATCHES) ** (1 / len(size)))
    patches = []
    for length in size:
        ideal = min(side, length)
        near = [p for p in range(math.ceil(ideal / 1.5), math.floor(ideal * 1.5) + 1) if length % p == 0]
        patches.append(min(near, key=lambda p: abs(math.log(p / ideal)), default=round(ideal)))
    return tuple(patches), tuple(round(length / p) * p for length, p in zip(size, patches, strict=True))


def _fresh_config(options: TrainOptions, data: Data) -> ModelConfig:
    given = {name: value for name, value in vars(options.architecture).items() if value is not None}
    if data.description.kind == "sequences":
        given.setdefault("stem", "linear")  # a norm over a patch would erase the signal's level
    elif data.description.kind != "images":
        for name in given.keys() & {"patch_size", "stem"}:
            raise ValueError(
                f"--{name.replace('_', '-')} is for images, but the data is {HOLDS[data.description.kind]}"
            )
    if "pool" in given and data.description.kind == "text":
        raise ValueError("--pool is for a ViT or an encoder, but the model is a GPT")
    return create_model(given.pop("model"), device="meta", **given | data.description.model_options()).config
