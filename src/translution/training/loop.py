"""The training loop, for every task, mixer and number of processes."""

import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from translution import __version__
from translution.data.pipeline import Data
from translution.display import printable
from translution.models.base import Model
from translution.models.build import build_empty
from translution.models.families.pyramid import Pyramid
from translution.runs import folder
from translution.tasks.metrics import badness
from translution.training import finetune
from translution.training.average import Average
from translution.training.memory import check_fits
from translution.training.optimizers import Optimizer, make_optimizer
from translution.training.options import MAX_STEPS, Execution, TrainOptions
from translution.training.parallel import gather, materialise, replicate, share_buffers
from translution.training.planning.budget import plan, plan_resumed
from translution.training.planning.schedule import foreseen, forgets, rate, turns
from translution.training.planning.stopwatch import Stopwatch
from translution.training.presets import from_keywords
from translution.training.progress import Progress, tensorboard_writer
from translution.training.saving.best import keep_if_best, read_best, save_answering
from translution.training.saving.checkpoint import Position, load_checkpoint, save_checkpoint
from translution.training.saving.claim import begun_with, claim, earlier_result, refuse_taken
from translution.training.scoring import validate
from translution.training.setup import RunSetup, micro_batch_size
from translution.training.signals import Interrupted, StopRequest
from translution.training.speed.process import memory_kept
from translution.training.step import compute_gradient, seed_dropout, update
from translution.training.summary import repeating_flags, understood, which_weights
from translution.training.world import World, join


