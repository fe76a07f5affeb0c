"""Chooses the backend. One check serves both the automatic and the named choice."""

import warnings
from functools import cache, partial
from importlib import import_module
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from translution.geometry import PairPlan
from translution.ops import probe
from translution.ops.errors import KernelError

BACKENDS = ("auto", "reference", "torch", "native", "triton")

_MODULES = {"torch": "pairs.portable", "native": "native", "triton": "pairs.triton"}
_FASTEST = {"cpu": "native", "cuda": "triton"}


class Backend(Protocol):
    """A module that computes the pairs in `plan.runs`, and leaves zeros for all other pairs and rows.

    Inputs are checked, contiguous and not empty, but the plan may have no runs. Activations share one dtype, which
    their results take. Under autocast a table has another, which its gradient takes. Results are contiguous and own
    their memory: none is a view.
    """

    def unsupported(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this backend cannot run, or None if it can."""

    def scores_forward(
        self, plan: PairPlan, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None, heads: int
    ) -> Tensor: ...

    def scores_backward(
        self, plan: PairPlan, grad: Tensor, xq: Tensor, xk: Tensor, tq: Tensor | None, tk: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]: ...

    def values_forward(self, plan: PairPlan, weights: Tensor, x: Tensor, table: Tensor) -> Tensor: ...

    def values_backward(
        self, plan: PairPlan, grad: Tensor, weights: Tensor, x: Tensor, table: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]: ...


def choose(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """The backend to call."""
    chosen = resolve(name, device, dtype)
    return cast(Backend, _TritonOrPortable()) if (name, chosen) == ("auto", "triton") else backend(chosen)


def resolve(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that `name` stands for on this device. One that was asked for by name and cannot run raises."""
    chosen = _FASTEST.get(device.type, "torch") if name == "auto" else name
    reason = backend(chosen).unsupported(device, dtype)
    if reason is None and chosen == "triton":
        reason = _first_use(device, dtype)
    if reason is None:
        return chosen
    if name != "auto":
        raise RuntimeError(f"backend={name!r} cannot run: {reason}")
    warn_once(chosen, reason)
    return "torch"


@cache
def backend(name: str) -> Backend:
    if name not in _MODULES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, _MODULES))}, got {name!r}")
    return cast(Backend, import_module(f"translution.ops.{_MODULES[name]}"))


@cache
def _first_use(device: torch.device, dtype: torch.dtype) -> str | None:
    """Triton's kernels are compiled here, by whichever Triton, for whichever card, so they are checked here too."""
    return probe.disagreement(backend("triton"), backend("torch"), device, dtype)


class _TritonOrPortable:
    """Each width has its own builds, so one may fail after the check at first use has passed."""

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(backend("triton"), name)(*arguments)
        except KernelError as error:
            warn_of_failed_build(error)
        return getattr(backend("torch"), name)(*arguments)


_first_failure: dict[str, str] = {}  # so that other kernels failing for the same cause give no more warnings


def warn_of_failed_build(error: KernelError) -> None:
    warn_once("triton", _first_failure.setdefault("triton", str(error)))


@cache
def warn_once(name: str, reason: str) -> None:
    message = f"translution is using its slower, portable backend, as {name!r} cannot run: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
