"""Telling the user and the log how a run is going."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from translution.atomic import writing
from translution.checks import some
from translution.display import printable
from translution.runs.folder import LOG, TENSORBOARD, rewind_log
from translution.tasks.metrics import brief, describe
from translution.training.options import Execution

LINE_SECONDS = 30


def tensorboard_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError("--tensorboard needs the tensorboard extra: pip install tensorboard") from error
    return SummaryWriter


class Progress:
    """Writes the log, TensorBoard's files and a bar. Where standard error is no terminal, lines replace the bar.

    With no folder it does nothing, which is what all processes but the first need.
    """

    def __init__(self, folder: Path | None, execution: Execution, *, start: int, steps: int) -> None:
        self.folder, self.execution, self.start, self.steps = folder, execution, start, steps
        self.silent = folder is None or execution.quiet
        self._files = ExitStack()
        self._log: Any = None
        self._board: Any = None

    def __enter__(self) -> Self:
        if self.folder is not None:
            if damaged := rewind_log(self.folder, self.start):
                self._say(f"Dropped the damaged line {some(damaged)} of {self.folder / LOG}.")
            self._open(self.folder, purge_step=self.start + 1)
        hidden = self.silent or not sys.stderr.isatty()
        self._bar = tqdm(total=self.steps, initial=self.start, unit="step", dynamic_ncols=True, disable=hidden)
        self._began = self._last_line = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._files.close()

    @contextmanager
    def moving_to(self, folder: Path) -> Iterator[None]:
        """Closes the files while they are moved."""
        self._files.close()
        yield
        self.folder = folder
        self._open(folder)

    def _open(self, folder: Path, purge_step: int | None = None) -> None:
        self._log = self._files.enter_context((folder / LOG).open("ab", buffering=0))
        if self.execution.tensorboard:
            self._board = self._files.enter_context(
                tensorboard_writer()(str(folder / TENSORBOARD), purge_step=purge_step)
            )

    def resize(self, steps: int) -> None:
        self.steps = self._bar.total = steps

    def trained(self, step: int, *, loss: float, lr: float, grad_norm: float, seconds: float) -> None:
        if step % self.execution.log_every == 0 or step in (1, self.steps):
            self._record(step, "train", {"loss": loss, "lr": lr, "grad_norm": grad_norm}, seconds)
        status = f"loss {loss:.4f}, lr {lr:.2e}"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        now = time.monotonic()
        if self._bar.disable and (step == self.start + 1 or now - self._last_line >= LINE_SECONDS):
            pace = (now - self._began) / (step - self.start)
            left = tqdm.format_interval(pace * (self.steps - step))
            self._say(f"step {step:,}/{self.steps:,}: {status}, {pace:.3g} s a step, {left} left")
            self._last_line = now

    def validated(self, step: int, metrics: dict[str, Any], *, seconds: float) -> None:
        self._record(step, "val", brief(metrics), seconds)
        if step < self.steps:  # the caller gets the last ones as its result
            self._say(f"step {step:,}: validation {describe(metrics)}")

    def _say(self, line: str) -> None:
        if not self.silent:
            tqdm.write(printable(line), file=sys.stderr)

    def _record(self, step: int, split: str, values: dict[str, Any], seconds: float) -> None:
        if self._log is not None:
            line = json.dumps({"step": step, "split": split, **values, "seconds": round(seconds, 4)}).encode() + b"\n"
            with writing(self._log.name):
                while line:
                    line = line[self._log.write(line) :]
        if self._board is not None:
            for name, value in values.items():
                if isinstance(value, float):
                    self._board.add_scalar(f"{split}/{name}", value, step)
