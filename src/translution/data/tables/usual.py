"""The columns that a run read, found again in another table."""

import re
from collections.abc import Callable

from translution.data.files import Reading
from translution.data.options import Schema
from translution.data.tables.columns import Columns
from translution.data.tables.header import name_of
from translution.tasks.choose import WITHHELD
from translution.tasks.labels import label_key
from translution.tasks.numbers import is_number, is_quantity


def choose_columns(
    columns: Columns, reading: Reading, usual: Schema, are_pictures: Callable[..., bool]
) -> tuple[int, list[int], bool]:
    """`Columns.choose`, which for a trained run never falls back on a column that the run passed over."""
    options, again = reading.options, _usual_columns(columns, usual)
    source, labels, pictures = columns.choose(options, again, bool(usual.image_column), are_pictures)
    guessed = reading.binding and not (options.text_column or options.image_column) and again[0] is None
    if guessed and columns.names and columns.names[source] in {*usual.names} - {""}:
        raise ValueError(f"{columns.path} lacks the run's column {usual.input_name!r}; --text-column names another")
    return source, labels, pictures


def _usual_columns(columns: Columns, usual: Schema) -> tuple[int | None, list[int]]:
    """The input's and the labels': by their names or, if they hold what they held, by their places."""
    given, width = usual.label_column or "", len(columns.rows[0].cells)
    wanted = [
        usual.text_column or usual.image_column or "",
        *([given] if name_of(given) in columns.names else given.split(",")),
    ]
    places = [int(name) - 1 if name.isdecimal() else _place(columns, name_of(name)) for name in wanted]
    if usual.names and columns.names:
        if tuple(columns.names) != usual.names:
            places = [_place(columns, usual.names[place or 0]) for place in places]
        return places[0], [] if None in places[1:] else [place or 0 for place in places[1:]]
    source, labels = places[0], [place for place in places[1:] if place is not None]
    if source is not None and not columns.labelled and width == len(usual.names) - len(labels):
        return source - sum(label < source for label in labels), []  # it is the same table, less its labels
    if width != (len(usual.names) or width) or not all(c < width and _holds_labels(columns, c) for c in labels):
        return None, []
    if source is None or source >= width or (not labels and columns.mostly(source, is_number)):
        return None, labels
    return source, labels


def _place(columns: Columns, name: str) -> int | None:
    return columns.names.index(name) if name and name in columns.names else None


def _holds_labels(columns: Columns, column: int) -> bool:
    known, numeric = {*columns.known, *WITHHELD[1:]}, not columns.known or any(map(is_quantity, columns.known))

    def is_label(cell: str) -> bool:
        parts = {*map(label_key, re.split("[][|;,'\"]", cell))} - {""}
        return (numeric and is_quantity(cell)) or label_key(cell) in known or parts <= known

    return not columns.mostly(column, lambda cell: not is_label(cell), 0.5)
