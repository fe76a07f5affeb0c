"""From the options as given, the data and the time, to the run that makes the most of them."""

import math
import os
from dataclasses import replace
from typing import Any

from translution.data.options import DataOptions
from translution.data.pipeline import Data, Fitted
from translution.formats import Record
from translution.models.storage import load_config
from translution.training.options import LENGTHS, MAX_STEPS, TrainOptions, seconds_in, shown_seconds
from translution.training.planning.forecast import Budget, Forecast
from translution.training.planning.pace import Rehearsal
from translution.training.planning.rule import Rule, Size
from translution.training.planning.rules import DEFAULT_SECONDS, filled, rule_for
from translution.training.setup import RunSetup, make_setup, open_for
from translution.training.world import World

TIMING_SHARE, MOST_TIMING = 0.025, 20  # of the budget, and in seconds
VALIDATING_SHARES = 0.03, 0.1  # of the budget: for data that is seen once, and for data that may be overfitted
PRELOADING_SHARE = 0.3
MOST_VALIDATIONS = 12
_CHECKPOINT, _ENDING = 4, 2  # copies of the weights that each writes
_DEARER = 1.3  # the least that a size costs over the one before it

Source = str | os.PathLike[str] | Data


def plan(source: Source, options: TrainOptions, world: World, began: float) -> RunSetup:
    """A new run. With neither steps nor a time it gets the default time, or less if its data is soon learned."""
    data = source if isinstance(source, Data) else open_for(source, options, learning=True)
    init, recipe = options.architecture.init, options.recipe
    saved = load_config(init).to_dict() if init else None
    rule = rule_for(options.architecture, data.kind.family, data.kind.best, saved)
    rule = rule.without({"context", "ngrams"}) if data is source else rule  # as `compare` has settled them
    sizes = [rule.sizes[0], *(size for size in rule.sizes[1:] if size.data <= data.splits["train"].trainable)]
    counted = recipe.steps is not None or recipe.epochs is not None
    if counted and recipe.time is None:
        size = sizes[: rule.usual + 1][-1]
        return _setup(data, options, rule, size, world, _setup(data, options, rule, size, world).steps)

    budget = Budget(seconds_in(recipe.time or DEFAULT_SECONDS), began, world)
    data.kind.preload(data.splits["train"], PRELOADING_SHARE * budget.left())
    size, rehearsal = _largest(data, options, rule, sizes, budget, counted)
    if counted:
        return _timed(_setup(data, options, rule, size, world, rehearsal.setup.steps), options)
    epoch = _epoch(rehearsal.setup.data) / rehearsal.setup.batch_size
    most = MAX_STEPS if recipe.time else max(rule.fewest_steps, round(rule.epochs * epoch))
    steps = max(1, min(most, round(budget.left() / rehearsal.step_seconds())))
    setup = _setup(data, options, rule, size, world, steps)
    if setup.config != rehearsal.setup.config:  # dropout, for one, takes time
        rehearsal = Rehearsal(setup, world)
    values, forecast = _fitting(rehearsal, budget, most)
    values |= {"time": budget.seconds} if values["steps"] < most else {}
    setup = _timed(make_setup(setup.data, setup.options.updated(**values)), options)
    if "time" in values and (recipe.warmup, recipe.decay, recipe.planned_steps) == (None, None, None):
        setup = replace(setup, forecast=forecast)
    if recipe.time is None:
        length = "about five minutes" if "time" in values else "less than the usual five minutes, as the data is small"
        setup.notes.insert(0, f"Training for {length}; --time or --steps sets another length.")
    if (left := budget.left()) < budget.seconds / 3:
        setup.notes.append(f"Reading and timing took {budget.seconds - left:.0f}s of the time, so few steps are left.")
    return setup


def plan_resumed(
    source: Source, options: TrainOptions, begun: Fitted | None, saved: Record, world: World, began: float
) -> RunSetup:
    """The run as it was `saved`, or a finished one made longer. Any other length is left for the caller to refuse."""
    if options.recipe.precision == "auto":  # what was chosen holds on any machine
        options = options.updated(precision=saved["options"].get("precision", "float32"))
    asked, earlier = options.recipe, {name: saved["options"].get(name) for name in LENGTHS}
    data = source if isinstance(source, Data) else open_for(source, options, begun, learning=True)
    before = replace(make_setup(data, options.updated(**earlier)), extended=tuple(saved.get("extended", ())))
    done, same_time = saved.get("stopped_at", before.steps), asked.time in (None, earlier["time"])
    if asked.steps is not None or asked.epochs is not None:
        if (setup := make_setup(data, options)).steps == before.steps and same_time:
            return before
    elif same_time:
        return before
    elif not saved.get("result"):
        return replace(before, options=before.options.updated(time=asked.time))
    else:
        spent = seconds_in(earlier["time"]) if earlier["time"] else saved["seconds"]
        if (added := seconds_in(asked.time) - spent) <= 0:
            raise ValueError(f"the run has had {shown_seconds(spent)}; --time is its new total, so it must be longer")
        data.kind.preload(data.splits["train"], PRELOADING_SHARE * added)
        values, _ = _fitting(Rehearsal(before, world), Budget(added, began, world), MAX_STEPS - done, done)
        setup = make_setup(data, before.options.updated(**values, epochs=None, time=asked.time))
        return replace(setup, extended=(*before.extended, done))
    longer = saved.get("result") and setup.steps > done and setup.steps != before.steps
    return replace(setup, extended=(*before.extended, *[done] * bool(longer)))