def train(data: str | os.PathLike[str] | Data, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Trains a model on `data`, leaves the run in the folder `out`, and returns its validation metrics.

    The run answers with the weights that validated best, and the metrics are theirs. `out/last` has the last weights.

    The keywords are the flags of `translution train`, and `time` may be a number of seconds. With no `time`, `steps` or
    `epochs` it takes up to five minutes. It reseeds PyTorch's global generator.

    Raises:
        ValueError: for a bad option or file.
        FileExistsError: if `out` holds a run, without `resume` or `overwrite`.
        FloatingPointError: if the loss stops being finite.
        KeyboardInterrupt: after saving, on Ctrl-C or SIGTERM.

    Example:
        Path("rhyme.txt").write_text("the rain in Spain stays mainly in the plain " * 200)
        metrics = train("rhyme.txt", "runs/rhyme", dim=16, depth=1, heads=2, context=16, steps=5, overwrite=True)
    """
    return fit(data, out, from_keywords(out, **options))


def fit(
    data: str | os.PathLike[str] | Data, out: str | os.PathLike[str], options: TrainOptions, began: float | None = None
) -> dict[str, Any]:
    """`train`, for options that hold what they inherit. The time counts from `began`, by `time.monotonic`."""
    out, execution, began = Path(out).expanduser(), options.execution, began or time.monotonic()
    if execution.tensorboard:
        tensorboard_writer()
    with join(execution.device) as world, ExitStack() as stack:
        with world.together():
            if world.first and folder.is_half_replaced(out):
                with folder.locked(out):
                    folder.finish_replacing(out)
        refuse_taken(out, options)
        stack.enter_context(memory_kept())
        if execution.resume and (out / folder.RUN).exists():
            setup = plan_resumed(data, options, begun_with(out), folder.read_run(out), world, began)
        else:
            setup = plan(data, options, world, began)
        options = setup.options
        model = build_empty(setup.config, backend=execution.backend)
        record = _new_record(setup, model)
        if result := earlier_result(out, record, execution):
            _say([f"{out} has finished; a larger --time or --steps trains it on"], execution, world)
            return result
        ended = folder.read_run(out) if setup.extended else {}
        resuming = execution.resume and (out / folder.CHECKPOINT).exists() and not ended.get("result")
        work = out / folder.NEXT if execution.overwrite and folder.existing_files(out) else out
        with world.together():
            check_fits(model, options, world, micro_batch_size(setup, world))
        _say(understood(setup, record["parameters"], world), execution, world)

        materialise(model, execution, world, seed=options.recipe.seed)
        optimizer = make_optimizer(model, options.recipe, world.device)
        if setup.extended and not resuming:
            finetune.copy_weights(model, str(out), setup.data.kind)
        elif options.architecture.init is not None and not resuming:
            finetune.copy_weights(model, options.architecture.init, setup.data.kind)
        elif isinstance(model, Pyramid) and not resuming:
            model.whiten(setup.batches.get(0)[0].nan_to_num())
        if isinstance(model, Pyramid):  # a rate that changes no weight changes no answer
            model.slow_statistics(min(1, (options.recipe.lr or 0) / 1e-4))
        average = Average(model, options, world) if options.recipe.average else None
        # Only now is the folder touched, so that a refusal above leaves it as it was.
        with world.together():
            if world.first:
                stack.enter_context(folder.locked(out))
                claim(out, work, options, record, setup.data)
                stack.callback(shutil.rmtree, out / folder.NEXT, ignore_errors=True)
        at = Position(setup.begun_at, Stopwatch.of(ended))
        at = load_checkpoint(model, optimizer, average, out, setup.begun_at) if resuming else at
        _say([f"resuming after step {at.step:,}"] * (resuming or at.step > 0), execution, world)

        stop = stack.enter_context(StopRequest())
        progress = stack.enter_context(
            Progress(work if world.first else None, execution, start=at.step, steps=setup.steps)
        )
        training = _Training(setup, record, model, optimizer, average, world, at, out, work, progress, stop, at.step)
        metrics = training.finish(training.run())
        early = [f"stopped early after step {at.step:,}: no better {setup.metric} in {at.patience.waited} validations"]
        _say(early * (at.step < training.setup.steps) + which_weights(out, at.step), execution, world)
        if stop:
            raise Interrupted(f"stopped after the last step; the finished run is in {out}", stop.number)
        return metrics


@dataclass
class _Training:
    setup: RunSetup
    record: dict[str, Any]  # run.json
    model: Model
    optimizer: Optimizer
    average: Average | None
    world: World
    at: Position
    out: Path
    work: Path  # where files go: `out`, unless that still holds the run which this one replaces
    progress: Progress
    stop: StopRequest
    saved: int  # steps in the checkpoint
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)  # as they were before a step that is under way
    mark: tuple[int, float] = (0, 0.0)  # the step from which the pace is next taken, and the seconds until it

    def run(self) -> dict[str, Any]:
        """Takes the remaining steps. Returns the last validation metrics."""
        setup, world, at = self.setup, self.world, self.at
        recipe, execution = setup.options.recipe, setup.options.execution
        module = replicate(self.model.train(), execution, world)
        rows, pin = world.share(setup.batch_size), world.device.type == "cuda"
        ngrams = getattr(self.model, "ngrams", None) if setup.data.kind.causal else None
        epoch = setup.data.splits["train"].epoch / setup.batch_size
        buffers = [*self.model.named_buffers()]
        stream: Any = setup.batches.stream(at.step, MAX_STEPS, rows=rows, workers=execution.workers, pin_memory=pin)
        with closing(stream) as batches:
            while True:
                setup = self._reviewed()
                if at.step > 0 and (at.step in (setup.begun_at, setup.steps) or at.step % setup.eval_every == 0):
                    metrics = self._validate()
                    if at.step == setup.steps or at.patience.waited >= (recipe.patience or math.inf):
                        return metrics

                with at.clock.running():
                    inputs, targets = self._read(next, batches)
                    self.buffers = {name: buffer.clone() for name, buffer in buffers}
                    seed_dropout(recipe.seed, at.step, world.rank)
                    loss, norm = compute_gradient(
                        module,
                        inputs,
                        targets,
                        world,
                        pieces=execution.accumulate,
                        precision=recipe.precision,
                        kind=setup.data.kind,
                    )

                # Weights are saved between their gradient and their update, when they are known to give a finite loss.
                self._require_finite("loss", loss)
                self._require_finite("gradient's norm", norm)
                self._stop_if_asked()
                if at.step > self.saved and at.step % execution.checkpoint_every == 0:
                    self._checkpoint()

                lr = rate(at.step, setup.steps, setup.options.recipe, setup.begun_at)
                with at.clock.running():
                    update(self.model, self.optimizer, lr=lr, norm=norm, clip=recipe.clip or 0)
                    if self.average:
                        self.average.update(at.step + 1)
                at.step, self.buffers = at.step + 1, {}
                length = foreseen(at.step, setup.steps, setup.options.recipe)
                if ngrams is not None and forgets(at.step, length, epoch, setup.begun_at):
                    ngrams.weight.detach().zero_()
                self.progress.trained(at.step, loss=loss, lr=lr, grad_norm=norm, seconds=at.clock.seconds)

    def finish(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """From the last validation metrics to those of the best weights."""
        first, at, record = self.world.first, self.at, self.record
        with self.world.together():
            if first:  # weights without a checkpoint or a result are then known to be the last ones
                folder.write_run(self.work, record | {"finishing": True})
        if (best := read_best(self.work)) and best["step"] != at.step:
            metrics = best["val"]
        weights = gather(self.model.state_dict(), self.world)
        with self.world.together():
            if first:
                save_answering(self.model.config, weights, self.work)
                early = {"stopped_at": at.step} if at.step < self.setup.steps else {}
                folder.write_run(self.work, record | at.clock.totals() | early | {"result": metrics})
                (self.work / folder.CHECKPOINT).unlink(missing_ok=True)
        self._move_in()
        return metrics

    def _reviewed(self) -> RunSetup:
        """As the decay begins, and halfway through it, a timed run checks its pace and may take more or fewer steps."""
        setup, at, recipe = self.setup, self.at, self.setup.options.recipe
        checks = turns(setup.steps, recipe)
        if at.step == checks[0] // 2:
            self.mark = at.step, at.clock.seconds
        elif setup.forecast and at.step in checks and at.step < setup.steps:
            (step, seconds), self.mark = self.mark, (at.step, at.clock.seconds)
            if values := setup.forecast.revised(recipe, at.step, (at.clock.seconds - seconds) / (at.step - step)):
                self.setup = setup = setup.revised(**values)
                self.record |= {"options": setup.identity()["options"], "steps": setup.steps}
                with self.world.together():
                    if self.world.first:
                        folder.write_run(self.work, self.record)
                self.progress.resize(setup.steps)
                flags = repeating_flags(setup.repeated_by or setup.options)
                _say([f"the pace has changed, so to repeat this run: {flags}"], setup.options.execution, self.world)
        return self.setup

    def _validate(self) -> dict[str, Any]:
        setup, at, model = self.setup, self.at, self.average.model if self.average else self.model
        share_buffers(model, self.world)
        metrics = self._read(validate, setup, model, self.world, self._stop_if_asked)
        temperature = metrics.pop("temperature", 1.0)
        self._require_finite("validation loss", metrics["loss"])
        self.progress.validated(at.step, metrics, seconds=at.clock.seconds)
        at.patience.observe(at.step, badness(metrics, setup.metric))
        keep_if_best(model, self.work, self.world, at.step, setup.metric, metrics, temperature)
        return metrics

    def _checkpoint(self) -> None:
        save_checkpoint(self.model, self.optimizer, self.average, self.work, self.world, self.at, self.buffers)
        self.saved = self.at.step
        self._move_in()

    def _move_in(self) -> None:
        if self.work != self.out:
            with self.world.together():
                if self.world.first:
                    with self.progress.moving_to(self.out):
                        folder.replace_with_next(self.out)
            self.work = self.out

    def _stop_if_asked(self) -> None:
        if self.world.sum(bool(self.stop))[0]:
            self._checkpoint()
            message = f"stopped after step {self.at.step:,} and saved {self.out}; add --resume to carry on"
            raise Interrupted(message, self.stop.number or signal.SIGTERM)

    def _require_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            kept = (
                f"{self.out} keeps the checkpoint of step {self.saved:,}"
                if self.saved
                else "there was no checkpoint yet"
            )
            raise FloatingPointError(f"the {name} became {value} after step {self.at.step:,}; {kept}. Try a lower --lr")

    def _read(self, load: Callable[..., Any], *args: Any) -> Any:
        """A file that turns out to be bad must not cost the steps so far. Only a lone process can save unplanned."""
        try:
            return load(*args)
        except (OSError, ValueError):
            if self.world.size == 1 and self.at.step > self.saved:
                self._checkpoint()
            raise


def _new_record(setup: RunSetup, model: Model) -> dict[str, Any]:
    return {
        **setup.identity(),
        "steps": setup.steps,
        "parameters": model.count_parameters(),
        "versions": {"translution": __version__, "torch": str(torch.__version__)},
        **({"extended": [*setup.extended]} if setup.extended else {}),
        "validation": {name: getattr(setup.options.execution, name) for name in ("eval_every", "eval_examples")},
        "seconds": None,
        "cpu_seconds": None,
        "result": None,
    }


def _say(lines: list[str], execution: Execution, world: World) -> None:
    for line in lines if world.first and not execution.quiet else ():
        tqdm.write(printable(line), file=sys.stderr)
