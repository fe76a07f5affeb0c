"""Figures and users' names as lines of text. Imports no torch."""

import re
from collections.abc import Sequence


def printable(text: str) -> str:
    """A name as one cell of a line: tabs, line breaks and terminal escapes in it are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def inert(text: str) -> str:
    """Text that a spreadsheet will not take for a formula, even one that splits the row at semicolons."""
    if re.fullmatch(r"-\d+(\.\d+)?", text):
        return text
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(text))


def markdown_table(rows: Sequence[Sequence[str]], *, left: int) -> str:
    """Titles and rows, padded so that they read as well in a terminal. All but the first `left` columns align right."""
    cells = [[printable(cell).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(2, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width if index < left else "-" * (width - 1) + ":" for index, width in enumerate(widths)])
    lines = [
        " | ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in cells
    ]
    return "".join(f"| {line} |\n" for line in lines)
