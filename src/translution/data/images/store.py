"""Decoded pictures, kept for later epochs in a temporary file. So memory does not grow with their number."""

import os
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from translution.data.cache import cache_folder

DISK_SHARE = 0.25  # of what is free. Pictures past it are decoded each time.


class Store:
    """A forked worker reads what was kept before it started, and keeps nothing."""

    def __init__(self, count: int) -> None:
        self._places, self._forms = np.full(count, -1, np.int64), np.zeros(count, np.uint8)
        self._known: list[tuple[tuple[int, ...], np.dtype, int]] = []  # each form's shape, type and bytes
        self._owner, self._end, self._room = os.getpid(), 0, 0.0
        with suppress(OSError):  # data that needs no cache must not need a writable one
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder(), buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._room = DISK_SHARE * shutil.disk_usage(cache_folder()).free * (sys.platform != "win32")  # no pread

    def __reduce__(self) -> Any:
        return Store, (len(self._places),)

    def __contains__(self, index: int) -> bool:
        return self._places[index] >= 0

    def __getitem__(self, index: int) -> np.ndarray:
        shape, dtype, size = self._known[self._forms[index]]
        return np.ndarray(shape, dtype, os.pread(self._file.fileno(), size, self._places[index]))

    @property
    def full(self) -> bool:
        return self._end >= self._room or os.getpid() != self._owner

    def keep(self, index: int, values: np.ndarray) -> np.ndarray:
        """Returns the values, whether or not there was room."""
        if not self.full:
            if (form := (values.shape, values.dtype, values.nbytes)) not in self._known:
                self._known.append(form)
            with suppress(OSError):
                if os.pwrite(self._file.fileno(), values.tobytes(), self._end) == values.nbytes:
                    self._places[index], self._forms[index] = self._end, self._known.index(form)
                    self._end += values.nbytes
        return values
