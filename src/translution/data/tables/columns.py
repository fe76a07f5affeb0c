"""Which of a table's columns hold the input, a text or an image's name, and which the label."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from translution.checks import some
from translution.data.images.pictures import is_picture
from translution.data.naming import Naming
from translution.data.options import TableOptions
from translution.data.tables.delimited import Row
from translution.data.tables.header import NAMES, name_of
from translution.data.tables.splits import SplitColumn, split_column
from translution.tasks.choose import QUANTITIES
from translution.tasks.labels import is_list, label_key
from translution.tasks.numbers import is_number, is_quantity

_FEW_ROWS = 20  # among so few, every label may differ
_SAMPLED = 200
_NOT_TEXT: dict[str, Callable[[str], object]] = {
    "numbers": is_number,
    "dates or times": re.compile(
        r"(?=.*\d[-/.:]\d)[\d\s:/.,+TZ-]+(\s*[A-Z]{2,4})?|\d+[ -]\w{3}[ -]\d+[\d\s:]*"
    ).fullmatch,
    "names of files that are no images": re.compile(
        r".*\.(wav|mp3|flac|ogg|m4a|mp4|avi|mov|npy|npz|pt|h5|mat|dcm|nii|gz|txt|csv|json|pdf|xyz|heic|svg)", re.I
    ).fullmatch,
    "ids": re.compile(r"(?=.*\d)[0-9a-f-]{8,}|[a-z_-]{1,12}\d+", re.IGNORECASE).fullmatch,
}


class NoLabelsError(ValueError):
    pass


@dataclass
class Columns:
    path: Path
    rows: Sequence[Row]
    names: list[str]  # empty without a header
    known: Collection[str]  # the keys of the classes, if the training split has given them
    labelled: bool  # whether the rows must have labels
    naming: Naming
    split: SplitColumn | None = None  # which `choose` finds

    def choose(
        self,
        options: TableOptions,
        usual: tuple[int | None, list[int]],
        images: bool,
        are_pictures: Callable[..., bool],
    ) -> tuple[int, list[int], bool]:
        """The input's column, the labels', and whether the input names images: as given, else `usual`, else by name,
        else by content.

        `images` is whether the usual input does, and `are_pictures` whether cells without an ending do.
        """
        given, pictures = options.text_column or options.image_column, bool(options.image_column)
        source, labels = usual
        if given:
            source = self._by_name("image" if pictures else "text", given)
        elif source is not None:
            pictures = images
        sure = source is not None
        source = source if sure else self._by_name("text", None)
        if options.label_column or (not labels and (self.labelled or not sure)):
            labels = self._given_labels(options.label_column)
        if source in labels:
            if given and options.label_column:
                flag = "--image-column" if pictures else "--text-column"
                raise ValueError(f"{flag} and --label-column are both column {labels[0] + 1} of {self.path}")
            source, labels, sure = (source, [], True) if given else (None, labels, False)
        self.split = split_column(self.names, self._cells, self.naming, (source, *labels))
        if sure and (labels or not self.labelled):
            return source or 0, labels, pictures
        values = {
            column: {*map(label_key, {*cells})} - {""}
            for column, cells in self._cells.items()
            if any(cells)
            and column not in (source, *labels, self.split and self.split.column)
            and not self._is_id(column)
        }
        labels = labels or self._label_among(values, source is None)
        if not sure and (image := self._image_column(source, labels, are_pictures)) is not None:
            source, pictures = image, True
        elif source is None:
            source = self._text_among([column for column in values if column not in labels], values)
        return source, [label for label in labels if label != source], pictures

    def title(self, column: int) -> str:
        return f"{column + 1}{f' ({self.names[column]!r})' if self.names and self.names[column] else ''}"

    @cached_property
    def _cells(self) -> dict[int, tuple[str, ...]]:
        return dict(enumerate(zip(*(row.cells for row in self.rows), strict=True)))

    def _is_id(self, column: int) -> bool:
        return bool(self.names) and self.names[column] in ("", *NAMES["id"])

    def _sample(self, column: int) -> list[str]:
        return [cell for cell in self._cells[column][:: 1 + len(self.rows) // _SAMPLED] if cell]

    def mostly(self, column: int, test: Callable[[str], object], share: float = 0.8) -> bool:
        return sum(bool(test(cell)) for cell in self._sample(column)) > share * len(self._sample(column))

    def _given_labels(self, given: str | None) -> list[int]:
        whole = given is None or name_of(given) in self.names
        found = [self._by_name("label", part) for part in ([given] if whole else str(given).split(","))]
        return [column for column in dict.fromkeys(found) if column is not None]

    def _label_among(self, values: dict[int, set[str]], text_too: bool) -> list[int]:
        """With `text_too`, the input is among the candidates."""
        rows, known, labelled = len(self.rows), set(self.known), self.labelled
        few = [c for c in values if 2 < 2 * len(values[c]) <= rows]
        named = [c for c in values if self.names and self.names[c].split()[-1].removesuffix("s") in QUANTITIES]
        numeric = [c for c in values if self.mostly(c, is_quantity if c in named else is_number) and c not in few]
        lists = [c for c in values if self.mostly(c, is_list) or self.mostly(c, lambda cell: "|" in cell, 0.3)]
        measured = [c for c in numeric if len(values) - text_too == 1 or not self.mostly(c, str.isdecimal)]
        few = sorted({*few, *{*named} & {*numeric}}) or [c for c in measured if not self._counts_rows(c)] or lists
        few = few or [c for c in values if len(values[c]) == 1 < rows]
        few = few or list(values if rows <= _FEW_ROWS and len(values) <= 2 else ())
        found = [c for c in values if 2 * len(values[c] & known) >= len(values[c])] or (few if labelled else [])
        found = [c for c in found if len(values[c]) > 1] or found
        if len(found) == 2 == len(values) and text_too:  # repeated texts look like labels too
            found = [min(found, key=lambda c: (len(values[c]), sum(map(len, values[c]))))]
        if labelled and (not found or (len(values) == 1 and text_too and not any(map(self._is_id, self._cells)))):
            raise NoLabelsError(
                f"{self.path} has no column of repeated labels or of numbers; if it has one, give its --label-column. "
                "--source and --target name columns to translate, and --task language reads the file as plain text"
            )
        return [self._only("label", found)] if labelled else found[:1]

    def _counts_rows(self, column: int) -> bool:
        cells = [int(cell) for cell in self._cells[column][1:] if cell.isdecimal()]
        return len(cells) >= len(self.rows) - 1 and cells == sorted(set(cells))

    def _image_column(
        self, text: int | None, labels: list[int], are_pictures: Callable[[Sequence[str]], bool]
    ) -> int | None:
        """A table that has prose as well is read for that."""
        files = [c for c in self._cells if self.mostly(c, _names_picture)]
        if files and set(files) & set(labels):
            raise ValueError(
                f"the labels in {self.path} are image files; to segment, give a folder with images/ and masks/"
            )
        rest = [c for c in self._cells if c not in (*files, *labels)]
        if text in rest or any(self.mostly(c, lambda cell: len(cell.split()) > 2, 0.5) for c in rest):
            return None
        files = files or [
            c for c in rest if are_pictures(self._sample(c)) and len({*self._cells[c]}) > len(self.rows) / 2
        ]
        return self._only("image", files) if files else None

    def _text_among(self, rest: list[int], values: dict[int, set[str]]) -> int:
        found = [c for c in rest if not all(map(is_number, values[c]))]
        if self.labelled or len(self._cells) > 1:
            self._require_text(rest)
        found = found or (rest if self.labelled else list(values))
        spaced = [c for c in found if 2 * sum(" " in cell for cell in self._cells[c]) > len(self.rows)]
        words = [c + 1 for c in found if not self.mostly(c, _NOT_TEXT["ids"])]
        if len(words) > 1 and not (self.labelled or self.names):
            advice = "say which with --text-column, or give --separator none for one text a line"
            raise ValueError(f"{self.path} has texts in the columns {some(words)}; {advice}")
        return self._only("text", spaced or found)

    def _require_text(self, columns: list[int]) -> None:
        """Raises unless one of these columns could be the input."""
        kinds = {c: next((kind for kind, test in _NOT_TEXT.items() if self.mostly(c, test)), None) for c in columns}
        for c in columns:
            if not kinds[c] and "numbers" in kinds.values() and 5 * len({*self._cells[c]}) <= len(self.rows):
                kinds[c] = None if self.mostly(c, lambda cell: len(cell.split()) > 2, 0.5) else "categories"
        if None not in kinds.values():
            held = some([f"column {self.title(c)} holds {kind}" for c, kind in kinds.items()]) or "it has only ids"
            raise ValueError(
                f"{self.path} has no column of texts or of image files: {held}. Save measurements as a .npz of "
                "(examples, steps, channels) and give --layout NTC; or name a --text-column or an --image-column"
            )

    def _by_name(self, role: str, given: str | None) -> int | None:
        names, width = self.names, len(self._cells)
        if given is None:
            found = [c for c, name in enumerate(names) if name.removesuffix("s") in NAMES[role] or name in NAMES[role]]
            first = [c for c in found if names[c].removesuffix("s") == NAMES[role][0]]
            if not first and {"x", "y"} <= {*names} and found == [names.index("y")]:
                found += [names.index("x")] * self.mostly(names.index("x"), is_number)  # a position
            return self._only(role, sorted(first or found)) if found else None
        if name_of(given) in names and not given.isdecimal():
            return names.index(name_of(given))
        if given.strip().isdecimal() and 1 <= int(given) <= width:
            return int(given) - 1
        choices = f"one of {some([repr(name) for name in names], 10)}, or " if names else ""
        raise ValueError(
            f"{self.path} has no column {given!r} for --{role}-column; expected {choices}a number from 1 to {width}"
        )

    def _only(self, role: str, found: Sequence[int]) -> int:
        if len(found) == 1:
            return found[0]
        if role == "label" and not any(map(self._is_id, self._cells)):
            self._require_text([*self._cells])  # a table of measurements has many candidates too
        choices = " or ".join(map(self.title, found[:5]))
        problem = f"the {role} could be in column {choices}" if found else f"no column holds {role}"
        several = f", or for several, {','.join(str(c + 1) for c in found)}" * (role == "label")
        raise ValueError(f"in {self.path}, {problem}; say which with --{role}-column{several}")


def _names_picture(cell: str) -> bool:
    return is_picture(cell) and "://" not in cell
