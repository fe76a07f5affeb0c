"""CSV, TSV and JSONL files as inputs, which are texts or names of images, with their labels."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from translution.checks import some
from translution.data.columns import Columns, NoLabelsError
from translution.data.corpus import by_split
from translution.data.delimited import DELIMITED_ENDINGS, Row, read_rows
from translution.data.files import UNSPLIT, Reading, ending, splits_of, walk
from translution.data.finder import PictureFinder
from translution.data.header import lacks_row_names, name_of, named_header, unnamed_header
from translution.data.jsonl import JSON_ENDINGS, read_records
from translution.data.options import TableOptions
from translution.data.picture_files import PictureFiles
from translution.tasks.base import LabelledTask
from translution.tasks.choose import QUANTITIES, is_unlabelled, suggested_task
from translution.tasks.labels import Labels, is_list, is_number, label_key, parts, spelling
from translution.tasks.multilabel import MultiLabel
from translution.tasks.regression import Regression

TABLE_ENDINGS = DELIMITED_ENDINGS | JSON_ENDINGS

_MAX_TITLES = 3  # above rows that have no header
_SUMMARY = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
_MORE_NAMES = (*QUANTITIES, "file", "filename", "file name", "path", "image", "tags")


@dataclass(frozen=True)
class Sheet:
    """One file's chosen columns: each row has its input, and then its labels."""

    path: Path
    rows: list[Row]
    label_names: list[str]
    pictures: bool


@dataclass(frozen=True)
class Table:
    inputs: list[str]
    labels: Labels
    pictures: bool  # whether the inputs are paths from `root`
    root: Path

    def picture_files(self, reading: Reading) -> PictureFiles:
        source = PictureFiles(self.root, reading)
        kept = np.array([source.add(name) for name in self.inputs])
        if not kept.any():
            raise ValueError(f"none of the images that {self.labels.name} names can be read")
        source.finish(self.labels.select(kept))
        return source


def is_table(name: str, version: int) -> bool:
    """Whether a file in a folder is one. Folders of data hold other JSON too."""
    if version == 1 or ending(name) not in JSON_ENDINGS:
        return ending(name) in DELIMITED_ENDINGS
    return ending(name) != ".json" or splits_of([Path(name).stem]) != [None]


def read_tables(
    path: Path, options: TableOptions, reading: Reading, task: LabelledTask | None = None, asked: str | None = None
) -> tuple[dict[str, Table], LabelledTask]:
    """The splits in a file or a folder of them. A new `task` is the one `asked` for, or else the labels'."""
    groups, root = {UNSPLIT: [path]}, path if path.is_dir() else path.parent
    if path.is_dir():
        names = [name for name in walk(path) if is_table(name, reading.version)]
        if reading.version > 1 and (forms := [name for name in names if "submission" in name.lower()]) != names:
            reading.notes.extend(f"Ignored {path / name}, a form for predictions." for name in forms)
            names = [name for name in names if name not in forms]
        groups = by_split(path, names, reading.notes)
    finder, tables = PictureFinder(root, searches=path.is_dir()), {}
    for split, files in sorted(groups.items(), key=lambda item: item[0] != "train"):
        known = task
        try:
            sheets = [read_sheet(file, options, reading, finder, known) for file in files]
            labels = _labels(sheets)
            kind = type(known) if known else suggested_task(labels, asked)
            sheets = [_complete(sheet, reading, kind is MultiLabel) for sheet in sheets]
            if kind is Regression:
                sheets = [_without_totals(sheet, reading.notes) for sheet in sheets]
            labels = _labels(sheets)
            if known and is_unlabelled(labels, known):
                raise NoLabelsError(f"{labels.name} has no labels: each is {sheets[0].rows[0].cells[1]!r}")
        except NoLabelsError:
            if split != "test" or len(groups) == 1:
                raise
            reading.notes.append(f"Ignored {some(files)}, which has no labels.")
            continue
        task = known or kind.of(labels, reading.notes)
        inputs = [row.cells[0] for sheet in sheets for row in sheet.rows]
        tables[split] = Table(inputs, labels, sheets[0].pictures, root)
    if task is None or len({table.pictures for table in tables.values()}) != 1:
        raise ValueError(f"{path} must hold tables of texts or tables of image files, with labels")
    return tables, task


