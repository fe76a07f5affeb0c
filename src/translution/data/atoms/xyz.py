"""XYZ and extended XYZ files, plain or gzipped, as labelled frames."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from translution.checks import some
from translution.data.atoms.core import ELEMENTS, lower_to_distances
from translution.data.atoms.frames import CELL_ROWS, COLUMNS, Frame, frame_array, frame_lines, parse
from translution.data.atoms.quantities import Held, Wanted, belonging, is_named, is_state, volume_of
from translution.data.cache import cached, file_digest
from translution.data.cut import key_of
from translution.data.files import Reader, Reading
from translution.data.labelled import Source
from translution.data.mapped import MappedArray
from translution.data.naming import UNSPLIT, is_split_key
from translution.tasks.labels import Labels, spelling

_XYZ = re.compile(r"\.(ext)?xyz(\.gz)?$", re.IGNORECASE)
_MOST_FORMS = 200  # of comment lines with different keys, that are looked at to choose among them


def is_xyz(name: str) -> bool:
    return bool(_XYZ.search(name))


class XyzSource(Source):
    """The frames of some files, parsed once into the cache."""

    def __init__(self, files: Sequence[Path], wanted: Wanted, reading: Reading) -> None:
        self.files, self.wanted, skip_bad = files, wanted, bool(reading.get("skip_bad"))
        key = hashlib.sha256(repr(("measured frames", tuple(wanted), skip_bad, [*map(file_digest, files)])).encode())
        with (path := cached(key.hexdigest(), lambda target: self._write(target, skip_bad))).open("rb") as file:
            file.seek(-8, os.SEEK_END)
            file.seek(size := int.from_bytes(file.read(), "little"))
            frames, skipped, distances = json.loads(file.read()[:-8])
        if skipped:
            reading.notes.append(f"Skipped {len(skipped):,} frames of {some(files, 1)}: {some(skipped)}.")
        if not frames:
            raise ValueError(f"{some(files, 1)} has no usable frame")
        places, cells, self.parts, self.stresses, self._volumes, self.states, keys, force_sums, held = zip(
            *frames, strict=True
        )
        self.known = np.array([*map(bool, cells)])  # a frame may have forces alone
        filler = next(filter(None, cells), ["0"])
        self.labels = Labels.of_cells(some(files, 1), [own or filler for own in cells], wanted.labels)
        if not self.known.all():
            first = f"frame {places[int(self.known.argmin())][1]} of {files[places[int(self.known.argmin())][0]]}"
            reading.notes.append(
                f"{(~self.known).sum():,} frames have no {wanted.labels[0]}, such as {first}: only their forces or "
                "stress count."
            )
        self.elements = np.array(sorted({number for counts in held for number, _ in counts}))
        self.counts = np.array([[dict(counts).get(z, 0) for z in self.elements.tolist()] for counts in held], np.int32)
        self.shortest = np.array(distances)  # between every two atomic numbers
        self.force_sums = np.array(force_sums)  # of squares, and of components
        self._array = MappedArray(path, 0, (size // 8 // COLUMNS, COLUMNS), np.dtype("<f8"))
        self._starts = np.cumsum([0, *self.counts.sum(1) + CELL_ROWS])
        self._places, self._keys = np.array(places), np.array(keys, np.uint64)

    def read(self, index: int) -> Frame:
        rows = self._array.rows(int(self._starts[index]), int(self._starts[index + 1]))
        return Frame(rows, self._volumes[index], self.states[index])

    def where(self, index: int) -> str:
        file, frame = self._places[index]
        return f"{self.files[file]}, frame {frame}"

    def keys(self) -> np.ndarray:
        return self._keys

    def digest(self) -> bytes:
        more = repr((self.stresses, self.known.tolist())) if self.wanted.stress or not self.known.all() else ""
        return hashlib.sha256(self._array.digest() + self.labels.digest() + more.encode()).hexdigest()[:16].encode()

    def _write(self, target: BinaryIO, skip_bad: bool) -> None:
        """The frames' arrays, then an index as JSON, then where that begins."""
        frames, skipped, shortest = [], [], np.full((ELEMENTS, ELEMENTS), np.inf)
        for number, path in enumerate(self.files):
            for frame, (where, lines) in enumerate(frame_lines(path), 1):
                try:
                    rows, *about, state = _read(where, lines, self.wanted)
                except ValueError as error:
                    if not skip_bad:
                        raise
                    skipped.append(str(error).removeprefix(f"{path}, "))
                    continue
                lower_to_distances(shortest, rows)
                target.write(rows.astype("<f8").tobytes())
                forces = rows[CELL_ROWS:, 4:][~np.isnan(rows[CELL_ROWS:, 4])]
                counts = np.transpose(np.unique(rows[CELL_ROWS:, 0].astype(int), return_counts=True)).tolist()
                sums = np.square(forces).sum(), forces.size
                frames.append([(number, frame), *about, state, _key(rows), sums, counts])
        target.write(json.dumps([frames, skipped, shortest.tolist()]).encode() + target.tell().to_bytes(8, "little"))


