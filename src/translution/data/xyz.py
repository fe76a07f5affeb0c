"""XYZ and extended XYZ files, plain or gzipped. This cuts them into frames, and ASE reads each."""

import gzip
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from translution.checks import some
from translution.data.cache import cached, file_digest
from translution.data.files import UNSPLIT, Reading, require, splits_of, walk
from translution.data.mapped import MappedArray
from translution.tasks.labels import Labels, is_number, spelling

MAX_ATOMS = 10**7  # in one frame
CELL_ROWS, COLUMNS = 3, 7  # a frame's array: its lattice vectors, then each atom's number, position and force

_XYZ = re.compile(r"\.(ext)?xyz(\.gz)?$", re.IGNORECASE)
_OWN_KEYS = {key.lower(): key for key in ("Lattice", "Properties", "pbc")}
_ENERGY = re.compile(r"(.*)(?:energy|(?:^|_)e)(.*)", re.IGNORECASE)


class Keys(NamedTuple):
    labels: tuple[str, ...]  # of the comment line
    forces: str | None  # a column of the atoms


def is_xyz(name: str | Path) -> bool:
    return bool(_XYZ.search(os.fspath(name)))


def frame_array(atoms: Any, forces: Any = None) -> np.ndarray:
    """An ASE `Atoms` as one array. Vectors that are not periodic are zero, and missing forces are NaN."""
    rows = np.zeros((CELL_ROWS + len(atoms), COLUMNS))
    rows[:CELL_ROWS, 1:4] = atoms.cell.array * atoms.pbc[:, None]
    rows[CELL_ROWS:, 0], rows[CELL_ROWS:, 1:4] = atoms.numbers, atoms.positions
    rows[CELL_ROWS:, 4:] = np.nan if forces is None else forces
    if not (finite := np.isfinite(rows[:, : 4 if forces is None else COLUMNS]).all(1)).all():
        atom = int(finite.argmin()) - CELL_ROWS
        raise ValueError(f"{f'atom {atom + 1}' if atom >= 0 else 'the lattice'} holds NaN or infinity")
    if np.linalg.matrix_rank(rows[:CELL_ROWS, 1:4]) < atoms.pbc.sum():
        raise ValueError("it is periodic, but lacks independent Lattice vectors")
    return rows


