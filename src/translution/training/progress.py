"""Telling the user and the log how a run is going."""

import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from translution.training.evaluation import describe
from translution.training.folder import LOG, TENSORBOARD, rewind_log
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
            rewind_log(self.folder, self.start)
            self._log = self._files.enter_context((self.folder / LOG).open("a", encoding="utf-8", buffering=1))
            if self.execution.tensorboard:
                writer = tensorboard_writer()(str(self.folder / TENSORBOARD), purge_step=self.start + 1)
                self._board = self._files.enter_context(writer)
        hidden = self.silent or not sys.stderr.isatty()
        bar = tqdm(total=self.steps, initial=self.start, unit="step", dynamic_ncols=True, disable=hidden)
        self._bar = self._files.enter_context(bar)
        self._began = self._last_line = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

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
        self._record(step, "val", metrics, seconds)
        if step < self.steps:  # the caller gets the last ones as its result
            self._say(f"step {step:,}: validation {describe(metrics)}")

    def _say(self, line: str) -> None:
        if not self.silent:
            tqdm.write(line, file=sys.stderr)

    def _record(self, step: int, split: str, values: dict[str, Any], seconds: float) -> None:
        if self._log is not None:
            self._log.write(json.dumps({"step": step, "split": split, **values, "seconds": round(seconds, 4)}) + "\n")
        if self._board is not None:
            for name, value in values.items():
                if isinstance(value, float):
                    self._board.add_scalar(f"{split}/{name}", value, step)
