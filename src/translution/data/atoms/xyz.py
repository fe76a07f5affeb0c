"""XYZ and extended XYZ files, plain or gzipped, as labelled frames."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from translution.checks import some
from translution.data.atoms.frames import CELL_ROWS, COLUMNS, frame_array, frame_lines, parse
from translution.data.cache import cached, file_digest
from translution.data.cut import key_of
from translution.data.files import Reader, Reading
from translution.data.labelled import Source
from translution.data.mapped import MappedArray
from translution.data.naming import UNSPLIT, is_split_key
from translution.tasks.labels import Labels, spelling

_XYZ = re.compile(r"\.(ext)?xyz(\.gz)?$", re.IGNORECASE)
_ENERGY = re.compile(r"(.*)(?:energy|(?:^|_)e)(.*)", re.IGNORECASE)


class Wanted(NamedTuple):
    labels: tuple[str, ...]  # keys of the comment line
    forces: str | None  # a column of the atoms


def is_xyz(name: str) -> bool:
    return bool(_XYZ.search(name))


class XyzSource(Source):
    """The frames of some files, parsed once into the cache."""

    def __init__(self, files: Sequence[Path], wanted: Wanted, reading: Reading) -> None:
        self.files, self.wanted, skip_bad = files, wanted, bool(reading.get("skip_bad"))
        key = hashlib.sha256(repr(("indexed frames", tuple(wanted), skip_bad, [*map(file_digest, files)])).encode())
        with (path := cached(key.hexdigest(), lambda target: self._write(target, skip_bad))).open("rb") as file:
            file.seek(-8, os.SEEK_END)
            file.seek(size := int.from_bytes(file.read(), "little"))
            frames, skipped = json.loads(file.read()[:-8])
        if skipped:
            reading.notes.append(f"Skipped {len(skipped):,} frames of {some(files, 1)}: {some(skipped)}.")
        if not frames:
            raise ValueError(f"{some(files, 1)} has no usable frame")
        places, cells, self.parts, keys, force_sums, held = zip(*frames, strict=True)
        self.labels = Labels.of_cells(some(files, 1), cells, wanted.labels)
        self.elements = np.array(sorted({number for counts in held for number, _ in counts}))
        self.counts = np.array([[dict(counts).get(z, 0) for z in self.elements.tolist()] for counts in held], np.int32)
        self.force_sums = np.array(force_sums)  # of squares, and of components
        self._array = MappedArray(path, 0, (size // 8 // COLUMNS, COLUMNS), np.dtype("<f8"))
        self._starts = np.cumsum([0, *self.counts.sum(1) + CELL_ROWS])
        self._places, self._keys = np.array(places), np.array(keys, np.uint64)

    def read(self, index: int) -> np.ndarray:
        return self._array.rows(int(self._starts[index]), int(self._starts[index + 1]))

    def where(self, index: int) -> str:
        file, frame = self._places[index]
        return f"{self.files[file]}, frame {frame}"

    def keys(self) -> np.ndarray:
        return self._keys

    def digest(self) -> bytes:
        return hashlib.sha256(self._array.digest() + self.labels.digest()).hexdigest()[:16].encode()

    def _write(self, target: BinaryIO, skip_bad: bool) -> None:
        """The frames' arrays, then an index as JSON, then where that begins."""
        frames, skipped = [], []
        for number, path in enumerate(self.files):
            for frame, (where, lines) in enumerate(frame_lines(path), 1):
                try:
                    rows, labels, part = _read(where, lines, self.wanted)
                except ValueError as error:
                    if not skip_bad:
                        raise
                    skipped.append(str(error).removeprefix(f"{path}, "))
                    continue
                target.write(rows.astype("<f8").tobytes())
                forces = rows[CELL_ROWS:, 4:][~np.isnan(rows[CELL_ROWS:, 4])]
                counts = np.transpose(np.unique(rows[CELL_ROWS:, 0].astype(int), return_counts=True)).tolist()
                sums = np.square(forces).sum(), forces.size
                frames.append([(number, frame), labels, part, _key(rows), sums, counts])
        target.write(json.dumps([frames, skipped]).encode() + target.tell().to_bytes(8, "little"))


def _key(rows: np.ndarray) -> int:
    """The same in any order of the atoms, and when a program has saved the frame again with other decimals."""
    rounded = np.floor(rows[:, :4] * 1e4 + 0.3137).astype("<i8")  # no short decimal lies on an edge
    return key_of(rounded[np.lexsort(rounded.T)])


