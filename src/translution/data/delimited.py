"""The rows of a CSV or TSV file, whichever separator and quoting it was saved with."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from translution.data.corpus import pieces
from translution.data.options import SEPARATORS

DELIMITED_ENDINGS = frozenset({".csv", ".tsv", ".tab"})
MAX_TABLE_BYTES = 2**31

_SAMPLED_ROWS = 500
_NO_MARK = "\0"  # which no text holds
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)
_R_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # as write.table writes it by default


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_TABLE_BYTES:,} bytes for a file of texts; split it")
    lines = io.StringIO("".join(pieces(path))).readlines()
    if len(lines) > 2 and lines[0].startswith("```") and lines[-1].strip() == "```":  # as pasted from Markdown
        lines[0] = lines[-1] = "\n"
    return lines


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module has one limit for the whole process."""
    before = csv.field_size_limit(MAX_TABLE_BYTES - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@_long_cells()
def read_rows(path: Path, separator: str | None, version: int, *, labelled: bool) -> tuple[list[Row], list[Row]]:
    """Any title lines, and the rows below them: none empty, and all of one width. Without `labelled` that may be 1."""
    lines = read_lines(path)
    mark = None if separator is None else (SEPARATORS | {"none": _NO_MARK}).get(separator, separator)
    if hint := _EXCEL_HINT.fullmatch(lines[0]):
        mark, lines[0] = mark or hint[1], "\n"
    mark = mark or (" " if _R_HEADER.fullmatch(lines[0]) else _find_separator(path, lines, labelled))
    rows = every = _parse(path, lines, mark, version)
    width = _usual_width(rows)[0]
    if width > 1 and (labelled or any(_filled(row) > 1 for row in rows)):
        used = {column for row in rows for column, cell in enumerate(row.cells[:width]) if cell}
        rows = list(dropwhile(lambda row: _is_title(row, used) or any(row.cells[width:]), rows))
    if not rows or (labelled and width < 2):
        raise ValueError(f"{path} has no rows with both a text and a label; if it has, give its --separator")
    for row in rows:
        if any(row.cells[width:]):
            raise ValueError(
                f"{path}, line {row.line}: {len(row.cells)} cells, where most rows have {width}; put a text that holds "
                f"{mark!r} in double quotes, or give the right --separator"
            )
        row.cells[:] = [*row.cells, *[""] * width][:width]
    return every[: len(every) - len(rows)], rows


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _is_title(row: Row, used: set[int]) -> bool:
    """Whether a row fills one cell, or under half of the columns in use and not the last of them."""
    return _filled(row) < 2 or (_filled(row) < len(used) / 2 and not any(row.cells[max(used) :]))


def _rows(lines: Sequence[str], mark: str, *, quoted: bool = True, **dialect: Any) -> Iterator[Row]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, line = csv.reader(lines, delimiter=mark, quoting=quoting, skipinitialspace=True, **dialect), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: a double quote is not closed, or text follows it ({error})") from error


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """The most common number of cells above one, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(counts.items(), key=lambda item: (item[1], -item[0]), default=(1, 0))


def _parse(path: Path, lines: Sequence[str], mark: str, version: int) -> list[Row]:
    """Many TSV files quote nothing, so that a quotation mark in them is text. Such a file has one row a line."""
    fault, rows = None, []
    try:
        rows = list(_rows(lines, mark, strict=True))
    except csv.Error as error:
        fault = error
    if fault and version > 1 and lines[0].startswith('"'):  # R quotes every text, and writes \" inside one
        with suppress(csv.Error):
            return list(_rows(lines, mark, strict=True, escapechar="\\"))
    if fault or (mark == "\t" and any("\n" in cell for row in rows for cell in row.cells)):
        bare = list(_rows(lines, mark, quoted=False))
        width, count = _usual_width(bare)
        body = list(dropwhile(lambda row: len(row.cells) < width, bare))
        if (fault or count > _usual_width(rows)[1]) and all(len(row.cells) == width for row in body):
            return bare
    if fault:
        raise ValueError(f"{path}, {fault}; mend it, or give the right --separator")
    return rows


def _find_separator(path: Path, lines: Sequence[str], labelled: bool) -> str:
    """The one that gives the most rows the same width and, among those, a column with the fewest values."""
    scores = {}
    for name, mark in SEPARATORS.items():
        samples = [list(islice(_rows(lines, mark, quoted=quoted), _SAMPLED_ROWS)) for quoted in (True, False)]
        rows = samples[0] if mark != "\t" else max(samples, key=lambda rows: _usual_width(rows)[1])
        width, count = _usual_width(rows)
        body = list(dropwhile(lambda row: len(row.cells) == 1, rows))
        if count and (labelled or (count >= 0.9 * len(body) and 2 * count >= len(rows))):
            columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
            scores[name] = count / len(rows), -min(len(set(column)) for column in columns if any(column))
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and "tab" not in best:
        raise ValueError(f"{path} could be separated by {' or '.join(best)}; say which with --separator")
    return SEPARATORS[best[0]] if best else _NO_MARK
