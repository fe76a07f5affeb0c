"""A plan's indices on a device. The host works on runs alone, and the device spells their pairs out."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from translution.geometry import PairPlan

T = TypeVar("T")

MOST_KEPT_PAIRS = 2**18  # a plan with more spells them out at each call, which costs little beside their products
_ALIGNMENT = 4  # elements. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes

_captured: dict[int, Any] = {}  # a CUDA graph may replay these tensors' addresses at any time


def upload(arrays: Sequence[NDArray[Any]], dtype: type[np.integer], device: torch.device) -> list[Tensor]:
    """The arrays as tensors, moved in one copy. On CUDA the host does not wait for it."""
    starts = np.cumsum([0, *(array.size + -array.size % _ALIGNMENT for array in arrays)]).tolist()
    packed = np.zeros(starts[-1], dtype)
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + array.size] = array.ravel()
    host = torch.from_numpy(packed)
    moved = host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
    return [moved[start : start + a.size].view(a.shape) for start, a in zip(starts, arrays, strict=False)]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def cached(plan: PairPlan, key: Hashable, device: torch.device, make: Callable[[], T]) -> T:
    """What `make` derives from the plan's runs and puts on the device."""
    if is_capturing(device):
        value: T = plan.derived((key, device), _refuse_capture)
        return _captured.setdefault(id(value), value)  # type: ignore[no-any-return]
    return plan.derived((key, device), torch.inference_mode(False)(make))  # it may serve training next


def spelled(plan: PairPlan, key: Hashable, device: torch.device, make: Callable[[], T]) -> T:
    """As `cached`, for tensors that grow with the pairs. `make` must do nothing but call the device."""
    return cached(plan, key, device, make) if plan.pair_count <= MOST_KEPT_PAIRS else make()


def _refuse_capture() -> NoReturn:
    raise RuntimeError(
        "a CUDA graph cannot capture the planning of an input: run a step of this shape just before the capture. "
        "If you did, its plans did not fit their cache: raise TRANSLUTION_PLAN_CACHE_MB"
    )


def count_from(firsts: Tensor, lengths: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The ranges from each of `firsts` (…, ranges), joined as (…, total), and the range that each entry is from."""
    source = torch.repeat_interleave(lengths, output_size=total)
    shifted = firsts - (lengths.cumsum(0, dtype=lengths.dtype) - lengths)
    counted = torch.arange(total, dtype=firsts.dtype, device=firsts.device)
    return shifted.index_select(-1, source).add_(counted), source


def device_runs(plan: PairPlan, device: torch.device) -> Tensor:
    """(4, runs): row, query, key and length."""
    return cached(plan, "runs", device, lambda: upload([plan.runs.T], np.int32, device)[0])


def pair_tokens(plan: PairPlan, device: torch.device) -> list[Tensor]:
    """Each pair's query, and each pair's key, in the order of the runs."""

    def spell_out() -> list[Tensor]:
        runs = device_runs(plan, device)
        return [tokens.clone() for tokens in count_from(runs[1:3], runs[3], plan.pair_count)[0]]  # aligned

    return spelled(plan, "pairs", device, spell_out)


def row_counts(plan: PairPlan) -> NDArray[np.int64]:
    """The pairs in each row, from the first to the last in use."""
    return np.bincount(plan.runs[:, 0] - plan.runs[0, 0], plan.runs[:, 3]).astype(np.int64)