def _setup(data: Data, options: TrainOptions, rule: Rule, size: Size, world: World, steps: int = 0) -> RunSetup:
    """The run at one size. Some of the rule's values depend on its `steps`."""
    values = data.kind.suited(data.splits["train"], rule.values(size, {}))
    if "batch_size" in values:
        options = filled(options, {"batch_size": max(values["batch_size"], world.size * options.execution.accumulate)})
    if "context" in values:
        options = filled(options, {"context": max(1, min(values["context"], data.splits["train"].trainable // 4))})
        data = data.adjusted(DataOptions(context=options.inputs.context))
    if learned := getattr(data.kind, "learned", 0):
        options = filled(options, {"tokenizer": f"bpe:{learned}"})
    given = data.kind.model_options() | {"batch_size": options.recipe.batch_size or data.kind.batch_size}
    epochs = steps * given["batch_size"] / _epoch(data)
    return make_setup(
        data, filled(options, data.kind.suited(data.splits["train"], rule.values(size, given, steps, epochs)))
    )


def _epoch(data: Data) -> float:
    """The examples in a rule's epoch, which is one pass for each bit of a label."""
    return data.splits["train"].epoch * math.log2(max(2, len(data.kind.task.outputs)))


def _timed(setup: RunSetup, given: TrainOptions) -> RunSetup:
    """A patch size is not repeated unless it was given, since only one that is left open may resize the images."""
    return replace(setup, repeated_by=setup.options.updated(patch_size=given.architecture.patch_size))


def _largest(
    data: Data, options: TrainOptions, rule: Rule, sizes: list[Size], budget: Budget, counted: bool
) -> tuple[Size, Rehearsal]:
    """The last size that gets its steps in the time."""
    best = sizes[0], Rehearsal(_setup(data, options, rule, sizes[0], budget.world), budget.world)
    for size in sizes[1:]:
        setup = _setup(data, options, rule, size, budget.world)
        steps = setup.steps if counted else size.steps
        if _DEARER * best[1].step_seconds() * steps > budget.left():
            break
        try:
            rehearsal = Rehearsal(setup, budget.world)
        except (MemoryError, ChildProcessError):
            break
        if rehearsal.step_seconds() * steps > budget.left():
            break
        best = size, rehearsal
    return best


def _fitting(rehearsal: Rehearsal, budget: Budget, most: int, done: int = 0) -> tuple[dict[str, Any], Forecast]:
    """The steps, up to `most` more than are `done`, and the validations that fill what is left of the budget."""
    setup, execution = rehearsal.setup, rehearsal.setup.options.execution
    expected = min(budget.seconds, most * rehearsal.step_seconds())
    saving = rehearsal.saving_seconds()
    step = rehearsal.step_seconds(min(TIMING_SHARE * expected, MOST_TIMING))
    example, held, left = rehearsal.example_seconds(), len(setup.data.splits["val"]), budget.left()

    epochs = (done + min(most, left / step)) * setup.batch_size / setup.data.splits["train"].epoch
    allowed, fewest = (VALIDATING_SHARES[1] * left, 6) if epochs > 1.5 else (VALIDATING_SHARES[0] * left, 1)
    # A run that trains on keeps its examples, so that its scores can be compared.
    examples = execution.eval_examples or (held if done else max(setup.batch_size, int(allowed / fewest / example)))
    validation = min(examples, held) * example + saving
    if (every := execution.eval_every) is None:
        count = min(MOST_VALIDATIONS, int(allowed / validation))
        every = math.ceil(max(1, min(most, left / step)) / count) if count > 1 else 0
    each = _CHECKPOINT * saving / execution.checkpoint_every + (validation / every if every else 0)
    forecast = Forecast(budget, each, validation * (1 + bool(done)) + _ENDING * saving, most)
    sampled = {"eval_examples": examples} if examples < held else {}
    return {"steps": done + min(most, forecast.steps(step)), "eval_every": every, **sampled}, forecast
