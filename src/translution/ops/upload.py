"""Moves a plan's indices to a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 4  # elements. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes


def upload(arrays: Sequence[NDArray[Any]], dtype: type[np.integer], device: torch.device) -> list[Tensor]:
    """The arrays as tensors, moved in one copy. On CUDA the host does not wait for it."""
    starts = np.cumsum([0, *(array.size + -array.size % _ALIGNMENT for array in arrays)]).tolist()
    packed = np.zeros(starts[-1], dtype)
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + array.size] = array.ravel()
    with torch.inference_mode(False):  # plans outlive the call, and may serve training next
        host = torch.from_numpy(packed)
        moved = host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
        return [moved[start : start + a.size].view(a.shape) for start, a in zip(starts, arrays, strict=False)]
