"""The image files that a table's cells name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from translution.checks import some
from translution.data.files import ending, walk
from translution.data.images.pictures import is_picture
from translution.data.naming import split_of

_TRIED = 100


class PictureFinder:
    """Cells are paths from the table's folder. If none is, they are looked up among all the images below `root`."""

    def __init__(self, root: Path, *, searches: bool) -> None:
        self.root, self.searches = root, searches

    def has_most(self, cells: Sequence[str]) -> bool:
        """Whether bare ids name images. That is only searched for in a folder that was given as the data."""
        return self.searches and 2 * sum(bool(self._matches(cell)) for cell in cells) > len(cells)

    def find(self, table: Path, cells: Sequence[str]) -> list[str]:
        """Paths from the root. That of a missing file is as the table has it, and reading it names it."""
        folder = os.path.relpath(table.parent, self.root)
        paths = [cell and os.path.normpath(os.path.join(folder, cell.replace("\\", "/"))) for cell in cells]
        if any(os.path.isfile(self.root / path) for path in paths[:: 1 + len(paths) // _TRIED]):
            return paths
        return [path and (self._only(table, cell) or path) for cell, path in zip(cells, paths, strict=True)]

    def _only(self, table: Path, cell: str) -> str | None:
        found = self._matches(cell)
        if len(found) > 1 and (split := split_of(table.stem)):
            found = [name for name in found if split in map(split_of, name.split("/")[:-1])] or found
        if len(found) > 1:
            raise ValueError(f"{cell!r} in {table} could be {some(found)}; write the paths from the table's folder")
        return found[0] if found else None

    def _matches(self, cell: str) -> list[str]:
        """The images whose path ends with the cell's, or the reverse, as when it was written on another machine."""
        wanted = _parts(cell)
        found = self._by_stem.get(wanted[-1], []) if wanted else []
        same = [name for name in found if all(a == b for a, b in zip(_parts(name)[::-1], wanted[::-1], strict=False))]
        return [name for name in same if ending(name) == ending(cell)] or same

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in walk(self.root):
            if is_picture(name):
                found[_parts(name)[-1]].append(name)
        return found


def _parts(path: str) -> tuple[str, ...]:
    path = unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
    return PurePosixPath(os.path.splitext(path)[0] if is_picture(path) else path).parts
