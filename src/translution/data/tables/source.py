"""A table, or a folder with one for each split, as labelled texts or labelled image files."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from translution.checks import some
from translution.data.cut import key_of
from translution.data.files import Found, Reader, Reading, ending, listing
from translution.data.images.files import PictureFiles, readable
from translution.data.images.finder import PictureFinder
from translution.data.images.pictures import is_picture
from translution.data.labelled import Source
from translution.data.naming import UNSPLIT, split_of
from translution.data.options import TABLE_FLAGS, Schema
from translution.data.tables.columns import NoLabelsError
from translution.data.tables.records import PARQUET_ENDINGS
from translution.data.tables.sheets import SUMMARY, Sheet, class_keys, is_table, read_sheet
from translution.tasks.choose import task_name
from translution.tasks.labels import Labels, is_list, label_key, parts
from translution.tasks.numbers import is_number, is_quantity


@dataclass
class Texts(Source):
    texts: list[str]
    labels: Labels

    def read(self, index: int) -> str:
        return self.texts[index]

    def keys(self) -> np.ndarray:
        """Texts that differ only in letter case or spacing are copies."""
        plain = (" ".join(text.casefold().split()).encode() for text in self.texts)
        return np.fromiter(map(key_of, plain), np.uint64, len(self.texts))

    def digest(self) -> bytes:
        digest = hashlib.sha256(self.labels.digest())
        for text in self.texts:
            digest.update(text.encode() + b"\xff")
        return digest.digest()


def read_tables(path: Path, reading: Reading) -> dict[str, Source]:
    root, sources = path if path.is_dir() else path.parent, dict[str, Source]()
    task = reading.settled["task"].name if reading.binding else None
    for split, sheets in _sheets(path, reading).items():
        try:
            labels = _labels(sheets)
        except NoLabelsError:
            if split != "test" or not sources:
                raise
            reading.notes.append(f"Ignored {some([sheet.path for sheet in sheets])}, which has no labels.")
            continue
        task = task or task_name(labels, reading.options.task, reading.settled.get("task"))
        sheets = [_complete(sheet, reading, task == "multilabel") for sheet in sheets]
        sheets = [_without_totals(sheet, reading.notes) if task == "regression" else sheet for sheet in sheets]
        labels, inputs = replace(_labels(sheets), task=task), [row.cells[0] for sheet in sheets for row in sheet.rows]
        if not sheets[0].schema.image_column:
            sources[split] = Texts(inputs, labels)
        elif (kept := readable(root, inputs, reading)).any():
            sources[split] = PictureFiles(root, [*compress(inputs, kept)], labels.select(kept), reading)
        else:
            raise ValueError(f"none of the images that {labels.name} names can be read")
        sources[split].table = sheets[0].schema
    return sources


def _sheets(path: Path, reading: Reading) -> dict[str, list[Sheet]]:
    """By split, training first. The first file settles how the others are read."""
    groups, finder = {UNSPLIT: [path]}, PictureFinder(path if path.is_dir() else path.parent, searches=path.is_dir())
    if path.is_dir():
        names = reading.kept(path, lambda name: is_table(name) or is_picture(name), "neither tables nor images")
        names = [*filter(is_table, names)]
        if (forms := [name for name in names if "submission" in name.lower()]) != names:
            reading.notes.extend(f"Ignored {path / name}, a form for predictions." for name in forms)
            names = [name for name in names if name not in forms]
        groups = reading.naming.group(path, names, reading.notes)
    usual, known = reading.settled.get("table", Schema()), class_keys(reading)
    found = defaultdict[str, list[Sheet]](list)
    for split, file in ((split, file) for split, files in groups.items() for file in files):
        try:
            sheet = read_sheet(file, reading, finder, usual, known)
        except NoLabelsError:
            if split != "test" or not found:
                raise
            reading.notes.append(f"Ignored {file}, which has no labels.")
            continue
        if not found and not reading.binding:
            usual, known = sheet.schema, {label_key(cell) for row in sheet.rows for cell in row.cells[1:]} - {""}
        if not sheet.splits or split not in ("train", UNSPLIT):
            found[split].append(sheet)
            continue
        if None in sheet.splits:
            line = sheet.rows[sheet.splits.index(None)].line
            raise ValueError(
                f"{file}, line {line}: other rows name their split; write train, val or test in this one too"
            )
        for name in ("train", "val", "test"):
            if rows := [row for row, own in zip(sheet.rows, sheet.splits, strict=True) if own == name]:
                found[name].append(replace(sheet, rows=rows))
    if UNSPLIT in found and len(found) > 1:
        found["train"] += found.pop(UNSPLIT)
    return dict(sorted(found.items(), key=lambda item: item[0] != "train"))


def _labels(sheets: Sequence[Sheet]) -> Labels:
    name, columns, schema = some([sheet.path for sheet in sheets], 1), sheets[0].label_names, sheets[0].schema
    cells = [row.cells[1:] for sheet in sheets for row in sheet.rows]
    if not any(map(any, cells)):
        raise NoLabelsError(f"{name} has no labels: their column is empty")
    if len(columns) == 1 and all(is_list(label) for (label,) in cells):
        vectors = [parts(label, None) for (label,) in cells]
        if _are_vectors(vectors):
            return Labels.of_cells(name, vectors, [f"{columns[0]} {index}" for index in range(len(vectors[0]))])
    labels = Labels.of_cells(name, cells, columns)
    # 1.250 is in doubt beside 870, or between semicolons, which spreadsheets write where the comma marks decimals.
    pointed = schema.separator != "semicolon" and all("." in word for word in labels.words or () if word)
    return replace(labels, decimal=schema.decimal or ("point" if pointed else None))


def _are_vectors(lists: list[list[str]]) -> bool:
    """Whether lists are rows of numbers, such as [0, 1, 0], and not lists of the classes' numbers."""
    if len({*map(len, lists)}) > 1 or not all(is_number(item) for items in lists for item in items):
        return False
    return any(len({*items}) < len(items) or not all(map(str.isdecimal, items)) for items in lists)


