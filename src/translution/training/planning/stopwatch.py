"""The time that training steps take, without validation and saving."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass
class Stopwatch:
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # summed over this process's threads. NaN after a checkpoint that did not hold it.

    @classmethod
    def of(cls, totals: Mapping[str, Any]) -> Self:
        """The inverse of `totals`. With none, it is at zero."""
        cpu_seconds = totals.get("cpu_seconds") if totals else 0.0
        return cls(totals.get("seconds") or 0.0, math.nan if cpu_seconds is None else cpu_seconds)

    @contextmanager
    def running(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self.seconds += time.perf_counter() - wall
        self.cpu_seconds += time.process_time() - cpu

    def totals(self) -> dict[str, float | None]:
        """Both times, as JSON holds them."""
        return {name: None if math.isnan(value) else round(value, 4) for name, value in asdict(self).items()}
