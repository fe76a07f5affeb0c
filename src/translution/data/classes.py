"""What all data with a class for each example shares."""

from collections.abc import Sequence

import numpy as np

from translution.data.description import Cut
from translution.data.files import some


def class_ids(name: str, found: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """The place in `classes` of each class that was `found` in the file or folder `name`."""
    ids = {label: index for index, label in enumerate(classes)}
    if unknown := [repr(label) for label in found if label not in ids]:
        raise ValueError(
            f"{name} has the class {some(unknown)}, which the training data lacks (it has {some(classes, 10)})"
        )
    return np.array([ids[label] for label in found], np.int64)


def require_two(name: str, classes: Sequence[str]) -> None:
    if len(classes) < 2:
        raise ValueError(f"{name} has only the class {classes[0]!r}; a classifier needs two or more")


def held_out(name: str, labels: np.ndarray, cut: Cut) -> np.ndarray:
    """Which examples go to validation: the same share of each class. Every class stays in training."""
    counts = np.bincount(labels)
    held = np.minimum(np.rint(counts * cut.fraction), counts - 1)
    if counts.max() < 2:
        raise ValueError(f"{name} has one example a class, too few to hold out a validation split")
    if held.max() < 1:
        held[counts.argmax()] = 1
    order = np.lexsort((np.random.RandomState(cut.seed).permutation(len(labels)), labels))
    place_in_class = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    chosen = np.zeros(len(labels), bool)
    chosen[order] = place_in_class < np.repeat(held, counts)
    return chosen
