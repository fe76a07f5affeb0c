"""How much memory a device has left."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch


def require(size: int, device: torch.device, what: str, smaller: str) -> None:
    """Refuses `size` bytes before they are allocated, if `device` does not have them free."""
    free = free_memory(device)
    if free is not None and size > free:
        raise MemoryError(f"{what} need {in_bytes(size)}, but {device} has {in_bytes(free)} free: use {smaller}")


def free_memory(device: torch.device) -> int | None:
    """Bytes that this process may still allocate on `device`, or None where that is not known."""
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    if device.type in ("cpu", "mps"):
        return min([psutil.virtual_memory().available, *_cgroup_room()])
    return None


def _cgroup_room(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """What is left under the limits of this process's control group and those above it. psutil sees only the host."""
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit, used = root, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            mount, limit, used = root / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        path = Path(group.lstrip("/"))
        for folder in (mount / part for part in (path, *path.parents)):
            try:
                most = int((folder / limit).read_text())
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
            yield max(0, most - sum(int(stats.get(key, 0)) for key in used))  # the page cache gives way


def in_bytes(size: float) -> str:
    unit, scale = next(
        (u, s) for u, s in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if size >= s or u == "kB"
    )
    return f"{size / scale:,.1f} {unit}"
