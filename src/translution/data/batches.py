"""Training batches by step, loaded here or ahead by other processes."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.data import DataLoader, Dataset

from translution.data.kind import Batch, Split
from translution.data.options import Augment
from translution.data.sampling import Sampler

_ALL = slice(None)
_NO_AUGMENT = Augment()


class TrainBatches:
    def __init__(self, split: Split, *, batch_size: int, seed: int, augment: Augment = _NO_AUGMENT) -> None:
        split.kind.check_training(split, augment)
        self.split, self.augment, self.sampler = split, augment, Sampler(split.epoch, batch_size, seed)

    def get(self, step: int, rows: slice = _ALL) -> Batch:
        """The consecutive `rows` of the batch for `step`."""
        wanted = range(self.sampler.batch_size)[rows]
        return self.split.kind.training_batch(self.split, self.sampler, step, wanted, self.augment)

    def stream(
        self, start: int, stop: int, *, rows: slice = _ALL, workers: int = 0, pin_memory: bool = False
    ) -> Iterator[Batch]:
        """The batches of steps `start` to `stop - 1`, loaded ahead by `workers` processes if there are any."""
        if workers == 0:
            yield from (self.get(step, rows) for step in range(start, stop))
            return
        with warnings.catch_warnings(), _sigterm_blocked():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
            loader = iter(
                DataLoader(
                    _Steps(self, rows),
                    batch_size=None,
                    sampler=range(start, stop),
                    num_workers=workers,
                    pin_memory=pin_memory,
                    worker_init_fn=_leave_signals_to_parent,
                    generator=torch.Generator(),  # or it would draw from the global one
                )
            )
        try:
            for batch in loader:
                if isinstance(batch, Exception):
                    raise batch
                yield batch[0], batch[1]
        finally:
            del loader  # or an error's traceback would keep its workers running


class _Steps(Dataset):
    def __init__(self, batches: TrainBatches, rows: slice) -> None:
        self.batches, self.rows = batches, rows

    def __getitem__(self, step: int) -> Batch | Exception:
        try:
            return self.batches.get(step, self.rows)
        except (ValueError, OSError) as error:
            return error  # raised here, it would reach the user with a traceback pasted into its message


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Workers inherit this. So does any thread that one starts before `_leave_signals_to_parent` has run."""
    if sys.platform != "linux":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _leave_signals_to_parent(worker: int) -> None:
    """Keeps a worker alive through a Ctrl-C or SIGTERM to the whole job, so that the trainer can save first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        parent = os.getppid()

        def exit_when_parent_asks() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=exit_when_parent_asks, daemon=True).start()