def _complete(sheet: Sheet, reading: Reading, optional_label: bool) -> Sheet:
    """The rows that have all their cells."""
    needed = 1 if optional_label and len(sheet.label_names) == 1 else None
    good, bad = ([row for row in sheet.rows if all(row.cells[:needed]) == whole] for whole in (True, False))
    if bad and not (reading.get("skip_bad") and good):
        missing = "label" if bad[0].cells[0] else "image" if sheet.schema.image_column else "text"
        raise ValueError(f"{sheet.path}, line {bad[0].line}: the row has no {missing}; --skip-bad leaves such rows out")
    if bad:
        lines = some([row.line for row in bad])
        reading.notes.append(f"Skipped {len(bad):,} rows of {sheet.path} that lack an input or a label: lines {lines}.")
    return replace(sheet, rows=good)


def _without_totals(sheet: Sheet, notes: list[str]) -> Sheet:
    """Without a last row that holds the sum or the mean of the targets above it."""
    if len(sheet.rows) < 4 or not all(is_quantity(cell) for row in sheet.rows for cell in row.cells[1:]):
        return sheet
    values, last = _labels([sheet]).numbers(), sheet.rows[-1]
    is_sum, is_mean = (np.allclose(values[-1], total(values[:-1], 0), 0.01, 0) for total in (np.sum, np.mean))
    outlier = is_sum and np.abs(values[-1]).max() > 2 * np.abs(values[:-1]).max()
    if not outlier and not (SUMMARY.fullmatch(last.cells[0]) and (is_sum or is_mean)):
        return sheet
    notes.append(f"Passed over a row of totals in {sheet.path}: line {last.line}.")
    return replace(sheet, rows=sheet.rows[:-1])


def _weight(found: Found) -> float:
    path, options = found.path, found.reading.options
    if path.is_file():
        told = options.tabular or options.task not in (None, "language")  # as of tab-separated text in a .txt file
        if is_table(path.name, any_json=True) or (told and ending(path) in (".txt", ".dat")):
            return 3 if ending(path) in PARQUET_ENDINGS else 1.5
        return 0.6 if told else 0.4
    tables, pictures = [*filter(is_table, found.names)], found.count(is_picture)
    folders = listing(path)[0] if tables and pictures else []
    splits = [path / folder for folder in folders if split_of(folder)]
    flat = len(folders) - len(splits) < 2 and all(len(listing(folder)[0]) < 2 for folder in splits)
    told = options.tabular or (pictures > 0 and found.reading.settled.get("table", Schema()).tabular)
    if tables and pictures and (flat or told):  # it labels images that lie in no class folders
        return 5000
    # A folder of tables may have a README, and a folder of texts an index.
    trains = any(re.match(r"train(ing)?\b", Path(name).name, re.IGNORECASE) for name in tables)
    return len(tables) * 1.01 + (trains or told) * bool(tables) * (len(found.names) - pictures)


TABLES = Reader(_weight, read_tables, TABLE_FLAGS)