def read_xyz(path: Path, reading: Reading) -> dict[str, XyzSource]:
    groups = {UNSPLIT: [path]}
    if path.is_dir():
        groups = reading.naming.group(path, reading.kept(path, is_xyz, "not XYZ files"), reading.notes)
    wanted = _choose(next(iter(groups.values()))[0], reading)
    if "test" in groups and len(groups) > 1:
        held = _values(parse(*next(frame_lines(groups["test"][0]))))[0]
        if not any(key.lower() in held for key in wanted.labels):
            reading.notes.append(f"Ignored {some(groups.pop('test'))}, which has no labels.")
    return {split: XyzSource(files, wanted, reading) for split, files in groups.items()}


def _choose(path: Path, reading: Reading) -> Wanted:
    """The keys that --label-column names, else the run's, else the energy of the first frame of several atoms."""
    given, usual = reading.options.label_column, reading.settled.get("keys", ())
    if usual and reading.binding and (not given or given.lower() == ",".join(usual).lower()):
        return Wanted(usual, reading.settled["forces"])
    where, lines = max(islice(frame_lines(path), 120), key=lambda frame: len(frame[1]) > 3)
    values, columns = _values(parse(where, lines))
    numeric = [key for key, (_, value) in values.items() if isinstance(value, Real) and not isinstance(value, bool)]
    found = ["energy"] if "energy" in values else [key for key in numeric if _ENERGY.fullmatch(key)] or numeric
    usual = usual if all(key.lower() in values for key in usual) else ()
    labels = tuple(key.strip() for key in given.split(",")) if given else usual
    if not labels and len(found) != 1:
        held = f"the keys {some([name for name, _ in values.values()], 12)}" if values else "no key=value"
        raise ValueError(f"{where}: its comment line has {held}; name the target with --label-column")
    labels = labels or (values[found[0]][0],)
    forces = [key for key in columns if "force" in key]
    energy = _ENERGY.fullmatch(labels[0].lower()) if len(labels) == 1 else None
    affixes = {*re.findall(r"[a-z0-9]+", " ".join(energy.groups()))} if energy else set()
    matching = [key for key in forces if {*re.findall(r"[a-z0-9]+", key)} - {"force", "forces"} == affixes]
    # A lone column of forces belongs to a lone energy, whatever their names.
    lone = len(forces) == 1 and sum(bool(_ENERGY.fullmatch(key)) for key in numeric) == 1
    chosen = next(iter(matching or forces * (lone or affixes <= {"free", "total"})), None) if energy else None
    notes = reading.notes
    notes.append(f"Reading {some(labels, 10)}{f' and the column {chosen}' * bool(chosen)} from {path}.")
    if forces and not chosen:
        notes.append(f"Ignored the column {some(forces)}, which by its name is not the gradient of {some(labels)}.")
    if len(lines[2].split()) > 4 and "properties=" not in lines[1].lower():
        notes.append(f"Ignored the columns after x, y and z in {path}: no Properties=… in its comments names them.")
    return Wanted(labels, None if reading.binding and not reading.settled["forces"] else chosen)


def _values(atoms: Any) -> tuple[dict[str, tuple[str, Any]], dict[str, np.ndarray]]:
    """The comment line's keys and values, and the columns of vectors, both by their names in lower case."""
    held = atoms.info | getattr(atoms.calc, "results", {})
    columns = {key.lower(): x for key, x in (atoms.arrays | held).items() if np.shape(x) == (len(atoms), 3)}
    return {key.lower(): (key, value) for key, value in held.items() if key.lower() not in columns}, columns


def _read(where: str, lines: list[str], wanted: Wanted) -> tuple[np.ndarray, list[str], str]:
    """A frame's array, its labels, and any word for its split."""
    values, columns = _values(atoms := parse(where, lines))
    labels = []
    for key in wanted.labels:
        if key.lower() not in values:
            held = some([name for name, _ in values.values()], 12) or "none"
            raise ValueError(f"{where}: its comment line has no key {key!r}; it has {held}")
        if np.size(value := values[key.lower()][1]) != 1 or not spelling(str(value)):
            raise ValueError(f"{where}: {key} is {' '.join(str(value).split())[:40]}, expected one number or word")
        labels.append(spelling(str(np.ravel(value)[0])))
    part = next((str(value) for key, value in values.values() if is_split_key(key) and key not in wanted.labels), "")
    return frame_array(where, atoms, columns.get(wanted.forces or "")), labels, part


XYZ = Reader(lambda found: 4.5 * found.count(is_xyz), read_xyz, ("label_column",))
