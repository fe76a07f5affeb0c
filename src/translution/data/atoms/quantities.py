"""What a frame says of its energy, forces, stress, charge and spin, under the names that programs give them."""

import re
from collections.abc import Collection
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from translution.checks import some

RAW = "__"  # ends a key while ASE reads it, which would refuse a stress of six numbers
VOIGT = [0, 4, 8, 5, 2, 1]  # xx, yy, zz, yz, xz, xy among nine
STRESS_UNITS = {"ase": 1.0, "GPa": 160.21766, "kbar": -1602.1766}  # for one eV/Å³. The last has VASP's sign.

_WORDS = {
    "energy": r"energy|energies|^e(?=$|_|tot|pot)|_e$",
    "forces": r"forces?|gradients?|^grad$|^f$|^frc$",
    "stress": r"stress(?:es)?|virials?",
}
_PLAIN = {"tot", "total", "free", "pot", "potential", "ref", "tensor"}  # words that name no particular method
_STATES = {
    "charge": re.compile(r"((tot(al)?|net|mol(ecular)?|ref)_?)?(charge|chrg)"),
    "spin": re.compile(r"((tot(al)?|net|ref)_?)?(spin|(spin_?)?mult(iplicity)?|uhf)"),
}


class Wanted(NamedTuple):
    labels: tuple[str, ...]  # keys of the comment line
    forces: str | None  # a column of the atoms
    stress: str | None = None  # a key, which may be of a virial


class Held:
    """A frame's keys and columns, by their names in lower case."""

    def __init__(self, where: str, atoms: Any) -> None:
        given = atoms.info | getattr(atoms.calc, "results", {})
        self.where, self.atoms = where, atoms
        self.names = {key.lower().removesuffix(RAW): key.removesuffix(RAW) for key in map(str, given)}
        held = {str(key).lower().removesuffix(RAW): value for key, value in given.items()}
        arrays = {"forces": held.pop("forces", None)} | {key.lower(): x for key, x in atoms.arrays.items()}
        self.columns = {key: x for key, x in arrays.items() if np.shape(x) == (len(atoms), 3)}
        self.values, self.numbers = held, [key for key, x in held.items() if _is_number(x)]
        self.tensors = [key for key, x in held.items() if is_named("stress", key) and np.size(x) > 1]

    def listed(self) -> str:
        return some([self.names[key] for key in self.values], 12)

    def energy(self, key: str) -> Any:
        """The value of a label's key or, for an energy, of another plain name for it."""
        return self.values.get(_found("energy", key, self.values if key.lower() in self.values else self.numbers) or "")

    def forces(self, name: str | None) -> np.ndarray | None:
        key = _found("forces", name, self.columns)
        return None if key is None else self.columns[key] * (-1 if "grad" in key else 1)

    def stress(self, name: str | None) -> tuple[list[float], bool] | None:
        """Six numbers with ASE's sign and order, and whether they are in the unit of a stress's key."""
        if (key := _found("stress", name, self.tensors)) is None or not (volume := volume_of(self.atoms)):
            return None
        values = np.ravel(self.values[key])
        if len(values) not in (6, 9) or values.dtype.kind not in "if" or not np.isfinite(values).all():
            raise ValueError(f"{self.where}: {key} is {' '.join(map(str, values))[:60]}, expected 6 or 9 numbers")
        six = values if len(values) == 6 else (values + values.reshape(3, 3).T.ravel())[VOIGT] / 2
        return (six / (-volume if "virial" in key else 1)).tolist(), "virial" not in key

    def state(self) -> dict[str, float]:
        """Its total charge and spin, as far as it gives them."""
        state = {}
        for quantity, pattern in _STATES.items():
            for key in sorted(filter(pattern.fullmatch, self.values), key=len)[:1]:
                if key not in self.numbers or not np.isfinite(self.values[key]):
                    raise ValueError(f"{self.where}: {key} is {str(self.values[key])[:40]!r}, expected one number")
                state[quantity] = float(self.values[key])
        if "charge" not in state and (charge := round(float(self.atoms.get_initial_charges().sum()), 2)):
            state["charge"] = charge
        return state


def volume_of(atoms: Any) -> float:
    """0 unless it is periodic, and has three lattice vectors."""
    return float(atoms.cell.volume * atoms.pbc.any())


def is_named(quantity: str, key: str) -> bool:
    return bool(re.search(_WORDS[quantity], key.lower()))


def is_state(key: str) -> bool:
    return any(pattern.fullmatch(key.lower()) for pattern in _STATES.values())


def belonging(quantity: str, keys: Collection[str], energy: str, *, lone: bool) -> str | None:
    """The one of `keys` that is named as this energy is. A `lone` energy takes any, if there is one method's."""
    own, found = _method("energy", energy), {key: _method(quantity, key) for key in sorted(keys, key=len)}
    exact = [key for key in found if _affixes(quantity, key) == _affixes("energy", energy)]
    alike = [key for key, method in found.items() if method == own]
    return next(iter(exact or alike or [*found] * (lone and len({*found.values()}) == 1)), None)


def _found(quantity: str, name: str | None, keys: Collection[str]) -> str | None:
    """Files that were joined may name one thing in several ways."""
    if name is None or (name := name.lower()) in keys:
        return name
    alike = [key for key in keys if is_named(quantity, key) and _method(quantity, key) == _method(quantity, name)]
    return min(alike, key=len, default=None) if is_named(quantity, name) else None


def _affixes(quantity: str, key: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z0-9]+", re.sub(_WORDS[quantity], " ", key.lower())))


def _method(quantity: str, key: str) -> frozenset[str]:
    return _affixes(quantity, key) - _PLAIN


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
