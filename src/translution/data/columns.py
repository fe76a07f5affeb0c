"""Which of a table's rows is its header, and which of its columns hold the text and the label."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path

from translution.data.delimited import Row, read_rows
from translution.data.files import some
from translution.data.options import TableOptions

# The first of each wins if a header has several.
_NAMES = {
    "text": ("text", "sentence", "review", "content", "comment", "message", "tweet", "body", "phrase", "document"),
    "label": ("label", "class", "category", "sentiment", "target", "intent", "polarity", "topic", "y"),
    "id": ("id", "idx", "index", "unnamed: 0"),
}
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_MISSING = re.compile(r"nan|NaN|#N/A|#[A-Z/0]+[!?]")  # as pandas and spreadsheets write it
_TOP_ROWS = 10  # that may be titles and a header
_FEW_ROWS = 20  # among so few, every label may differ


class NoLabelsError(ValueError):
    pass


def label_key(label: str) -> str:
    """What spellings of one label have in common: `Positive` and `positive`, or `1` and `1.0`."""
    return label_spelling(unicodedata.normalize("NFKC", label)).casefold()


def label_spelling(label: str) -> str:
    """A label without stray spaces or a number's zero decimals. What marks a missing value gives nothing."""
    label = " ".join(label.split())
    return "" if _MISSING.fullmatch(label) else re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", label)


def read_columns(
    path: Path,
    options: TableOptions,
    classes: Collection[str],
    notes: list[str],
    *,
    labelled: bool = True,
    usual: str | None = None,
) -> list[Row]:
    """Rows of (text, label), or without `labelled` of (text,).

    `classes` are the labels already known, if any, and `usual` is a name that the text's column may have.
    """
    rows = read_rows(path, options.separator, labelled=labelled)
    known = {label_key(name) for name in classes}
    given = {"text": options.text_column, "label": options.label_column}
    top = _named_header(rows, [name for name in (*given.values(), usual) if name]) if options.header != "no" else None
    if top is None and options.header == "yes":
        top = 0
    names = [] if top is None else [_name(cell) for cell in rows[top].cells]
    if usual and not usual.isdecimal() and _name(usual) in names:
        given["text"] = given["text"] or usual
    body = rows if top is None else [row for row in rows[top + 1 :] if row.cells != rows[top].cells]
    if not body:
        raise ValueError(f"{path} has a header but no rows")
    text, label = _choose(path, body, names, given, known, labelled)
    if top is None and options.header is None and label is not None:
        top = _unnamed_header(path, body, label, known)
        body = body if top is None else body[top + 1 :]
    wanted = [text, label] if labelled and label is not None else [text]
    roles = " and ".join(f"the {role} from column {column + 1}" for role, column in zip(given, wanted, strict=False))
    notes.append(f"Reading {roles} of {path}, from line {body[0].line}.")
    return [Row(row.line, [row.cells[column] for column in wanted]) for row in body]


def _name(cell: str) -> str:
    return " ".join(cell.casefold().replace("_", " ").split())


def _named_header(rows: Sequence[Row], given: Sequence[str]) -> int | None:
    """The row near the top with the most usual or given names of columns, above the first with a column's value."""
    usual = {name + plural for names in _NAMES.values() for name in names for plural in ("", "s")}
    usual |= {_name(name) for name in given if not name.isdecimal()}
    best, most = None, 1
    for place, row in enumerate(rows[:_TOP_ROWS]):
        filled = [cell for cell in row.cells if cell]
        if len(filled) > 1 and filled == [str(number) for number in range(len(filled))]:  # pandas' own names
            return place
        others = (other.cells for other in rows if other.cells != row.cells)
        if any(cell and cell == value for cells in others for cell, value in zip(row.cells, cells, strict=True)):
            break
        named = sum(_name(cell) in usual for cell in filled)
        if named >= most and all(len(cell.split()) <= 6 for cell in filled):
            best, most = place, named
    return best


