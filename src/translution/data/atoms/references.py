"""What is fitted before the model learns: whether a target is a total, and each element's part of it."""

import re
from collections.abc import Sequence

import numpy as np

from translution.checks import some
from translution.tasks.regression import moments

_TOTAL = re.compile(r"atomi[sz]ation|^(u0|u|u298|h298|g298|zpve)$")
_AVERAGE = re.compile(r"per_?atom|/atom|_pa$|gap|homo|lumo|fermi|density|modulus")
_EITHER = re.compile(r"form|cohes|bind|hull|ads|ioni[sz]|excit|solv|surf|rel")  # beside "energy"


def pool_for(names: Sequence[str], energy: bool, counts: np.ndarray, values: np.ndarray) -> str:
    """By the targets' names, or by a fit if the sizes vary and it is clear. They must not disagree.

    `energy` says that the one target is named as an energy.
    """
    sizes = counts.sum(1)
    varied = np.unique(sizes[sizes > 1], return_counts=True)[1]
    ratios = fitted(counts, values, "sum")[1] / fitted(counts, values, "mean")[1]
    enough = len(varied) > 2 and len(sizes) - varied.max() > max(len(sizes) / 10, 3 * counts.shape[1])
    votes = set()
    for name, ratio in zip(map(str.lower, names), ratios, strict=True):
        total = _TOTAL.search(name) or (energy and not _EITHER.search(name))
        named = {"mean"} if _AVERAGE.search(name) else {"sum"} if total else set()
        bound = 3 if named else 1.5
        clear = {"sum" if ratio < 1 else "mean"} if enough and not 1 / bound <= ratio <= bound else set()
        votes |= named | clear or {"sum", "mean"}
    if len(votes) > 1:
        raise ValueError(
            f"{some(names)} could be a total, which doubles with the cell, or a value that does not; say which with "
            "--pool sum or --pool mean"
        )
    return votes.pop()


def weights_of(counts: np.ndarray, pool: str) -> np.ndarray:
    return counts if pool == "sum" else counts / counts.sum(1, keepdims=True)


def fitted(counts: np.ndarray, values: np.ndarray, pool: str) -> tuple[np.ndarray, np.ndarray]:
    """(elements, targets) references, and the deviation that they leave. An absent element's are 0."""
    references = _solved(weights := weights_of(counts, pool), values)
    return references, np.maximum(moments(values - weights @ references)[1], 1e-6 * moments(values)[1] + 1e-30)


def refitted(known: np.ndarray, weights: np.ndarray, values: np.ndarray, learned: np.ndarray) -> np.ndarray | None:
    """The references for a run that starts from one with the first elements' `known`; or None if they still serve.

    `learned` is that run's model's part of each value. Its references move only for a shift that neither they nor its
    model account for, as between two methods.
    """
    new = weights[:, len(known) :]
    references = np.vstack([known, _solved(new, values - learned - weights[:, : len(known)] @ known)])
    plain = values - weights @ references
    left = [own - weights @ _solved(weights, own) for own in (plain, plain - learned)]
    unexplained = _size(plain - learned)
    if _size(left[0]) < 0.8 * _size(plain) and _size(left[1]) < 0.5 * unexplained and unexplained > 0.5 * _size(plain):
        return references + _solved(weights, plain - learned)
    return references if new.size else None


def stored(references: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """Rounded, so that machines which sum in another order agree."""
    return tuple(tuple(float(f"{value:.11g}") for value in row) for row in references)


def _solved(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(weights, values, rcond=1e-9)[0]


def _size(errors: np.ndarray) -> float:
    return float(np.abs(errors).mean())
