"""The training loop, for every task, mixer and number of processes."""

import math
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from translution import __version__
from translution.data.description import save_description
from translution.data.loading import Data
from translution.mixers.registry import describe_mixers
from translution.mixers.spec import format_value
from translution.models.base import Model
from translution.models.build import build_empty
from translution.models.config import config_from_dict
from translution.training import finetune, folder
from translution.training.checkpoint import load_checkpoint, save_checkpoint, save_weights
from translution.training.evaluation import score
from translution.training.memory import check_fits
from translution.training.options import Execution, TrainOptions
from translution.training.parallel import materialise, replicate
from translution.training.presets import from_keywords
from translution.training.progress import Progress, tensorboard_writer
from translution.training.setup import RunSetup, make_setup
from translution.training.signals import Interrupted, StopRequest
from translution.training.step import compute_gradient, make_optimizer, rate, seed_dropout, update
from translution.training.stopwatch import Stopwatch
from translution.training.world import World, join


def train(data: str | os.PathLike[str] | Data, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Trains a model on `data`, leaves the run in the folder `out`, and returns its last validation metrics.

    The keywords are the flags of `translution train`, such as `mixer="translution"` or `batch_size=32`. Raises
    FloatingPointError if the loss stops being finite. On Ctrl-C or SIGTERM it saves, then raises KeyboardInterrupt.
    """
    return fit(data, out, from_keywords(**options))


def fit(data: str | os.PathLike[str] | Data, out: str | os.PathLike[str], options: TrainOptions) -> dict[str, Any]:
    """`train`, for options that already hold their preset's values."""
    out, execution = Path(out).expanduser(), options.execution
    _refuse_taken(out, options)
    if execution.tensorboard:
        tensorboard_writer()
    with join(execution.device) as world, ExitStack() as stack:
        setup = make_setup(data, options)
        model = build_empty(setup.config, backend=execution.backend)
        record = _new_record(setup, model)
        if result := _earlier_result(out, record, execution):
            _say(f"{out} has finished its {setup.steps:,} steps; nothing to do", execution, world)
            return result
        with world.together():
            check_fits(model, options, world, micro_batch_size(setup, world))
        for line in (*setup.notes, _summary(setup, record, world)):
            _say(line, execution, world)

        materialise(model, execution, world, seed=options.recipe.seed)
        optimizer = make_optimizer(model, options.recipe, world.device)
        resuming = execution.resume and (out / folder.CHECKPOINT).exists()
        if options.architecture.init is not None and not resuming:
            finetune.copy_weights(model, options.architecture.init, setup.data.description)
        # Only now is the folder touched, so that a refusal above leaves it as it was.
        with world.together():
            if world.first:
                stack.enter_context(folder.locked(out))
                _claim(out, setup, record)
        start, clock = load_checkpoint(model, optimizer, out) if resuming else (0, Stopwatch())
        if resuming:
            _say(f"resuming after step {start:,}", execution, world)

        stop = stack.enter_context(StopRequest())
        metrics = _run_steps(setup, model, optimizer, out, world, stop, start=start, clock=clock)
        save_weights(model, out, world)
        with world.together():
            if world.first:
                folder.write_run(out, record | clock.totals() | {"result": metrics})
                (out / folder.CHECKPOINT).unlink(missing_ok=True)
        if stop:
            raise Interrupted(f"stopped after the last step; the finished run is in {out}", stop.number)
        return metrics


def _run_steps(
    setup: RunSetup,
    model: Model,
    optimizer: torch.optim.Optimizer,
    out: Path,
    world: World,
    stop: StopRequest,
    *,
    start: int,
    clock: Stopwatch,
) -> dict[str, Any]:
    """Takes the remaining steps, which `clock` times. Returns the last validation metrics."""
    recipe, execution = setup.options.recipe, setup.options.execution
    module = replicate(model.train(), execution, world)
    rows, pin = world.share(setup.batch_size), world.device.type == "cuda"
    stream: Any = setup.batches.stream(start, setup.steps, rows=rows, workers=execution.workers, pin_memory=pin)
    step, saved = start, start  # steps finished, and steps in the checkpoint

    def checkpoint() -> None:
        nonlocal saved
        save_checkpoint(model, optimizer, out, world, step=step, clock=clock)
        saved = step

    def stop_if_asked() -> None:
        if world.sum(bool(stop))[0]:
            checkpoint()
            message = f"stopped after step {step:,} and saved {out}; add --resume to carry on"
            raise Interrupted(message, stop.number or signal.SIGTERM)

    def require_finite(name: str, value: float) -> None:
        if not math.isfinite(value):
            kept = f"{out} keeps the checkpoint of step {saved:,}" if saved else "there was no checkpoint yet"
            raise FloatingPointError(f"the {name} became {value} after step {step:,}; {kept}. Try a lower --lr")

    def read(load: Callable[..., Any], *args: Any) -> Any:
        """A file that turns out to be bad must not cost the steps so far. Only a lone process can save unplanned."""
        try:
            return load(*args)
        except (OSError, ValueError):
            if world.size == 1 and step > saved:
                checkpoint()
            raise

    with (
        closing(stream) as batches,
        Progress(out if world.first else None, execution, start=start, steps=setup.steps) as progress,
    ):
        while True:
            if step == setup.steps or (step > 0 and step % setup.eval_every == 0):
                metrics = read(_validate, setup, model, world, stop_if_asked)
                require_finite("validation loss", metrics["loss"])
                progress.validated(step, metrics, seconds=clock.seconds)
                if step == setup.steps:
                    return metrics

            with clock.running():
                inputs, targets = read(next, batches)
                seed_dropout(recipe.seed, step, world.rank)
                loss, norm = compute_gradient(
                    module, inputs, targets, world, pieces=execution.accumulate, precision=recipe.precision
                )

            # Weights are saved between their gradient and their update, when they are known to give a finite loss.
            require_finite("loss", loss)
            require_finite("gradient's norm", norm)
            stop_if_asked()
            if step > saved and step % execution.checkpoint_every == 0:
                checkpoint()

            lr = rate(step, setup.steps, recipe)
            with clock.running():
                update(model, optimizer, lr=lr, norm=norm, clip=recipe.clip)
            step += 1
            progress.trained(step, loss=loss, lr=lr, grad_norm=norm, seconds=clock.seconds)


def _validate(setup: RunSetup, model: Model, world: World, between: Callable[[], None]) -> dict[str, Any]:
    # Compiling for evaluation and its last, shorter batch would cost more than it saves.
    with torch.compiler.set_stance("force_eager") if setup.options.execution.compile else nullcontext():
        return score(
            model,
            setup.data.splits["val"],
            world,
            batch_size=micro_batch_size(setup, world),
            precision=setup.options.recipe.precision,
            limit=setup.options.execution.eval_examples,
            between=between,
        )


def micro_batch_size(setup: RunSetup, world: World) -> int:
    """The most examples that one forward pass takes."""
    accumulate = setup.options.execution.accumulate
    if setup.batch_size < world.size * accumulate:
        raise ValueError(
            f"a batch of {setup.batch_size} cannot be cut into {accumulate} piece(s) on each of {world.size} "
            f"process(es); --batch-size counts them all, so it must be at least {world.size * accumulate}"
        )
    return math.ceil(setup.batch_size / (world.size * accumulate))


def _refuse_taken(out: Path, options: TrainOptions) -> None:
    execution, init = options.execution, options.architecture.init
    if init is not None and Path(init).expanduser().resolve() == out.resolve():
        raise ValueError(f"--init and --out are both {out}; a new run needs a folder of its own")
    held = folder.existing_files(out)
    if folder.RUN in held and not (execution.resume or execution.overwrite):
        raise FileExistsError(f"{out} already holds a run; add --resume to carry on, or --overwrite to replace it")
    if held and folder.RUN not in held and not execution.overwrite:
        raise FileExistsError(
            f"{out} holds {', '.join(held)} but no run to resume; choose another --out, or add --overwrite"
        )


def _new_record(setup: RunSetup, model: Model) -> dict[str, Any]:
    return {
        **setup.identity(),
        "steps": setup.steps,
        "parameters": model.count_parameters(),
        "versions": {"translution": __version__, "torch": str(torch.__version__)},
        "seconds": None,
        "cpu_seconds": None,
        "result": None,
    }


def _earlier_result(out: Path, record: dict[str, Any], execution: Execution) -> dict[str, Any] | None:
    """When resuming, checks that the run in `out` is this one, and returns its result if it has finished."""
    if not (execution.resume and (out / folder.RUN).exists()):
        return None
    saved = folder.read_run(out)
    # An option that was added since the run began counts as having had its default.
    options = TrainOptions().hyperparameters() | saved["options"]
    model = config_from_dict(saved["model"]).to_dict()
    folder.check_same(out, saved | {"options": options, "model": model}, record)
    return saved.get("result")


def _claim(out: Path, setup: RunSetup, record: dict[str, Any]) -> None:
    """Starts the run's files. Another process may have used the folder before the lock was taken, so it looks again."""
    execution = setup.options.execution
    _refuse_taken(out, setup.options)
    if _earlier_result(out, record, execution):
        raise FileExistsError(f"another process has just finished the run in {out}")
    if execution.overwrite:
        folder.clear(out)
    if not (out / folder.CHECKPOINT).exists():
        folder.write_run(out, record)
        save_description(setup.data.description, out)


def _summary(setup: RunSetup, record: dict[str, Any], world: World) -> str:
    config, splits = setup.config, setup.data.splits
    where = world.device.type + (f" ({world.size} processes, {setup.options.execution.parallel})" * (world.size > 1))
    return (
        f"{config.family} with {describe_mixers(config.mixers)}: dim {config.dim}, depth {config.depth}, "
        f"{format_value(config.grid)} tokens, {record['parameters']:,} parameters\n"
        f"{len(splits['train']):,} training and {len(splits['val']):,} validation examples; "
        f"{setup.steps:,} steps of {setup.batch_size} on {where}"
    )


def _say(line: str, execution: Execution, world: World) -> None:
    if world.first and not execution.quiet:
        print(line, file=sys.stderr)
