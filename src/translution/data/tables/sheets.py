"""One table file as rows of an input, which is a text or an image's name, and its labels."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from translution.checks import some
from translution.data.decoding import inner_ending
from translution.data.files import Reading, ending
from translution.data.images.finder import PictureFinder
from translution.data.naming import split_of
from translution.data.options import Schema
from translution.data.tables.columns import Columns
from translution.data.tables.delimited import DELIMITED_ENDINGS, Row, read_rows
from translution.data.tables.header import (
    INPUT_NAMES,
    find_header,
    is_set_apart,
    lacks_row_names,
    name_of,
    unnamed_header,
)
from translution.data.tables.records import JSON_ENDINGS, PARQUET_ENDINGS, read_json, read_parquet
from translution.data.tables.splits import split_column
from translution.data.tables.usual import choose_columns
from translution.tasks.labels import label_key, spelling
from translution.tasks.numbers import is_number, sole_decimal_mark

SUMMARY = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
_MAX_TITLES = 3  # above rows that have no header


@dataclass(frozen=True)
class Sheet:
    path: Path
    rows: list[Row]  # each has its input, and then its labels
    label_names: list[str]
    schema: Schema
    splits: list[str | None]  # of each row, if a column names them


def is_table(name: str, *, any_json: bool = False) -> bool:
    """Folders of data hold other JSON too, so there its name must say a split."""
    if (found := inner_ending(name)) == ".json" and not any_json:
        return split_of(Path(name).name.partition(".")[0], alone=True) is not None
    return found in (*DELIMITED_ENDINGS, *JSON_ENDINGS, *PARQUET_ENDINGS)


def class_keys(reading: Reading) -> set[str]:
    return {*map(label_key, getattr(reading.settled.get("task"), "classes", ()))}


def read_unlabelled(path: Path, reading: Reading, *, pictures: bool) -> list[tuple[int, str]]:
    """Each row's line and input, for `predict`."""
    finder, usual = PictureFinder(path.parent, searches=pictures), reading.settled.get("table", Schema())
    sheet = read_sheet(path, reading, finder, usual, class_keys(reading), labelled=False)
    if pictures and not sheet.schema.image_column:
        raise ValueError(f"no column of {path} names image files; if one does, give its --image-column")
    if sheet.schema.image_column and not pictures:
        raise ValueError(f"{path} names image files, but the run reads texts; if they are texts, give --text-column")
    return [(line, cell) for line, (cell,) in sheet.rows]


def read_columns(path: Path, reading: Reading, wanted: Sequence[str]) -> list[tuple[list[str], str | None]]:
    """Each row's cells in the columns of these names or numbers, as they stand; and any split that a column names."""
    options = replace(reading.options, text_column=wanted[0], label_column=",".join(wanted[1:]) or None)
    with _memory_for(path):
        _, names, body, _ = _header_and_body(path, replace(reading, options=options), Schema(), len(wanted) > 1)
    cells = dict(enumerate(zip(*(row.cells for row in body), strict=True)))
    known = {str(place + 1): place for place in cells} | {
        name: place for place, name in enumerate(names) if not name.isdecimal()
    }
    for name in (name for name in wanted if name_of(name) not in known):
        choices = f"one of {some([*map(repr, names)], 10)}, or " * bool(names)
        raise ValueError(f"{path} has no column {name!r}; expected {choices}a number from 1 to {len(cells)}")
    places = [known[name_of(name)] for name in wanted]
    split = split_column(names, cells, reading.naming, places)
    splits = [split.splits.get(row.cells[split.column]) if split else None for row in body]
    return [([row.cells[place].strip() for place in places], own) for row, own in zip(body, splits, strict=True)]


def read_sheet(
    path: Path, reading: Reading, finder: PictureFinder, usual: Schema, known: Collection[str], *, labelled: bool = True
) -> Sheet:
    """`usual` is how the training table was read, and `known` are the keys of its classes."""
    options = reading.options
    with _memory_for(path):
        titles, names, body, separator = _header_and_body(path, reading, usual, labelled)
        columns = Columns(path, body, names, known, labelled, reading.naming)
        source, labels, pictures = choose_columns(columns, reading, usual, finder.has_most)
        headless = (options.header or usual.header) == "no" or (pictures and ending(body[0].cells[source]))
        top = None if names or headless or not labels else unnamed_header(path, body, labels[0], known, sure=labelled)
        if top is not None:
            titles, names, body = [*titles, *body[:top]], [*map(name_of, body[top].cells)], body[top + 1 :]
        if titles and not names:
            titles, body = _without_header(path, titles, body, reading, usual, labelled)
        passed = _furniture(body, source, labels, known)
        body, labels = [row for row in body if row not in passed], labels if labelled else []
        rows = [Row(row.line, [row.cells[source], *(spelling(row.cells[label]) for label in labels)]) for row in body]
    if lines := [row.line for row in (*titles, *passed)]:
        reading.notes.append(f"Passed over a title, units or totals in {path}: line {some(lines)}.")
    numbers, used = (
        ",".join(str(label + 1) for label in labels),
        (source, *labels, columns.split and columns.split.column),
    )
    found = f"the {'images' if pictures else 'text'} from column {source + 1}"
    found += f" and the label from column {numbers}" * labelled
    others = some([columns.title(c) for c, cell in enumerate(body[0].cells) if cell and c not in used])
    reading.notes.append(
        f"Reading {found} of {path}, from line {body[0].line}{others and ', and not column '}{others}."
    )
    if pictures:
        for row, name in zip(rows, finder.find(path, [row.cells[0] for row in rows]), strict=True):
            row.cells[0] = name
    mark = sole_decimal_mark({cell for row in rows for cell in row.cells[1:]}) or options.decimal
    schema = Schema(
        separator=separator,
        header="yes" if names else "no",
        text_column=None if pictures else str(source + 1),
        image_column=str(source + 1) if pictures else None,
        label_column=numbers,
        decimal=mark or (usual.decimal if separator else "point"),
        encoding=options.encoding or usual.encoding,
        names=tuple(names or [""] * len(body[0].cells)),
        ending=inner_ending(path),
    )
    splits = [columns.split.splits.get(row.cells[columns.split.column]) for row in body] if columns.split else []
    return Sheet(path, rows, [schema.names[label] or str(label + 1) for label in labels], schema, splits)