def read_frames(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each frame's name for messages and its array, without labels."""
    for where, lines in _frame_lines(path):
        yield where, _read(where, lines, Keys((), None))[0]


class XyzSource:
    """The frames of some files, parsed once into the cache."""

    def __init__(self, files: Sequence[Path], keys: Keys, reading: Reading) -> None:
        self.files, self.keys = files, keys
        self._key = hashlib.sha256(repr(("xyz", keys, reading.skip_bad, [*map(file_digest, files)])).encode())
        path = cached(self._key.hexdigest(), lambda target: self._write(target, reading.skip_bad))
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            file.seek(size := int.from_bytes(file.read(), "little"))
            index = json.loads(file.read()[:-8])
        self._array = MappedArray(path, 0, (size // 8 // COLUMNS, COLUMNS), np.dtype("<f8"))
        self._starts, self._places = np.cumsum([0, *index["sizes"]]), np.array(index["places"])
        self._cells = index["labels"]
        if skipped := index["skipped"]:
            reading.notes.append(f"Skipped {len(skipped):,} frames of {some(files, 1)}: {some(skipped)}.")
        if not self._cells:
            raise ValueError(f"{some(files, 1)} has no usable frame")
        self.labels = Labels.of_cells(some(files, 1), self._cells, keys.labels)

    def read(self, index: int, at_least: int | None = None, deep: bool = True) -> np.ndarray:
        return self._array.rows(int(self._starts[index]), int(self._starts[index + 1]))

    def where(self, index: int) -> str:
        file, frame = self._places[index]
        return f"{self.files[file]}, frame {frame}"

    def digest(self, version: int) -> str:
        return hashlib.sha256(self._array.digest(version) + self.labels.digest()).hexdigest()[:16]

    def _write(self, target: BinaryIO, skip_bad: bool) -> None:
        """The frames' arrays, then an index as JSON, then where that begins."""
        index: dict[str, list[Any]] = {"sizes": [], "places": [], "labels": [], "skipped": []}
        for number, path in enumerate(self.files):
            for frame, (where, lines) in enumerate(_frame_lines(path), 1):
                try:
                    rows, labels = _read(where, lines, self.keys)
                except ValueError as error:
                    if not skip_bad:
                        raise
                    index["skipped"].append(str(error).removeprefix(f"{path}, "))
                    continue
                target.write(rows.astype("<f8").tobytes())
                for name, item in (("sizes", len(rows)), ("places", (number, frame)), ("labels", labels)):
                    index[name].append(item)
        target.write(json.dumps(index).encode() + target.tell().to_bytes(8, "little"))


def read_xyz(path: Path, label_column: str | None, reading: Reading, trained: Keys | None) -> dict[str, XyzSource]:
    """The splits in a file or a folder. The keys are `label_column`'s, else the run's, else the first frame's."""
    groups = _by_split(path, reading.notes) if path.is_dir() else {UNSPLIT: [path]}
    first = groups.get("train", next(iter(groups.values())))[0]
    keys = trained if trained and label_column is None else _choose_keys(first, label_column, reading.notes)
    if trained and not trained.forces:
        keys = keys._replace(forces=None)
    if "test" in groups and len(groups) > 1:
        held = _values(_parse(*next(_frame_lines(groups["test"][0]))))[0]
        if not any(key.lower() in held for key in keys.labels):
            reading.notes.append(f"Ignored {some(groups.pop('test'))}, which has no labels.")
    return {split: XyzSource(files, keys, reading) for split, files in groups.items()}


def _by_split(root: Path, notes: list[str]) -> dict[str, list[Path]]:
    """Any name with a split's word counts, such as `test_MD.xyz`, provided that one is for training."""
    names, groups = [name for name in walk(root) if is_xyz(name)], dict[Any, list[Path]]()
    for name in names:
        words = re.findall(r"[a-z]+", name.lower())
        groups.setdefault(next(filter(None, (splits_of([word])[0] for word in words)), None), []).append(root / name)
    if "train" not in groups and None in groups:
        return {UNSPLIT: [root / name for name in names]}
    if ignored := groups.pop(None, None):
        notes.append(f"Ignored {len(ignored):,} in {root}, not named as a split: {some(ignored)}.")
    return groups


def _choose_keys(path: Path, label_column: str | None, notes: list[str]) -> Keys:
    where, lines = next(_frame_lines(path))
    values, columns = _values(_parse(where, lines))
    numeric = [key for key, value in values.items() if isinstance(value[1], Real) and not isinstance(value[1], bool)]
    found = ["energy"] if "energy" in values else [key for key in numeric if _ENERGY.fullmatch(key)] or numeric
    if label_column is None and len(found) != 1:
        held = f"the keys {some([name for name, _ in values.values()], 12)}" if values else "no key=value"
        raise ValueError(f"{where}: its comment line has {held}; name the target with --label-column")
    labels = tuple(key.strip() for key in label_column.split(",")) if label_column else (values[found[0]][0],)
    forces = [key for key in columns if "force" in key]
    energy = _ENERGY.fullmatch(labels[0].lower()) if len(labels) == 1 else None
    affixes = {*re.findall(r"[a-z0-9]+", " ".join(energy.groups()))} if energy else set()
    matching = [key for key in forces if {*re.findall(r"[a-z0-9]+", key)} - {"force", "forces"} == affixes]
    # A lone column of forces belongs to a lone energy, whatever their names.
    lone = len(forces) == 1 and sum(bool(_ENERGY.fullmatch(key)) for key in numeric) == 1
    chosen = next(iter(matching or forces * (lone or affixes <= {"free", "total"})), None) if energy else None
    notes.append(f"Reading {some(labels, 10)}{f' and the column {chosen}' * bool(chosen)} from {path}.")
    if forces and not chosen:
        notes.append(f"Ignored the column {some(forces)}, which by its name is not the gradient of {some(labels)}.")
    if len(lines[2].split()) > 4 and "properties=" not in lines[1].lower():
        notes.append(
            f"Ignored the columns after x, y and z in {path}: no Properties=… in its comment lines names them."
        )
    return Keys(labels, chosen)


def _frame_lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    frame, number, count = 0, 0, 0
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            for head in file:
                number += 1
                if not head.strip():
                    continue
                if not re.fullmatch(r"\d{1,8}", head.strip(), re.ASCII) or not 0 < int(head) <= MAX_ATOMS:
                    if frame and len(head.split()) > 3:
                        raise ValueError(f"{path}, frame {frame}: its count says {count:,} atoms, but it has more")
                    expected = f"expected its count of atoms, from 1 to {MAX_ATOMS:,}, got {head.strip()[:30]!r}"
                    raise ValueError(f"{path}, frame {frame + 1} (line {number}): {expected}")
                frame, count = frame + 1, int(head)
                where, lines = f"{path}, frame {frame} (line {number})", [head, *islice(file, count + 1)]
                _check_whole(where, lines[2:], count)
                yield where, lines
                number += count + 1
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is truncated or damaged, at or after frame {max(frame, 1)}: {error}") from error
    if not frame:
        raise ValueError(f"{path} is empty")


def _check_whole(where: str, atoms: list[str], count: int) -> None:
    held = next((place for place, line in enumerate(atoms) if len(line.split()) < 4), len(atoms))
    unfinished = not atoms or not atoms[-1].endswith("\n")
    if held < count:
        cause = "the file is truncated after" if held == len(atoms) - unfinished or not atoms else "it has"
        raise ValueError(f"{where}: its count says {count:,} atoms, but {cause} {held:,}")
    if unfinished and count > 2:
        *usual, last = (len(line.split()[-1].partition(".")[2]) for line in atoms)
        if len({*usual}) == 1 and last < usual[0] > 2:
            raise ValueError(
                f"{where}: the file is truncated within its last number; if it is whole, end its last line"
            )


def _parse(where: str, lines: list[str]) -> Any:
    ase = require("ase.io.extxyz", "atoms")
    comment = re.sub(r"(?i)\b(lattice|properties|pbc)(?=\s*=)", lambda key: _OWN_KEYS[key[0].lower()], lines[1].strip())
    comment = re.sub(r"(?i)(\w+):([sril]):(?=\d)", lambda column: _column(*column.groups()), comment)
    comment = f"comment={comment}" if is_number(comment) else comment if "=" in comment else ""
    atoms = lines[2:]
    if "Properties" not in comment or re.search(r"Properties\s*=\W*species", comment):
        atoms = [re.sub(r"^\s*\d{1,3}(?=\s)", lambda z: _symbol(int(z[0])), line) for line in atoms]
    try:
        return next(ase.read_xyz(io.StringIO("".join([f"{len(atoms)}\n{comment}\n", *atoms])), 0))
    except KeyError as error:
        raise ValueError(f"{where}: {error} is not an element") from error
    except Exception as error:  # ASE raises many types
        raise ValueError(f"{where}: not extended XYZ ({' '.join(str(error).split())})") from error


def _column(name: str, kind: str) -> str:
    """ASE knows its own columns in one letter case."""
    return f"{'Z' if name in ('z', 'Z') else name.lower()}:{kind.upper()}:"


def _symbol(number: int) -> str:
    with suppress(IndexError):
        return str(require("ase.data", "atoms").chemical_symbols[number])
    return str(number)


def _values(atoms: Any) -> tuple[dict[str, tuple[str, Any]], dict[str, np.ndarray]]:
    """The comment line's keys and values, and the columns of vectors, both by their names in lower case."""
    held = atoms.info | getattr(atoms.calc, "results", {})
    columns = {key.lower(): x for key, x in (atoms.arrays | held).items() if np.shape(x) == (len(atoms), 3)}
    return {key.lower(): (key, value) for key, value in held.items() if key.lower() not in columns}, columns


def _read(where: str, lines: list[str], keys: Keys) -> tuple[np.ndarray, list[str]]:
    values, columns = _values(atoms := _parse(where, lines))
    labels = []
    for key in keys.labels:
        if key.lower() not in values:
            held = some([name for name, _ in values.values()], 12) or "none"
            raise ValueError(f"{where}: its comment line has no key {key!r}; it has {held}")
        if np.size(value := values[key.lower()][1]) != 1 or not spelling(str(value)):
            raise ValueError(f"{where}: {key} is {' '.join(str(value).split())[:40]}, expected one number or word")
        labels.append(spelling(str(np.ravel(value)[0])))
    try:
        return frame_array(atoms, columns.get(keys.forces or "")), labels
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error
