"""Everything that a training run can be told. Field docstrings are the command line's help."""

import difflib
import math
import os
import re
from dataclasses import dataclass, field, fields, is_dataclass, replace
from numbers import Real
from typing import Any, Literal, Self, get_args, get_origin

from translution.checks import flag, integer, one_of
from translution.data.options import Augment, DataOptions

MAX_BATCH = 2**20
MAX_STEPS = 2**40
MAX_SECONDS = 366 * 86_400
LENGTHS = ("time", "steps", "epochs")
_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}

Backend = Literal["auto", "reference", "torch", "native", "triton"]
Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The model. What is left unset follows the data and the model's size."""

    model: str | None = None
    """lm-, pyramid-, seq2seq-, convs2s- or points-, then a size from a upward. vit-, gpt-, encoder-, and a rival
    paper's such as gmlp-ti, come with the paper's mixer and recipe. Unset: the best for the data, at the size that
    suits the time; a ViT if a flag is given that only a ViT has."""
    mixer: str | None = None
    """Such as depthwise, attention:position=rope, alpha:sharing=log,radius=4 or alpha*2+attention*4. Unset: near and
    depthwise for text, conv for images, translution for points, else depthwise; with --model, that model's own."""
    dim: int | None = None
    """Width of a token. In a pyramid, of the last stage."""
    depth: int | None = None
    """Number of blocks. In a pyramid, of the last two stages. In a translator, of both sides together."""
    heads: int | None = None
    """Number of heads."""
    head_dim: int | None = None
    """Width of a head. Unset: dim // heads."""
    mlp_dim: int | None = None
    """Hidden width of the MLP. Unset: 4 * dim."""
    patch_size: tuple[int, ...] | None = None
    """Pixels or steps a patch, such as 12 or 4x2. Unset: what gives about 64 patches."""
    stem: str | None = None
    """linear (the default), patch (the paper's, whose norm erases each patch's brightness),
    polyphase (follows shifts) or polyphase-conv (the same, with two convolutions)."""
    stride: int | None = None
    """For a pyramid: pixels between the places of its first map. Unset: 1, 2 or 4, by the images' size."""
    views: int | None = None
    """For a pyramid: 2 also learns each image's mirror image, through a head of its own, so no label changes. It
    answers with the mean of both views, in twice the time. Unset: 2."""
    positions: str | None = None
    """Learned absolute positions: auto (the default: if a mixer asks for them), learned or none."""
    norm: str | None = None
    """The blocks' norms: own (the default: as in each mixer's paper), pre or post."""
    block: str | None = None
    """For text: paper, or lean as in an lm. Unset: the model's own."""
    ngrams: int | None = None
    """For text: rows of the hashed table that embeds the last two and three tokens; 0 for none."""
    pool: str | None = None
    """What a classifier reads. ViT: auto (the default), class or mean. Pyramid: both (the default), mean or max.
    Encoder: mean (the default) or first. Points: sum or mean; unset, by the target's name and a fit."""
    dropout: float | None = None
    """Dropout in the mixers and MLPs. Unset: by how often the run sees its data; with the paper's models, 0."""
    init: str | None = None
    """Start from the weights in this run or saved model. A run's scales, classes, columns and cut are kept."""

    def __post_init__(self) -> None:
        if self.patch_size is not None:
            sizes = self.patch_size if isinstance(self.patch_size, list | tuple) else [self.patch_size]
            object.__setattr__(self, "patch_size", tuple(integer("patch_size", size) for size in sizes))
        if isinstance(self.mixer, list | tuple):
            object.__setattr__(self, "mixer", "+".join(self.mixer))
        if self.init is not None:
            object.__setattr__(self, "init", os.fspath(self.init))


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The optimiser and its schedule. What is left unset follows the model, the data and the time."""

    time: str | None = None
    """How long the whole command takes, such as 90s, 10m or 2h. With --resume, a finished run's new total. With none
    of this, --steps and --epochs: five minutes, or less on small data."""
    steps: int | None = None
    """Optimiser steps. With --resume, a finished run's new total. Unset: what fits the time; under `compare`, 1,000."""
    epochs: float | None = None
    """Passes over the training split, instead of --steps."""
    epoch_size: int | None = None
    """Examples that count as one epoch. Unset: the whole training split."""
    batch_size: int | None = None
    """Examples a step, over all processes and accumulated pieces. At most 2²⁰. The paper's models take 64 images,
    16 windows of text, or 32 of anything else."""
    optimizer: Literal["adamw", "muon"] | None = None
    """muon updates the blocks' matrices, and tables row by row, with Muon; and all else with AdamW. Unset: muon; with
    the paper's models, adamw."""
    lr: float | None = None
    """The peak learning rate. The paper's models take 0.001."""
    warmup: float | None = None
    """Share of the steps for linear warm-up. The paper's models take 0.05."""
    schedule: Literal["cosine", "linear"] | None = None
    """How the rate decays towards zero. Unset: linear; with the paper's models, cosine."""
    decay: float | None = None
    """Share of the steps, at the end, for that decay. Before it the rate is flat. The paper's models take 1."""
    planned_steps: int | None = None
    """Until the decay is half over, take the rates of a run of this many steps; then fall in a line to the end. --time
    sets it when the pace changes late. Unset: --steps."""
    weight_decay: float | None = None
    """Decoupled weight decay, on matrices and tables. The paper's models take 0.05."""
    clip: float | None = None
    """Largest norm of the gradient. 0 turns clipping off. The paper's models take 1."""
    average: int | None = None
    """Validate, and answer with, a moving average of the weights over about this many steps; 0 for none. Unset: none,
    except in a long run of a potential."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the products in a training step. auto takes bfloat16 where the processor or GPU has it, except for points.
    Weights, sums, the optimiser and validation stay float32."""
    seed: int = 0
    """Decides the first weights, the batches, augmentation and dropout."""
    metric: str | None = None
    """The validation metric that chooses the weights that the run answers with, by its name in `evaluate --json`.
    Under `compare` it also chooses learning rates, and ranks. Unset: accuracy, micro_f1, rmse, miou, force_mae
    or perplexity, by the task."""
    patience: int | None = None
    """Stop after this many validations in a row that do not improve --metric. Unset: never."""

    def __post_init__(self) -> None:
        _check_fields(self, steps=1, planned_steps=1, epoch_size=1, batch_size=1, average=0, seed=0, patience=1)
        limits = {"steps": MAX_STEPS, "planned_steps": MAX_STEPS, "batch_size": MAX_BATCH, "seed": 2**63 - 1}
        for name, most in limits.items():
            if (getattr(self, name) or 0) > most:
                raise ValueError(f"{name} must be at most {most:,}, got {getattr(self, name)}")
        if self.time is not None:
            object.__setattr__(self, "time", shown_seconds(seconds_in(self.time)))
        for name in ("lr", "warmup", "decay", "weight_decay", "clip", "epochs"):
            value, positive = getattr(self, name), name == "epochs"
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, got {value!r}")
            if not 0 <= float(value) < math.inf or (positive and value == 0):
                raise ValueError(f"{name} must be finite and {'above 0' if positive else '0 or more'}, got {value}")
            object.__setattr__(self, name, float(value))
            if name in ("warmup", "decay") and float(value) > 1:
                raise ValueError(f"{name} is a share of the steps, from 0 to 1; got {value:g}")
        if self.steps is not None and self.epochs is not None:
            raise ValueError(f"got both steps ({self.steps}) and epochs ({self.epochs:g}); give one of them")


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How the run is carried out. These may change when it is resumed."""

    resume: bool = False
    """Carry on from the last checkpoint in --out, or start if there is none."""
    overwrite: bool = False
    """Replace the run in --out."""
    checkpoint_every: int = 500
    """Steps between checkpoints."""
    eval_every: int | None = None
    """Steps between validations; 0 validates only at the end. Unset: what the time allows; with --steps, an epoch,
    within 500 to 5,000 steps; under `compare`, up to ten times a run where that costs little."""
    eval_examples: int | None = None
    """Validate on this many examples, drawn once from the split. Unset: all, or what the time allows."""
    log_every: int = 1
    """Steps between training records in the log."""
    tensorboard: bool = False
    """Also write TensorBoard's files."""
    quiet: bool = False
    """Print no progress."""
    device: str = "auto"
    """Such as cpu, cuda or cuda:1. auto takes an accelerator if there is one."""
    backend: Backend = "auto"
    """The backend of the Translution layers."""
    accumulate: int = 1
    """Cut each process's share of a batch into this many pieces, to save memory."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    compile: bool = False
    """Pass each block through torch.compile."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """Under torchrun: ddp copies the model to each process, fsdp shards it."""
    workers: int = 0
    """Processes that load batches. With 0 the training process does."""

    def __post_init__(self) -> None:
        _check_fields(self, checkpoint_every=1, eval_every=0, eval_examples=1, log_every=1, accumulate=1, workers=0)
        object.__setattr__(self, "device", str(self.device))
        if self.resume and self.overwrite:
            raise ValueError("resume keeps the run and overwrite replaces it; give one of them")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options in groups. Their names are unique across groups, so flags and keywords leave the group out."""

    preset: Literal["mnist", "imagenet", "openwebtext"] | None = None
    """One of the paper's recipes. Other flags override it."""
    architecture: Architecture = field(default_factory=Architecture)
    inputs: DataOptions = field(default_factory=DataOptions)
    augmentation: Augment = field(default_factory=Augment)
    recipe: Recipe = field(default_factory=Recipe)
    execution: Execution = field(default_factory=Execution)

    def updated(self, **values: Any) -> Self:
        """A copy with these options changed, each in its own group."""
        names = [group.name for group in fields(self) if is_dataclass(getattr(self, group.name))]
        home = {option.name: group for group in names for option in fields(getattr(self, group))}
        for name in values.keys() - home.keys():
            close = difflib.get_close_matches(name, home, n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(home)}"
            raise TypeError(f"training has no option {name!r}; {advice}")
        groups = {
            group: replace(getattr(self, group), **{k: v for k, v in values.items() if home[k] == group})
            for group in names
        }
        return replace(self, **groups)

    def hyperparameters(self) -> dict[str, Any]:
        """The options that decide the result, by name. A resumed run must repeat them."""
        groups = self.architecture, self.inputs, self.augmentation, self.recipe
        return {option.name: getattr(group, option.name) for group in groups for option in fields(group)}