def read_sheet(
    path: Path,
    options: TableOptions,
    reading: Reading,
    finder: PictureFinder,
    task: LabelledTask | None,
    *,
    usual: TableOptions | None = None,
) -> Sheet:
    """With `usual`, the options of a run that is to predict, the file needs no labels and none are returned."""
    version, labelled = reading.version, usual is None

    def spelled(label: str) -> str:
        return spelling(re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", label) if version == 1 else label)

    def key_of(label: str) -> str:
        return label_key(spelled(label))

    with _memory_for(path):
        known = set() if task is None or isinstance(task, Regression) else {*map(label_key, task.outputs)}
        titles, names, body = _header_and_body(path, options, version, usual)
        options = _with_usual(options, names, usual, task)
        columns = Columns(path, body, names, known, key_of, version)
        source, labels, pictures = columns.choose(options, labelled, finder.has_most)
        if not names and options.header is None and labels:
            top = (
                None
                if pictures and ending(body[0].cells[source])
                else unnamed_header(path, body, labels[0], known, key_of)
            )
            names, body = (names, body) if top is None else ([*map(name_of, body[top].cells)], body[top + 1 :])
        if version > 1 and titles and not names:
            _tell_titles(path, titles, reading)
        labels = labels if labelled else []
        rows = [Row(row.line, [row.cells[source], *(spelled(row.cells[label]) for label in labels)]) for row in body]
    found = f"the {'images' if pictures else 'text'} from column {source + 1}"
    found += f" and the label from column {', '.join(str(label + 1) for label in labels)}" * labelled
    others = [columns.title(c) for c in range(len(body[0].cells)) if c not in (source, *labels) and body[0].cells[c]]
    unused = f", and ignoring column {some(others)}" * bool(others)
    reading.notes.append(f"Reading {found} of {path}, from line {body[0].line}{unused}.")
    if pictures:
        for row, name in zip(rows, finder.find(path, [row.cells[0] for row in rows]), strict=True):
            row.cells[0] = name
    return Sheet(path, rows, [names[label] if names and names[label] else str(label + 1) for label in labels], pictures)


@contextmanager
def _memory_for(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        size = f"{os.path.getsize(path):,} bytes"
        raise MemoryError(f"not enough memory to read {path}: a table is held whole, and it has {size}") from error


def _header_and_body(
    path: Path, options: TableOptions, version: int, usual: TableOptions | None
) -> tuple[list[Row], list[str], list[Row]]:
    """The title lines, the columns' names if they are usual or asked for, and the other rows."""
    if version > 1 and ending(path) in JSON_ENDINGS:
        keys, rows = read_records(path)
        return [], [*map(name_of, keys)], rows
    titles, rows = read_rows(path, options.separator, version, labelled=usual is None)
    given = [options.text_column, options.image_column, options.label_column, *(options.label_column or "").split(",")]
    given += [*([usual.text_column, usual.image_column] if usual else []), *(_MORE_NAMES if version > 1 else ())]
    top = None if options.header == "no" else named_header(rows, [name for name in given if name], version)
    header, body = rows[top or 0], [row for row in rows[(top or 0) + 1 :] if row.cells != rows[top or 0].cells]
    if version > 1 and options.header != "no" and body and lacks_row_names(header, body, named=top is not None):
        return titles, ["", *map(name_of, header.cells[:-1])], body
    if top is None and options.header != "yes":
        return titles, [], rows
    if not body:
        raise ValueError(f"{path} has a header but no rows")
    return titles, [*map(name_of, header.cells)], body


def _with_usual(
    options: TableOptions, names: list[str], usual: TableOptions | None, task: LabelledTask | None
) -> TableOptions:
    """The options, with the columns that the training data had where this file has their names."""
    for name in ("text_column", "image_column") if usual and not (options.text_column or options.image_column) else ():
        if (column := getattr(usual, name)) and not column.isdecimal() and name_of(column) in names:
            return replace(options, **{name: column})
    if isinstance(task, Regression) and options.label_column is None and {*task.outputs} <= {*names}:
        return replace(options, label_column=",".join(str(names.index(name) + 1) for name in task.outputs))
    return options


def _tell_titles(path: Path, titles: Sequence[Row], reading: Reading) -> None:
    if len(titles) > _MAX_TITLES and not reading.skip_bad:
        raise ValueError(
            f"{path}, line {titles[0].line}: the row has no label, nor have the next {len(titles) - 1:,}; --skip-bad "
            "leaves such rows out"
        )
    reading.notes.append(f"Passed over a title in {path}: line {some([row.line for row in titles])}.")


def _labels(sheets: Sequence[Sheet]) -> Labels:
    name, columns = some([sheet.path for sheet in sheets], 1), sheets[0].label_names
    cells = [row.cells[1:] for sheet in sheets for row in sheet.rows]
    if not any(map(any, cells)):
        raise NoLabelsError(f"{name} has no labels: their column is empty")
    if len(columns) == 1 and all(is_list(label) for (label,) in cells):
        vectors = [parts(label, None) for (label,) in cells]
        if _are_vectors(vectors):
            return Labels.of_cells(name, vectors, [f"{columns[0]} {index}" for index in range(len(vectors[0]))])
    return Labels.of_cells(name, cells, columns)


def _are_vectors(lists: list[list[str]]) -> bool:
    """Whether lists are rows of numbers, such as [0, 1, 0], and not lists of the classes' numbers."""
    if len({*map(len, lists)}) > 1 or not all(is_number(item) for items in lists for item in items):
        return False
    return any(len({*items}) < len(items) or not all(map(str.isdecimal, items)) for items in lists)


def _complete(sheet: Sheet, reading: Reading, optional_label: bool) -> Sheet:
    """The rows that have all their cells."""
    needed = 1 if optional_label and len(sheet.label_names) == 1 else None
    good, bad = ([row for row in sheet.rows if all(row.cells[:needed]) == whole] for whole in (True, False))
    if bad and not (reading.skip_bad and good):
        missing = "label" if bad[0].cells[0] else "image" if sheet.pictures else "text"
        raise ValueError(f"{sheet.path}, line {bad[0].line}: the row has no {missing}; --skip-bad leaves such rows out")
    if bad:
        lines = some([row.line for row in bad])
        reading.notes.append(f"Skipped {len(bad):,} rows of {sheet.path} that lack an input or a label: lines {lines}.")
    return replace(sheet, rows=good)


def _without_totals(sheet: Sheet, notes: list[str]) -> Sheet:
    """Without a last row that holds the sum or the mean of the targets above it."""
    if len(sheet.rows) < 4 or not all(is_number(cell) for row in sheet.rows for cell in row.cells[1:]):
        return sheet
    values, last = _labels([sheet]).numbers(), sheet.rows[-1]
    is_sum, is_mean = (np.allclose(values[-1], total(values[:-1], 0), 0.01, 0) for total in (np.sum, np.mean))
    outlier = is_sum and np.abs(values[-1]).max() > 2 * np.abs(values[:-1]).max()
    if not outlier and not (_SUMMARY.fullmatch(last.cells[0]) and (is_sum or is_mean)):
        return sheet
    notes.append(f"Passed over a row of totals in {sheet.path}: line {last.line}.")
    return replace(sheet, rows=sheet.rows[:-1])
