"""Which of a table's rows is its header."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from pathlib import Path

from translution.data.delimited import Row

# The first of each wins if a header has several.
NAMES = {
    "text": ("text", "sentence", "review", "content", "comment", "message", "tweet", "body", "phrase", "document"),
    "label": ("label", "class", "category", "sentiment", "target", "intent", "polarity", "topic", "y"),
    "id": ("id", "idx", "index", "unnamed: 0"),
}
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")

_TOP_ROWS = 10  # that may be titles and a header


def name_of(cell: str) -> str:
    return " ".join(cell.casefold().replace("_", " ").split())


def named_header(rows: Sequence[Row], given: Sequence[str], version: int) -> int | None:
    """The row near the top with the most usual or given names of columns, down to the first with a column's value."""
    usual = {name + plural for names in NAMES.values() for name in names for plural in ("", "s")}
    usual |= {name_of(name) for name in given if not name.isdecimal()}
    best, most = None, 1
    for place, row in enumerate(rows[:_TOP_ROWS]):
        filled = [cell for cell in row.cells if cell]
        if len(filled) > 1 and filled == [str(number) for number in range(len(filled))]:  # pandas' own names
            return place
        values = [
            cell
            for column, cell in enumerate(row.cells)
            if cell and any(other.cells[column] == cell and other.cells != row.cells for other in rows)
        ]
        named = sum(name_of(cell) in usual for cell in filled if cell not in values)
        # A header may name a column after one of its values, as `message,spam` does.
        possible = not values or (version > 1 and best is None and not any(map(NUMBER.fullmatch, filled)))
        if possible and named >= most and all(len(cell.split()) <= 6 for cell in filled):
            best, most = place, named
        if values:
            break
    return best


def unnamed_header(
    path: Path, rows: Sequence[Row], label: int, known: Collection[str], key_of: Callable[[str], str]
) -> int | None:
    """The last of the leading rows whose label never comes again, if that shows it to be a header."""
    labels = [key_of(row.cells[label]) for row in rows]
    counts = Counter(labels)
    lead = list(takewhile(lambda key: key and counts[key] == 1 and key not in known, labels[:_TOP_ROWS]))
    words = list(takewhile(lambda key: not NUMBER.fullmatch(key), lead))
    rest = set(labels[len(words) :]) - {""}
    if not words:
        return None
    short = all(len(cell.split()) <= 3 for cell in rows[len(words) - 1].cells)
    common = all(counts[key] > 1 or key in known for key in rest)
    numbers = rest and all(map(NUMBER.fullmatch, rest))
    if short and (numbers or (rest and common and len(words) <= 2)):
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
    if last or not all(names) or any(map(NUMBER.fullmatch, names)) or name_of(names[0]) in NAMES["id"]:
        return False
    firsts = {row.cells[0] for row in body}
    if len(firsts) < len(body) or 2 * sum(bool(row.cells[-1]) for row in body) <= len(body):
        return False
    return all(map(str.isdecimal, firsts)) or (named and all(re.fullmatch(r"[\w-]+", first) for first in firsts))
