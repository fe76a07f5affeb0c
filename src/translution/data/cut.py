"""Which examples are held out for validation. Their content decides, so order, copies and edits cannot leak."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from translution.data.naming import UNSPLIT, Naming

_ON_PURPOSE = 0.9  # when more than this share of a split recurs in another, the two are meant to be the same


class Units(NamedTuple):
    """What a cut divides: a split's examples, or the chunks of a running text."""

    keys: np.ndarray  # hashes of their contents
    draws: np.ndarray  # from 0 to 1. Those below the fraction are held out.
    strata: np.ndarray  # training keeps some of each, such as of each class


def key_of(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def array_key(example: np.ndarray) -> int:
    """The same whatever the values' type or padding of NaN, for grey as colour, and for pixels divided by 255."""
    with np.errstate(over="ignore"):
        values = example.astype(np.float32) + np.float32(0)  # which takes the sign off zero
    if values.shape[-1] == 3 and (values == values[..., :1]).all():
        values = values[..., 0]
    values = values[~np.isnan(values)] if example.dtype.kind == "f" else values.ravel()
    if (
        values.max(initial=0) <= 1
        and values.min(initial=0) == 0
        and np.allclose(255 * values, np.rint(255 * values), 0, 1e-3)
    ):
        values = np.rint(255 * values)
    return key_of(values)


@dataclass(frozen=True, eq=False)
class Cut:
    """A run's cut remembers the keys on each side. They stay there, in whatever data they turn up."""

    fraction: float = 0.1
    seed: int = 0
    grain: int = 0  # tokens in a chunk of running text
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    held: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def naming(self) -> Naming:
        return Naming()

    def hashed(self, split: Any) -> str:
        return split.digest()

    def inherited(self, fraction: float | None, seed: int | None) -> "Cut":
        """The cut of a run that starts from this one's weights."""
        return replace(self, fraction=fraction or self.fraction, seed=seed or self.seed)

    def draws(self, keys: np.ndarray) -> np.ndarray:
        """SplitMix64's finaliser, over the keys and the seed."""
        x = keys + np.uint64((self.seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
        return (x >> np.uint64(11)) / 2**53

    def assign(self, path: Path, splits: dict[str, Any], notes: list[str]) -> tuple["Cut", dict[str, Any]]:
        """Splits to train on, with "val" among them, and the cut that remembers them."""
        grain = splits["train"].grain()
        cut = replace(self, grain=max(self.grain, grain // 16) if self.grain else grain)
        splits = splits | {"train": cut._without_copies(splits, notes)}
        if "val" in splits:
            splits["val"] = cut._unseen(splits["val"], notes)
        else:
            splits |= divided(path, splits["train"], cut._held_out(splits["train"], notes), self.seed, notes)
        trained, held = (splits[name].units(cut).keys for name in ("train", "val"))
        trained = np.setdiff1d(np.union1d(self.trained, trained), held)
        return replace(cut, trained=trained, held=np.setdiff1d(np.union1d(self.held, held), trained)), splits

    def recall(self, path: Path, splits: dict[str, Any], notes: list[str]) -> dict[str, Any]:
        """Splits to score. What the run trained on is in none but "train"."""
        if not len(self.held):  # as of an imported model
            return splits
        if "train" in splits:
            splits = splits | {"train": self._without_copies(splits, [])}
        if UNSPLIT in splits:
            keys = splits[UNSPLIT].units(self).keys
            trained = np.isin(keys, self.trained)
            if not trained.any():
                notes.append(f"{path} has no splits, and the run trained on none of it: using all of it.")
            elif 2 * (trained | np.isin(keys, self.held)).sum() >= len(keys):
                splits = {"train": splits[UNSPLIT]}
        splits = {name: split if name == "train" else self._unseen(split, notes) for name, split in splits.items()}
        if "train" in splits and "val" not in splits:
            if (chosen := self._draws(splits["train"].units(self)) < self.fraction).all():
                return splits | {"val": splits["train"]}
            if chosen.any():
                return splits | divided(path, splits["train"], chosen, self.seed, notes)
            notes.append(f"{path} has none of the run's validation examples, only training data.")
        return splits

    def _draws(self, units: Units) -> np.ndarray:
        """Below 0 for what was held out before, and above 1 for what was trained on. Copies share one."""
        keys, ids = np.unique(units.keys, return_inverse=True)
        draws = np.ones(len(keys))
        np.minimum.at(draws, ids, units.draws)
        return (draws + np.isin(keys, self.trained) - np.isin(keys, self.held))[ids]

    def _held_out(self, split: Any, notes: list[str]) -> np.ndarray:
        units = split.units(self)
        draws, highest = self._draws(units), np.full(units.strata.max() + 1, -np.inf)
        np.maximum.at(highest, units.strata, draws)
        spare = ~np.isin(draws, highest)  # the last of each stratum is always trained on
        if not spare.any():
            each = " a class" * bool(units.strata.any())
            raise ValueError(f"{split.name} has one distinct example{each}, too few to hold out a validation split")
        if (lowest := draws[spare].min()) < 1:
            return spare & ((draws < self.fraction) | (draws == lowest))
        notes.append(f"The first run trained on all of {split.name}, so validation scores flatter: give a val split.")
        return Cut(self.fraction, self.seed, self.grain)._held_out(split, notes)

    def _without_copies(self, splits: dict[str, Any], notes: list[str]) -> Any:
        """The training split, without what a named validation or test split holds too."""
        train = splits["train"]
        for name in [name for name in ("val", "test") if name in splits]:
            units = train.units(self)
            copies = np.isin(units.keys, splits[name].units(self).keys)
            shares = np.bincount(units.strata, copies) / np.bincount(units.strata).clip(1)
            if (meant := shares[units.strata] > _ON_PURPOSE).any():
                notes.append(f"The {name} split repeats the training data, so its score says little of new data.")
            if (copies := copies & ~meant).any():
                notes.append(f"Not training on {train.select(copies).size()} that the {name} split holds too.")
                train = train.select(~copies)
        return train

    def _unseen(self, split: Any, notes: list[str]) -> Any:
        if not (seen := np.isin(split.units(self).keys, self.trained)).any():
            return split
        if seen.mean() > _ON_PURPOSE:
            notes.append(f"The weights were trained on {split.name}, so its score says little of new data.")
            return split
        notes.append(f"Not scoring {split.select(seen).size()} in {split.name} that the weights were trained on.")
        return split.select(~seen)


def divided(path: Path, split: Any, chosen: np.ndarray, seed: int, notes: list[str]) -> dict[str, Any]:
    train, val = split.select(~chosen), split.select(chosen)
    notes.append(f"{path} has no validation split: held out {val.size()} of its {split.size()}, with seed {seed}.")
    return {"train": train, "val": val}