def _key(rows: np.ndarray) -> int:
    """The same in any order of the atoms, and when a program has saved the frame again with other decimals."""
    rounded = np.floor(rows[:, :4] * 1e4 + 0.3137).astype("<i8")  # no short decimal lies on an edge
    return key_of(rounded[np.lexsort(rounded.T)])


def read_xyz(path: Path, reading: Reading) -> dict[str, XyzSource]:
    groups = {UNSPLIT: [path]}
    if path.is_dir():
        groups = reading.naming.group(path, reading.kept(path, is_xyz, "not XYZ files"), reading.notes)
    wanted = _choose(next(iter(groups.values())), reading)
    tested = _forms(groups["test"]) if "test" in groups and len(groups) > 1 else []
    if tested and all(held.energy(key) is None for held in tested for key in wanted.labels):
        reading.notes.append(f"Ignored {some(groups.pop('test'))}, which has no labels.")
    return {split: XyzSource(files, wanted, reading) for split, files in groups.items()}


def _forms(files: Sequence[Path]) -> list[Held]:
    """The first frame with each set of keys and columns. One that cannot be read is left for later, to be named."""
    forms: dict[object, Held] = {}
    for where, lines in (frame for path in files for frame in frame_lines(path)):
        form = *re.findall(r"(\w+)(?:\s*=|:\w:3)", lines[1]), len(lines) > 3
        if form not in forms and len(forms) < _MOST_FORMS:
            with suppress(ValueError):
                forms[form] = Held(where, parse(where, lines))
    where, lines = next(frame_lines(files[0]))
    return sorted(forms.values(), key=lambda held: len(held.atoms) == 1) or [Held(where, parse(where, lines))]


def _choose(files: Sequence[Path], reading: Reading) -> Wanted:
    """The keys that --label-column names, else the run's, else the energy; and its forces and stress, in any frame."""
    given, usual, settled = reading.options.label_column, reading.settled.get("keys", ()), reading.settled
    if usual and reading.binding and (not given or given.lower() == ",".join(usual).lower()):
        return Wanted(usual, settled.get("forces"), settled.get("stress"))
    forms, notes = _forms(files), reading.notes
    first = next((held for held in forms if any(is_named("energy", key) for key in held.numbers)), forms[0])
    energies = [key for key in first.numbers if is_named("energy", key)]
    plain = belonging("energy", energies, "energy", lone=False)
    found = [plain] if plain else energies or [key for key in first.numbers if not is_state(key)]
    usual = usual if all(key.lower() in first.values for key in usual) else ()
    labels = tuple(key.strip() for key in given.split(",")) if given else usual
    if not labels and len(found) != 1:
        listed = f"the keys {first.listed()}" if first.values else "no key=value"
        raise ValueError(f"{first.where}: its comment line has {listed}; name the target with --label-column")
    labels, chosen = labels or (first.names[found[0]],), {}
    for quantity, keys in (
        ("forces", {key for held in forms for key in held.columns if is_named("forces", key)}),
        ("stress", {key for held in forms for key in held.tensors if volume_of(held.atoms)}),
    ):
        energy = len(labels) == 1 and is_named("energy", labels[0])
        chosen[quantity] = belonging(quantity, sorted(keys), labels[0], lone=len(energies) == 1) if energy else None
        if keys and not chosen[quantity]:
            notes.append(f"Ignored {some(sorted(keys))}, which by its name is no derivative of {some(labels)}.")
        elif reading.binding and not settled.get(quantity):
            chosen[quantity] = None
    if reading.options.stress_weight == 0:
        chosen["stress"] = None
    notes.append(f"Reading {some([*labels, *filter(None, chosen.values())], 10)} from {files[0]}.")
    lines = next(frame_lines(files[0]))[1]
    if len(lines[2].split()) > 4 and "properties=" not in lines[1].lower():
        notes.append(f"Ignored the columns after x, y and z in {files[0]}: no Properties=… in its comments names them.")
    return Wanted(labels, **chosen)


def _read(where: str, lines: list[str], wanted: Wanted) -> tuple[Any, ...]:
    """A frame's array, its labels, any word for its split, its stress, its volume and its state."""
    held, labels = Held(where, atoms := parse(where, lines)), []
    forces, stress = held.forces(wanted.forces), held.stress(wanted.stress)
    for key in wanted.labels:
        if (value := held.energy(key)) is None:
            if forces is not None or stress is not None:
                break
            raise ValueError(f"{where}: its comment line has no key {key!r}; it has {held.listed() or 'none'}")
        if np.size(value) != 1 or not spelling(str(value)):
            raise ValueError(f"{where}: {key} is {' '.join(str(value).split())[:40]}, expected one number or word")
        labels.append(spelling(str(np.ravel(value)[0])))
    targets = [key.lower() for key in wanted.labels]
    part = next((str(value) for key, value in held.values.items() if is_split_key(key) and key not in targets), "")
    return frame_array(where, atoms, forces), labels, part, stress, volume_of(atoms), held.state()


XYZ = Reader(lambda found: 4.5 * found.count(is_xyz), read_xyz, ("label_column",))
