"""Training batches as a pure function of the seed and the step.

Nothing is carried from one batch to the next, so a resumed run, a worker and a rank that loads only its own rows all
see what one process would have seen.
"""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from translution.data.augment import augmented, mixed, rand_augment
from translution.data.images import ImageSplit
from translution.data.options import Augment
from translution.data.pixels import normalised
from translution.data.split import LabelledSplit
from translution.data.text import TextSplit

Batch = tuple[Tensor, Tensor]

_ALL = slice(None)
_NO_AUGMENT = Augment()
_ORDER, _EXAMPLE, _BATCH = range(3)  # independent random streams


class TrainBatches:
    """Labelled examples come in a new order each epoch, and a batch may span two. Windows of text start anywhere."""

    def __init__(
        self,
        split: TextSplit | LabelledSplit,
        *,
        batch_size: int,
        seed: int,
        augment: Augment = _NO_AUGMENT,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be positive, got {batch_size}")
        if augment != _NO_AUGMENT and not isinstance(split, ImageSplit):
            raise ValueError(f"augmentation is for images, which {split.name} does not hold")
        if isinstance(split, TextSplit):
            if split.tokens <= split.description.context:
                raise ValueError(
                    f"{split.name} is too short: it has {split.size()} to train on, and a context of "
                    f"{split.description.context} takes {split.description.context + 1}; lower --context"
                )
        elif isinstance(split, ImageSplit) and augment.rand_augment:
            if len(split.description.image_size) != 2 or split.description.channels not in (1, 3):
                raise ValueError(f"rand_augment is for grey or colour images, which {split.name} does not hold")
            if any(split.read(index).min() < 0 for index in range(min(len(split), 16))):
                raise ValueError(f"rand_augment is for values from black to white, but {split.name} has negative ones")
            rand_augment()  # a missing extra is reported before training starts
        self.split, self.batch_size, self.seed, self.augment = split, batch_size, seed, augment
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def get(self, step: int, rows: slice = _ALL) -> Batch:
        """The consecutive `rows` of the batch for `step`. MixUp and CutMix blend the targets too."""
        split, wanted = self.split, range(self.batch_size)[rows]
        if wanted.step != 1:
            raise ValueError(f"rows must be consecutive, got {rows}")
        if isinstance(split, TextSplit):
            starts = self._random(_BATCH, step).integers(split.tokens - split.description.context, size=self.batch_size)
            return split.windows(starts[rows].tolist())
        if not isinstance(split, ImageSplit):
            return split.examples([self._index(step * self.batch_size + row) for row in wanted])
        if not (self.augment.mixup or self.augment.cutmix):
            return self._images(split, step, wanted)
        inputs, targets = self._images(split, step, [(wanted.start - 1) % self.batch_size, *wanted])
        return mixed(inputs, split.description.task.blendable(targets), self.augment, self._random(_BATCH, step))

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

    def _random(self, stream: int, *place: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed % 2**64, spawn_key=(stream, *place)))

    def _index(self, position: int) -> int:
        epoch, place = divmod(position, len(self.split))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._random(_ORDER, epoch).permutation(len(self.split))
        return int(self._order[place])

    def _images(self, split: ImageSplit, step: int, rows: Sequence[int]) -> Batch:
        description, augment = split.description, self.augment
        indices = [self._index(step * self.batch_size + row) for row in rows]
        moves = description.canvas == "dynamic"
        if not (moves or augment.crop or augment.flip or augment.rand_augment):
            return split.examples(indices)
        examples, places = [], []
        for row, index in zip(rows, indices, strict=True):
            random = self._random(_EXAMPLE, step, row)
            places.append(random.random(len(description.image_size)))
            examples.append(augmented(split.read(index), description, augment, random))
        inputs = normalised(examples, description, np.array(places) if moves else None)
        return inputs, torch.from_numpy(split.targets[indices])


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