@contextmanager
def _memory_for(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        size = f"{os.path.getsize(path):,} bytes"
        raise MemoryError(f"not enough memory to read {path}: a table is held whole, and it has {size}") from error


def _header_and_body(
    path: Path, reading: Reading, usual: Schema, labelled: bool
) -> tuple[list[Row], list[str], list[Row], str | None]:
    """The title lines, the columns' names if they are usual or asked for, the other rows, and the separator."""
    options = reading.options
    if inner_ending(path) in (*JSON_ENDINGS, *PARQUET_ENDINGS):
        keys, rows = read_json(path, reading) if inner_ending(path) in JSON_ENDINGS else read_parquet(path)
        return [], [*map(name_of, keys)], [row for row in rows if any(row.cells) or not labelled] or rows, None
    titles, rows, separator = read_rows(path, reading, options.separator, usual, labelled=labelled)
    top = find_header(path, rows, options, usual, labelled)
    alone = name_of(" ".join(titles[-1].cells)) in (*INPUT_NAMES, *usual.names) if titles else False
    if top is None and alone and not (labelled or options.separator):  # one column, with commas in its texts
        titles, rows, separator = read_rows(path, reading, "none", usual, labelled=False)
        top = find_header(path, rows, options, usual, labelled)
    header = rows[top or 0]
    body = [row for row in rows[(top or 0) + 1 :] if row.cells != header.cells or len(row.cells) == 1]  # files joined
    if options.header != "no" and body and lacks_row_names(header, body, named=top is not None):
        return titles, ["", *map(name_of, header.cells[:-1])], body, separator
    if top is None:
        return titles, [], rows, separator
    if not body:
        raise ValueError(f"{path} has a header but no rows")
    return [*titles, *rows[:top]], [*map(name_of, header.cells)], body, separator


def _without_header(
    path: Path, titles: list[Row], body: list[Row], reading: Reading, usual: Schema, labelled: bool
) -> tuple[list[Row], list[Row]]:
    """The titles and the rows. With no header below them, lines that seem titles are rows unless they are set apart."""
    spaced = len(body) > 2 and all(below.line > row.line + 1 for row, below in pairwise(body))
    apart = is_set_apart(titles, body[0]) and (not spaced or titles[0].cells[0].startswith("# "))
    if not labelled and not apart:
        raise ValueError(
            f"{path}, line {titles[0].line}: this could be a title or a row; put an empty line below a title, or give "
            "--header no"
        )
    if (usual.bare_titles and reading.binding) or not labelled or (apart and len(titles) <= _MAX_TITLES):
        return titles, body
    width = len(body[0].cells)
    for row in (row for row in titles if any(row.cells[width:])):
        raise ValueError(
            f"{path}, line {row.line}: {len(row.cells)} cells, where most rows have {width}; put a text that holds the "
            "separator in double quotes, or an empty line below a title"
        )
    return [], [*(Row(row.line, [*row.cells, *[""] * width][:width]) for row in titles), *body]


def _furniture(body: Sequence[Row], source: int, labels: Sequence[int], known: Collection[str]) -> list[Row]:
    """A first row of units, and a last row of totals: one with no input, or with no label of its own."""
    if len(body) < 3:
        return []
    first, last = body[0].cells, body[-1].cells
    marks = [(column, cell) for column, cell in enumerate(first) if cell]
    units = marks and not first[source] and all(len(cell) < 13 and not re.search(r"\d", cell) for _, cell in marks)
    units = units and all(is_number(body[1].cells[column]) for column, _ in marks)
    others = [label_key(row.cells[labels[0]]) for row in body[:-1]] if labels else []
    lone = labels and 2 * len({*others}) <= len(others) and label_key(last[labels[0]]) not in {*others, *known}
    bare = not last[source] or any(body[-2].cells[label] and not last[label] for label in labels)
    totals = SUMMARY.fullmatch(next(filter(None, last), "")) and (lone or bare)
    return [body[0]] * bool(units) + [body[-1]] * bool(totals)
