"""The one cache of plans, and of what backends make of them. It is bounded in bytes, on the host and devices alike."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_OBJECT_BYTES = 300  # about what Python takes for an array, a tuple or a key


def _size(value: Any) -> int:
    parts = value if isinstance(value, tuple | list) else ()
    return _OBJECT_BYTES + int(getattr(value, "nbytes", 0)) + sum(map(_size, parts))


class SizedCache:
    """Drops what was used least recently, but never the newest entry."""

    def __init__(self, most_bytes: float) -> None:
        self.most_bytes, self.nbytes = most_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if (entry := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                return entry[0]  # type: ignore[no-any-return]
        value = make()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, (size := _size(value) + 4 * _OBJECT_BYTES)
                self.nbytes += size
            while self.nbytes > self.most_bytes and len(self._entries) > 1:
                self.nbytes -= self._entries.popitem(last=False)[1][1]
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0


PLANS = SizedCache(1e6 * float(os.environ.get("TRANSLUTION_PLAN_CACHE_MB") or 48))
