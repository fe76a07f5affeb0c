"""Picks a tile for each kernel by timing the short list once.

A tile decides the schedule as well as the kernel, so this stands in for `triton.autotune`. An attempt returns a fresh
result and writes to nothing else, so repeating it is harmless.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from translution.ops.kernel import KernelError
from translution.ops.pairs.triton.tiles import TILES, Tile, Widths
from translution.ops.pairs.upload import is_capturing

FEWEST_LINES = 2**17  # in a call that is worth timing
REPEATS = 3

Attempt = Callable[[Tile], Tensor]


class Job(NamedTuple):
    """What a choice holds for. It has no token count, so that a longer input or a decoding step times nothing anew."""

    kernel: str
    tables: tuple[bool, ...]  # which of the kernel's optional tables it has
    widths: Widths
    dtype: torch.dtype
    device: torch.device
    batch: int  # rounded up to a power of two
    one_query: bool


_best: dict[Job, Tile] = {}
_failures: dict[Hashable, str] = {}  # Triton would try a failed compile again at every call
_trials: list[tuple[Tile, dict[Job, float] | None]] = []


def run(job: Job, lines: int, attempt: Attempt) -> Tensor:
    """The result of the best tile that compiles and fits the device."""
    tiles = TILES[job.widths.kind][job.kernel]
    if _trials:
        tile, seconds = _trials[-1]
        if seconds is not None and (times := _time(job, (tile,), attempt)):
            seconds[job] = times[tile]
        tiles = (tile, *tiles)
    elif not torch.are_deterministic_algorithms_enabled():  # the tile sets the order of the sums, and timings vary
        if job not in _best and len(tiles) > 1 and lines >= FEWEST_LINES and not is_capturing(job.device):
            times = _time(job, tiles, attempt)
            _best[job] = min(times, key=times.__getitem__, default=tiles[0])
        tiles = (_best.get(job, tiles[0]), *tiles)
    for tile in tiles:
        if (result := _try(job, tile, attempt)) is not None:
            return result
    raise KernelError(_failures[job, tiles[-1]])


@contextmanager
def trying(tile: Tile, seconds: dict[Job, float] | None = None) -> Iterator[None]:
    """For tests and sweeps: every kernel takes this tile if it can. `seconds` gets the time of each that did."""
    _trials.append((tile, seconds))
    try:
        yield
    finally:
        _trials.pop()


def _try(job: Job, tile: Tile, attempt: Attempt) -> Tensor | None:
    if (job, tile) not in _failures:
        try:
            return attempt(tile)
        except KernelError as error:
            _failures[job, tile] = str(error)
    return None


def _time(job: Job, tiles: tuple[Tile, ...], attempt: Attempt) -> dict[Tile, float]:
    synchronize, times = torch.get_device_module(job.device).synchronize, {}
    for tile in tiles:
        if _try(job, tile, attempt) is not None:  # which compiles it, and builds its schedule
            synchronize(job.device)
            start = perf_counter()
            for _ in range(REPEATS):
                attempt(tile)
            synchronize(job.device)
            times[tile] = (perf_counter() - start) / REPEATS
    return times