def seconds_in(time: object) -> float:
    """From a number of seconds, or a text such as 90s, 1.5m or 1h30m."""
    text, number = str(time).strip().lower(), r"(?:\d+\.?\d*|\.\d+)"
    part = rf"({number}) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) ?"
    text += "s" * bool(re.fullmatch(number, text))
    parts = re.findall(part, text) if len(text) < 40 and re.fullmatch(f"(?:{part})+", text) else []
    seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in parts)
    if not 0.001 <= seconds <= MAX_SECONDS:
        raise ValueError(f"time must be a duration of up to a year, such as 90s, 10m or 2h; got {time!r}")
    return seconds


def shown_seconds(seconds: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if seconds % size == 0), "s")
    return f"{round(seconds / _UNITS[unit], 3):.12g}{unit}"


def _check_fields(options: Any, **least: int) -> None:
    """Checks the switches and choices by their types, and the whole numbers named in `least`."""
    for option in fields(options):
        name, value = option.name, getattr(options, option.name)
        if option.type is bool:
            flag(name, value)
        elif value is None and option.default is None:
            continue
        elif choices := [kind for kind in (option.type, *get_args(option.type)) if get_origin(kind) is Literal]:
            one_of(name, value, get_args(choices[0]))
        elif name in least:
            object.__setattr__(options, name, integer(name, value, least[name]))
