"""The processes of a run, and the device of this one. A single process is a world of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# The others wait while the first process writes a checkpoint, which on a slow disk outlasts NCCL's ten minutes.
TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def first(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This process's part of `count` rows. Parts differ by one row at most, and may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, *values: float) -> list[float]:
        """Each value summed over all processes. Every process must call it, so it is a barrier too."""
        if self.size == 1:
            return [float(value) for value in values]
        return self.sum_tensor(torch.tensor(values, dtype=torch.float64)).tolist()

    def mean(self, value: float) -> float:
        return self.sum(value)[0] / self.size

    def sum_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor summed over all processes."""
        if self.size > 1:
            tensor = tensor.to(self.device, copy=True)
            dist.all_reduce(tensor)
        return tensor.cpu()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all processes at its end. If one of them raised inside, the others raise too."""
        try:
            yield
        except Exception:
            self.sum(1)
            raise
        if self.sum(0)[0]:
            raise ChildProcessError(
                f"process {self.rank} stopped because another one failed; its message has the cause"
            )

    def autocast(self, precision: str) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=precision == "bfloat16")


@contextmanager
def join(device: str = "auto") -> Iterator[World]:
    """Joins the processes that torchrun started, or the caller's own process group."""
    launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
    chosen = choose_device(device, index=int(os.environ.get("LOCAL_RANK", "0")) if launched else None)
    if chosen.type != "cpu" and chosen.index is not None:
        torch.accelerator.set_device_index(chosen.index)
    ours = launched and not dist.is_initialized()
    if ours:
        dist.init_process_group(dist.get_default_backend_for_device(chosen), timeout=TIMEOUT)
    try:
        grouped = dist.is_available() and dist.is_initialized()
        yield World(chosen, dist.get_rank(), dist.get_world_size()) if grouped else World(chosen)
    finally:
        if ours:
            dist.destroy_process_group()


def is_first() -> bool:
    """`World.first`, for use outside `join`."""
    return os.environ.get("RANK", "0") == "0" or int(os.environ.get("WORLD_SIZE", "1")) == 1


def choose_device(name: str = "auto", *, index: int | None = None) -> torch.device:
    """The device called `name`, if this machine has it. `index` is used where the name has none."""
    accelerator = None if name == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (accelerator or torch.device("cpu")) if name == "auto" else torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"unknown device {name!r}; expected auto, cpu, or a name such as cuda or cuda:1") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is None and index is not None:
        device = torch.device(device.type, index)
    present = [f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count())] if accelerator else []
    if f"{device.type}:{device.index or 0}" not in present:
        raise ValueError(f"device {str(device)!r} is not available; this machine has {', '.join(['cpu', *present])}")
    return device
