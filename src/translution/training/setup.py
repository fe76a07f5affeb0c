"""From the options as given, and the data, to a run with nothing left open."""

import json
import math
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from translution.checks import one_of
from translution.data.batches import TrainBatches
from translution.data.kind import Kind
from translution.data.pipeline import Data, Fitted, open_data, reopen_data
from translution.models.config import ModelConfig
from translution.models.create import create_model
from translution.models.names import FAMILY_DEFAULTS, MODELS, default_mixer, family_of
from translution.ops.fused import products
from translution.training import finetune
from translution.training.options import MAX_STEPS, TrainOptions
from translution.training.planning.forecast import Forecast
from translution.training.planning.rules import vocab_for, with_recipe
from translution.training.world import World, choose_device

DEFAULT_STEPS = 1000
_OF_ONE_FAMILY = {key for own in FAMILY_DEFAULTS.values() for key in own}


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
    repeated_by: TrainOptions | None = None  # if this machine's pace had a say
    forecast: Forecast | None = None  # if the pace may still change the steps
    extended: tuple[int, ...] = ()  # the steps at which the run had finished, and was made longer

    @property
    def begun_at(self) -> int:
        """The step at which the optimiser and the schedule last started afresh."""
        return max(self.extended, default=0)

    def revised(self, **values: Any) -> "RunSetup":
        """With other options for the schedule, its steps among them."""
        options, steps = self.options.updated(**values), values["steps"]
        repeated_by = self.repeated_by and self.repeated_by.updated(**values)
        every = self.eval_every if options.execution.eval_every else steps
        left = None if options.recipe.planned_steps else self.forecast
        return replace(self, options=options, steps=steps, eval_every=every, repeated_by=repeated_by, forecast=left)

    def identity(self) -> dict[str, Any]:
        """What a resumed run must have in common with this one, as JSON holds it."""
        options = self.options.hyperparameters()
        if self.options.recipe.epochs is None:
            options["steps"] = self.steps
        return json.loads(
            json.dumps({"options": options, "data": self.data.fingerprint, "model": self.config.to_dict()})
        )


def open_for(
    source: str | os.PathLike[str], options: TrainOptions, begun: Fitted | None = None, *, learning: bool = False
) -> Data:
    """Opens data for the chosen model. A run that has `begun` keeps what it settled then.

    Text that is given no tokenizer is read as bytes, unless its rule is `learning` one.
    """
    architecture = options.architecture
    if begun is not None:
        return reopen_data(source, begun, options.inputs, resuming=True)
    if architecture.init is not None:
        model, earlier = finetune.starting_point(architecture.init)
        return open_data(source, options.inputs, model=model, earlier=earlier)
    model = {"family": architecture.model and family_of(architecture.model)}
    model |= {"vocab_for": partial(vocab_for, options)} if learning else {}
    return open_data(
        source, options.inputs, model=model | {"patch_size": architecture.patch_size, "pool": architecture.pool}
    )


def precision_of(options: TrainOptions, kind: Kind) -> str:
    """What --precision stands for. Energies and forces need float32's digits."""
    if options.recipe.precision != "auto":
        return options.recipe.precision
    fast = kind.family != "points" and products.has_bfloat16(choose_device(options.execution.device))
    return "bfloat16" if fast else "float32"


def make_setup(source: str | os.PathLike[str] | Data, options: TrainOptions) -> RunSetup:
    """What is still unset is the paper's, unless the options name a model that has a recipe of its own."""
    data = source if isinstance(source, Data) else open_for(source, options)
    options, kind, notes = with_recipe(options, data), data.kind, list[str]()
    architecture, recipe = options.architecture, options.recipe
    options = options.updated(precision=precision_of(options, kind))
    if architecture.init is not None:
        config, notes = finetune.adapt_config(architecture, kind)
    else:
        name = architecture.model or f"{kind.family}-a"
        if not kind.read_by(family := family_of(name)):
            raise ValueError(f"{data.path} holds {kind.holds}, which {name} does not read")
        given = {key: value for key, value in vars(architecture).items() if value is not None and key != "model"}
        given = ({"stem": MODELS[name]["stem"]} if "stem" in MODELS[name] else {}) | given
        given |= kind.model_defaults(given) if family != "pyramid" else {}
        for key in (given.keys() & _OF_ONE_FAMILY) - FAMILY_DEFAULTS[family].keys():
            raise ValueError(f"--{key.replace('_', '-')} does not apply to {name}")
        config = create_model(name, device="meta", **given | kind.model_options()).config
        mixer = architecture.mixer or default_mixer(name, config.depth)
        options = options.updated(model=name, mixer=mixer, patch_size=given.get("patch_size"))

    if kind.second_order and (options.execution.compile or options.execution.parallel == "fsdp"):
        raise ValueError("training on forces takes second derivatives, which --compile and --parallel fsdp do not")
    batch_size = recipe.batch_size or kind.batch_size
    epoch = math.ceil((recipe.epoch_size or data.splits["train"].epoch) / batch_size)
    if recipe.epochs is not None and recipe.epochs * epoch > MAX_STEPS:
        raise ValueError(f"{recipe.epochs:g} epochs are more than the limit of {MAX_STEPS:,} steps")
    steps = recipe.steps or (DEFAULT_STEPS if recipe.epochs is None else max(1, round(recipe.epochs * epoch)))
    every = options.execution.eval_every
    eval_every = min(max(epoch, 500), 5000) if every is None else every or steps
    metric = one_of(
        f"--metric for {kind.task.name}", recipe.metric or kind.task.metric_names[0], kind.task.metric_names
    )
    batches = TrainBatches(data.splits["train"], batch_size=batch_size, seed=recipe.seed, augment=options.augmentation)
    options = options.updated(batch_size=batch_size)
    return RunSetup(options, data, config, steps, batch_size, batches, eval_every, metric, [*data.notes, *notes])


def micro_batch_size(setup: RunSetup, world: World) -> int:
    """The most examples that one forward pass takes."""
    accumulate = setup.options.execution.accumulate
    if setup.batch_size < world.size * accumulate:
        raise ValueError(
            f"a batch of {setup.batch_size} cannot be cut into {accumulate} piece(s) on each of {world.size} "
            f"process(es); --batch-size counts them all, so it must be at least {world.size * accumulate}"
        )
    return math.ceil(setup.batch_size / (world.size * accumulate))
