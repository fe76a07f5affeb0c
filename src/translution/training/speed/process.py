"""Settings of the whole process, which hold while `train` runs. No import and no layer makes them."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from translution.ops import library

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's
# glibc cannot be asked for its settings. These are what it comes to by itself, once it has freed a large block.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}


@contextmanager
def memory_kept() -> Iterator[None]:
    """Freed memory serves the next step. glibc would give it back, and every page would be faulted in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


@contextmanager
def subnormals_flushed(device: torch.device) -> Iterator[None]:
    """On all of PyTorch's threads. Moments decay into subnormal numbers, which slow some processors a hundredfold."""
    if library.unsupported(device, torch.float32):
        yield
        return
    torch.get_num_threads()  # which sets up this thread's team
    before = library.kernels().flush_subnormals(1)
    try:
        yield
    finally:
        library.kernels().flush_subnormals(before)
