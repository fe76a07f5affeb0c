"""Cuts an XYZ file into frames, so that an error can name one. ASE reads each."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from translution.checks import some
from translution.data.atoms.quantities import RAW, Held, volume_of
from translution.extras import require
from translution.tasks.numbers import is_number

MAX_ATOMS = 10**7  # in one frame
CELL_ROWS, COLUMNS = 3, 7  # a frame's array: its lattice vectors, then each atom's number, position and force

# ASE knows its own keys and columns in one letter case. `lattice=fcc` and `properties=energy` are not those.
_OWN = re.compile(r"""(?i)\b(?:(lattice)(?=\s*=\s*["'\[{]+[\s\d.+-])|(properties)(?=\s*=\W*\w+:)|(pbc)(?=\s*=))""")
_TENSOR = re.compile(r"(?i)\b(stress|virial)(?=\s*=)")
_COLUMN = re.compile(r"(?i)(\w+):([sril]):(?=\d)")


class Frame(NamedTuple):
    rows: np.ndarray  # as `frame_array` gives them
    volume: float
    state: dict[str, float]

    @classmethod
    def of(cls, name: str, atoms: Any) -> "Frame":
        return cls(frame_array(name, atoms), volume_of(atoms), Held(name, atoms).state())


def symbols(numbers: Any) -> str:
    return some([require("ase.data", "atoms").chemical_symbols[int(number)] for number in numbers], 20)


def frame_array(name: str, atoms: Any, forces: Any = None) -> np.ndarray:
    """An ASE `Atoms` as one array. Vectors that are not periodic are zero, and missing forces are NaN."""
    rows = np.zeros((CELL_ROWS + len(atoms), COLUMNS))
    rows[:CELL_ROWS, 1:4] = atoms.cell.array * atoms.pbc[:, None]
    rows[CELL_ROWS:, 0], rows[CELL_ROWS:, 1:4] = atoms.numbers, atoms.positions
    rows[CELL_ROWS:, 4:] = np.nan if forces is None else forces
    if not len(atoms):
        raise ValueError(f"{name} has no atoms")
    if not (finite := np.isfinite(rows[:, : 4 if forces is None else COLUMNS]).all(1)).all():
        atom = int(finite.argmin()) - CELL_ROWS
        raise ValueError(f"{name}: {f'atom {atom + 1}' if atom >= 0 else 'the lattice'} holds NaN or infinity")
    if atoms.pbc.any() and np.linalg.matrix_rank(rows[:CELL_ROWS, 1:4]) < atoms.pbc.sum():
        raise ValueError(f"{name}: it is periodic, but lacks independent Lattice vectors")
    return rows


def read_frames(path: Path) -> Iterator[tuple[str, Frame]]:
    """Each frame with its name for messages, and without labels."""
    return ((where, Frame.of(where, parse(where, lines))) for where, lines in frame_lines(path))


def frame_lines(path: Path) -> Iterator[tuple[str, list[str]]]:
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


def parse(where: str, lines: list[str]) -> Any:
    comment = _OWN.sub(lambda key: ("Lattice", "Properties", "pbc")[(key.lastindex or 1) - 1], lines[1].strip())
    comment = _COLUMN.sub(lambda name: f"{'Z' if name[1] in 'zZ' else name[1].lower()}:{name[2].upper()}:", comment)
    comment = _TENSOR.sub(rf"\1{RAW}", comment)
    comment = comment if "=" in comment else f"comment={comment}" * is_number(comment)
    atoms, names = lines[2:], require("ase.data", "atoms").chemical_symbols
    columns = re.search(r"Properties\s*=\W*(\S+)", comment)
    held = {*columns[1].split(":")} if columns else {"species", "pos"}
    if not ({"pos", "positions"} & held and {"species", "Z", "numbers"} & held):  # which ASE would read as zeros
        raise ValueError(f"{where}: its Properties lack species:S:1 or pos:R:3; give its columns those names")
    if not columns or columns[1].startswith("species"):  # which may be atomic numbers
        atoms = [re.sub(r"^\s*(\d\d?|10\d|11[0-8])(?=\s)", lambda z: names[int(z[0])], line) for line in atoms]
    try:
        return next(
            require("ase.io.extxyz", "atoms").read_xyz(io.StringIO(f"{len(atoms)}\n{comment}\n{''.join(atoms)}"), 0)
        )
    except KeyError as error:
        raise ValueError(f"{where}: {error} is not an element") from error
    except Exception as error:  # ASE raises many types
        raise ValueError(f"{where}: not extended XYZ ({' '.join(str(error).split())})") from error
