"""Time, peak memory, and the machine that they were measured on."""

import ctypes
import gc
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

import translution
from translution.ops import library

Step = Callable[[], object]


def median_seconds(steps: Mapping[str, Step], device: torch.device, budget: float) -> dict[str, float]:
    """Runs the steps in turns for about `budget` seconds, so that a change in the machine's speed hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    rounds, start = 0, time.perf_counter()
    while rounds < 1 or time.perf_counter() - start < budget * (1 if rounds >= 3 else 3):
        for name, step in steps.items():
            spent = _seconds(step, device)
            # A short step runs again, as the first call after another step finds cold caches.
            times[name] += [_seconds(step, device) for _ in range(min(int(0.2 / spent), 5))] or [spent]
        rounds += 1
    return {name: statistics.median(values) for name, values in times.items()}


def median_ratio(step: Step, rival: Step, device: torch.device, budget: float) -> float:
    """How many times the rival's time a step takes: on a CPU in processor time, which other programs do not add to.

    The two alternate, and each pair gives a ratio, as a shared machine's speed drifts even within a second.
    """
    clock = time.process_time if device.type == "cpu" and os.name == "posix" else time.perf_counter  # Windows: 16 ms
    ratios: list[float] = []
    stop = time.perf_counter() + budget
    while len(ratios) < 3 or time.perf_counter() < stop:
        ratios.append(_seconds(step, device, clock) / _seconds(rival, device, clock))
    return statistics.median(ratios)


def _seconds(step: Step, device: torch.device, clock: Callable[[], float] = time.perf_counter) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = clock()
    step()
    synchronize()
    return clock() - start


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """How far a step raises the memory in use: the allocator's on CUDA, the resident set on Linux, else None."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # freed memory that stayed resident would hide the step's own
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return None
    before = _resident_peak()
    step()
    return _resident_peak() - before


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def matmul_step(device: torch.device, dtype: torch.dtype) -> tuple[Step, float]:
    """A large square product, and its FLOPs."""
    size = 2048 if device.type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return lambda: torch.mm(a, b, out=out), 2.0 * size**3


def onednn_step() -> tuple[Step, float]:
    """The same in float32 through oneDNN, which on some processors is faster than `torch.mm`."""
    a, b = torch.randn(2, 2048, 2048)
    return partial(torch.ops.mkldnn._linear_pointwise, a, b, None, "none", [], ""), 2.0 * len(a) ** 3


def peak_step(device: torch.device) -> tuple[Step, float] | None:
    """A loop of float32 multiply-adds at a CPU's peak rate, on PyTorch's threads, and its FLOPs. Else None."""
    if library.unsupported(device, torch.float32):
        return None
    loop = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_int64)
    step = partial(loop(("multiply_adds", [*library.libraries().values()][-1])), 2**22, torch.get_num_threads())
    return step, step()


def machine(device: torch.device) -> dict[str, str]:
    about = {"translution": translution.__version__, "torch": torch.__version__, "python": platform.python_version()}
    if device.type == "cuda":
        return {"device": torch.cuda.get_device_name(device), **about}
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    processor = names[0] if names else platform.machine()
    if device.type != "cpu":
        return {"device": f"{device} on {processor}", **about}
    kernels = "not built" if library.unsupported(device, torch.float32) else library.instruction_set()
    return {"device": processor, "threads": str(torch.get_num_threads()), "kernels": kernels, **about}