def _unnamed_header(path: Path, rows: Sequence[Row], label: int, known: Collection[str]) -> int | None:
    """The last of the leading rows whose label never comes again, if that shows it to be a header."""
    labels = [label_key(row.cells[label]) for row in rows]
    counts = Counter(labels)
    lead = list(takewhile(lambda key: key and counts[key] == 1 and key not in known, labels[:_TOP_ROWS]))
    words = list(takewhile(lambda key: not _NUMBER.fullmatch(key), lead))
    rest = set(labels[len(words) :]) - {""}
    if not words:
        return None
    short = all(len(cell.split()) <= 3 for cell in rows[len(words) - 1].cells)
    common = all(counts[key] > 1 or key in known for key in rest)
    numbers = rest and all(map(_NUMBER.fullmatch, rest))
    if short and (numbers or (rest and common and len(words) <= 2)):
        return len(words) - 1
    if not short and not numbers and len(words) == 1:
        return None
    raise ValueError(
        f"{path}, line {rows[0].line}: the label {rows[0].cells[label][:40]!r} comes only once, so this may be a "
        "header; say with --header yes or --header no"
    )


def _choose(
    path: Path, rows: Sequence[Row], names: list[str], given: dict[str, str | None], known: set[str], labelled: bool
) -> tuple[int, int | None]:
    """The columns of the text and of the label: as given, else by their names, else by what they hold."""
    columns = dict(enumerate(zip(*(row.cells for row in rows), strict=True)))
    text, label = (_by_name(path, role, given[role], names, len(columns)) for role in ("text", "label"))
    if text is not None and text == label:
        if given["text"] and given["label"]:
            raise ValueError(f"--text-column and --label-column are both column {text + 1} of {path}")
        text, label = (text, None) if given["text"] else (None, label)
    values = {
        column: {label_key(cell) for cell in cells} - {""}
        for column, cells in columns.items()
        if any(cells) and column not in (text, label) and not (names and names[column] in ("", *_NAMES["id"]))
    }
    prose = [c for c in values if not all(map(_NUMBER.fullmatch, values[c]))]
    if label is None:
        few = [c for c in values if 2 * len(values[c]) <= len(rows)]
        few = few or list(values if len(rows) <= _FEW_ROWS and len(values) <= 2 else ())
        found = [c for c in values if 2 * len(values[c] & known) >= len(values[c])] or (few if labelled else [])
        found = [c for c in found if len(values[c]) > 1] or found
        if len(found) == 2 == len(values) and text is None:  # repeated texts look like labels too
            found = [min(found, key=lambda c: (len(values[c]), sum(map(len, values[c]))))]
        if labelled and (not found or (len(values) == 1 and text is None)):
            raise NoLabelsError(f"{path} has no column of repeated labels; if it has one, give its --label-column")
        label = _only(path, "label", found, names) if labelled else next(iter(found), None)
    if text is None:
        found = [c for c in prose if c != label] or [c for c in values if c != label or not labelled]
        spaced = [c for c in found if 2 * sum(" " in cell for cell in columns[c]) > len(rows)]
        text = _only(path, "text", spaced or found, names)
    return text, None if label == text else label


def _by_name(path: Path, role: str, given: str | None, names: list[str], width: int) -> int | None:
    if given is None:
        found = [c for c, name in enumerate(names) if name.removesuffix("s") in _NAMES[role] or name in _NAMES[role]]
        first = [c for c in found if names[c].removesuffix("s") == _NAMES[role][0]]
        return _only(path, role, first or found, names) if found else None
    if _name(given) in names and not given.isdecimal():
        return names.index(_name(given))
    if given.isdecimal() and 1 <= int(given) <= width:
        return int(given) - 1
    choices = f"one of {some([repr(name) for name in names], 10)}, or " if names else ""
    raise ValueError(
        f"{path} has no column {given!r} for --{role}-column; expected {choices}a number from 1 to {width}"
    )


def _only(path: Path, role: str, found: Sequence[int], names: list[str]) -> int:
    if len(found) == 1:
        return found[0]
    choices = " or ".join(f"{c + 1}{f' ({names[c]!r})' if names else ''}" for c in found[:5])
    problem = f"the {role} could be in column {choices}" if found else f"no column holds {role}"
    raise ValueError(f"in {path}, {problem}; say which with --{role}-column")
