"""Which of a table's rows is its header."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path

from translution.data.options import Schema, TableOptions
from translution.data.tables.delimited import Row
from translution.tasks.choose import QUANTITIES, WITHHELD
from translution.tasks.labels import label_key
from translution.tasks.numbers import is_number

# The first of each wins if a header has several.
NAMES = {
    "text": ("text", "sentence", "review", "content", "comment", "message", "tweet", "body", "phrase", "document"),
    "label": ("label", "class", "category", "sentiment", "target", "intent", "polarity", "topic", "y"),
    "id": ("id", "idx", "index", "unnamed: 0"),
}
_FILE_NAMES = ("file", "filename", "file name", "path", "image")
INPUT_NAMES = (*NAMES["text"], *(f"{name}s" for name in NAMES["text"]), *_FILE_NAMES)

_TOP_ROWS = 10  # that may be titles and a header


def name_of(cell: str) -> str:
    return " ".join(cell.casefold().replace("_", " ").split())


def is_set_apart(titles: Sequence[Row], below: Row) -> bool:
    """Whether lines are plainly no rows: comments, or a few with an empty line below them."""
    return all(row.cells[0].startswith("# ") for row in titles) or below.line > titles[-1].line + 1


def find_header(path: Path, rows: Sequence[Row], options: TableOptions, usual: Schema, labelled: bool) -> int | None:
    """The row that names the columns, where its names, the flag or the run's own header show it."""
    told = options.header or (usual.header if labelled and not usual.names else None)
    if told == "no":
        return None
    given = [name for own in (options, usual) for name in (own.text_column, own.image_column, own.label_column) if name]
    names = {name_of(part) for name in given for part in (name, *name.split(",")) if not part.isdecimal()}
    tops = [tuple(map(name_of, row.cells)) for row in rows[:_TOP_ROWS]]
    if len(tops[0]) == 1:
        inputs = {*INPUT_NAMES, *names, *usual.names} - {""}
        top = next((place for place, (name,) in enumerate(tops[:4]) if name in inputs), None)
        titles = [row for row in rows[:top] if any(row.cells)]
        below = rows[(top or 0) + 1 :][:1]  # where every row is set apart, that shows nothing
        sure = not top or (titles and is_set_apart(titles, rows[top]) and below and below[0].line == rows[top].line + 1)
    elif any(usual.names) and usual.names in tops:
        return tops.index(usual.names)
    else:
        top, named = _most_named(rows, names | {*usual.names, *INPUT_NAMES, *(QUANTITIES if labelled else ())} - {""})
        sure = labelled or not top or named > 1 or is_set_apart(rows[:top], rows[top])
    if told == "yes":
        return top or 0
    if top and not sure:
        raise ValueError(
            f"{path}, line {rows[top].line}: this could be a header or a row; say with --header yes or --header no"
        )
    return top


def _most_named(rows: Sequence[Row], names: set[str]) -> tuple[int | None, int]:
    """The top row with the most usual or given names, down to the first with a column's value; and how many."""
    usual = names | {name + plural for group in NAMES.values() for name in group for plural in ("", "s")} | {"tags"}
    best, most = None, 1
    for place, row in enumerate(rows[:_TOP_ROWS]):
        filled = [cell for cell in row.cells if cell]
        if len(filled) > 1 and filled == [str(number) for number in range(len(filled))]:  # pandas' own names
            return place, len(filled)
        values = [
            cell
            for column, cell in enumerate(row.cells)
            if cell and any(other.cells[column] == cell and other.cells != row.cells for other in rows)
        ]
        named = sum(name_of(cell) in usual for cell in filled if cell not in values)
        # A header may name a column after one of its values, as `message,spam` does.
        numbers = any(map(is_number, filled))
        possible = (best is None and not numbers) or not (values or (numbers and (place or len(filled) == 2)))
        possible = possible and (best is None or rows[best].cells != row.cells)
        if possible and named >= most and all(len(cell.split()) <= 6 for cell in filled):
            best, most = place, named
        if values:
            break
    return best, most


def unnamed_header(path: Path, rows: Sequence[Row], label: int, known: Collection[str], *, sure: bool) -> int | None:
    """The last of the leading rows whose label never comes again, if that shows it to be a header.

    Only where every row must have a label can that be `sure`.
    """
    labels = [label_key(row.cells[label]) for row in rows]
    counts = Counter(labels)
    lead = list(takewhile(lambda key: key and counts[key] == 1 and key not in {*known, *WITHHELD}, labels[:_TOP_ROWS]))
    words = list(takewhile(lambda key: not is_number(key), lead))
    rest = set(labels[len(words) :]) - {""}
    if not words:
        return None
    short = all(len(cell.split()) <= 3 for cell in rows[len(words) - 1].cells)
    common = all(counts[key] > 1 or key in known for key in rest)
    numbers = rest and all(map(is_number, rest))
    if sure and short and (numbers or (rest and common and len(words) <= 2)):
        return len(words) - 1
    if not short and not numbers and len(words) == 1:
        return None
    raise ValueError(
        f"{path}, line {rows[0].line}: the label {rows[0].cells[label][:40]!r} comes only once, so this may be a "
        "header; say with --header yes or --header no"
    )


def lacks_row_names(header: Row, body: Sequence[Row], *, named: bool) -> bool:
    """Whether `header` is one cell short because the first column holds row names, as R's write.table leaves it."""
    *names, last = header.cells
    if last or not all(names) or any(map(is_number, names)) or name_of(names[0]) in NAMES["id"]:
        return False
    firsts = {row.cells[0] for row in body}
    if len(firsts) < len(body) or 2 * sum(bool(row.cells[-1]) for row in body) <= len(body):
        return False
    return all(map(str.isdecimal, firsts)) or (named and all(re.fullmatch(r"[\w-]+", first) for first in firsts))
