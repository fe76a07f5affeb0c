"""Random draws as a pure function of the seed and the step.

Nothing is carried from one batch to the next, so a resumed run, a worker and a rank that loads only its own rows all
see what one process would have seen.
"""

from collections.abc import Iterable

import numpy as np

_ORDER, _EXAMPLE, _BATCH = range(3)  # independent streams


class Sampler:
    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self.count, self.batch_size, self.seed = count, batch_size, seed
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def indices(self, step: int, rows: Iterable[int]) -> list[int]:
        """Examples come in a new order each epoch, and a batch may span two."""
        found = []
        for row in rows:
            epoch, place = divmod(step * self.batch_size + row, self.count)
            if epoch != self._epoch:
                self._epoch, self._order = epoch, self._random(_ORDER, epoch).permutation(self.count)
            found.append(int(self._order[place]))
        return found

    def for_batch(self, step: int) -> np.random.Generator:
        return self._random(_BATCH, step)

    def for_example(self, step: int, row: int) -> np.random.Generator:
        return self._random(_EXAMPLE, step, row)

    def _random(self, *place: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed % 2**64, spawn_key=place))
