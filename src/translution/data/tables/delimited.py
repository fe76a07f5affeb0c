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

from translution.data.decoding import pieces
from translution.data.files import Reading
from translution.data.options import SEPARATORS, Schema

DELIMITED_ENDINGS = (".csv", ".tsv", ".tab")
MAX_TABLE_BYTES = 2**31

_SAMPLED_ROWS = 500
_MARKS = SEPARATORS | {"none": "\0"}  # which no text holds
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)
_R_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # as write.table writes it by default


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_lines(path: Path, reading: Reading) -> list[str]:
    text = io.StringIO()
    for piece in pieces(path, reading):
        if max(path.stat().st_size if not text.tell() else 0, text.tell() + text.write(piece)) > MAX_TABLE_BYTES:
            raise ValueError(f"{path} is past the limit of {MAX_TABLE_BYTES:,} bytes for a table; split it")
    text.seek(0)
    lines = text.readlines()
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
def read_rows(
    path: Path, reading: Reading, separator: str | None, usual: Schema, *, labelled: bool
) -> tuple[list[Row], list[Row], str]:
    """Any title lines; the rows below them, all of one width, which without `labelled` may be 1; and the separator."""
    lines = read_lines(path, reading)
    if hint := _EXCEL_HINT.fullmatch(lines[0]):
        separator, lines[0] = separator or hint[1], "\n"
    separator = separator or (" " if _R_HEADER.fullmatch(lines[0]) else _find_separator(path, lines, usual, labelled))
    rows = every = _parse(path, lines, mark := _MARKS.get(separator, separator))
    width = _usual_width(rows)[0]
    if width > 1 and (labelled or (reading.options.header != "no" and any(_filled(row) > 1 for row in rows))):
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
    return every[: len(every) - len(rows)], rows, {mark: name for name, mark in _MARKS.items()}.get(mark, mark)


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
            if any(cells := [cell.strip() for cell in cells]) or (mark == "\0" and lines[line - 1].strip() == '""'):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: a double quote is not closed, or text follows it ({error})") from error


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """The most common number of cells above one, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(counts.items(), key=lambda item: (item[1], -item[0]), default=(1, 0))


def _parse(path: Path, lines: Sequence[str], mark: str) -> list[Row]:
    """Many TSV files quote nothing, so that a quotation mark in them is text. Such a file has one row a line."""
    fault, rows = None, []
    try:
        rows = list(_rows(lines, mark, strict=True))
    except csv.Error as error:
        fault = error
    if fault and lines[0].startswith('"'):  # R quotes every text, and writes \" inside one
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


def _find_separator(path: Path, lines: Sequence[str], usual: Schema, labelled: bool) -> str:
    """The run's, if it gives the run's columns. Else the one that gives the most rows one width and few values."""
    scores, own = {}, usual.input_name or "text"
    for name in dict.fromkeys([usual.separator or "tab", *SEPARATORS]):
        mark = _MARKS.get(name, name)
        samples = [list(islice(_rows(lines, mark, quoted=quoted), _SAMPLED_ROWS)) for quoted in (True, False)]
        rows = samples[0] if mark != "\t" else max(samples, key=lambda rows: _usual_width(rows)[1])
        if not labelled and rows and len(rows[0].cells) > 1 and own in {cell.casefold() for cell in rows[0].cells}:
            return name  # that of a header, however ragged the rows are
        width, count = _usual_width(rows)
        body = list(dropwhile(lambda row: len(row.cells) == 1, rows))
        if count and (labelled or (count >= 0.9 * len(body) and 2 * count >= len(rows))):
            if name == usual.separator and usual.names and width == len(usual.names) and count >= 0.9 * len(rows):
                return name
            columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
            scores[name] = count / len(rows), -min(len(set(column)) for column in columns if any(column))
    best = [name for name, score in scores.items() if score == max(scores.values())]
    best = [name for name in (usual.separator, "tab") if name in best][:1] or best
    if len(best) > 1:
        raise ValueError(f"{path} could be separated by {' or '.join(best)}; say which with --separator")
    return best[0] if best else "none"
