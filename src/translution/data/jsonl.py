"""A file of JSON objects, one a line or all in one array, as a table."""

import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from translution.data.delimited import Row, read_lines

JSON_ENDINGS = frozenset({".jsonl", ".ndjson", ".json"})
MAX_KEYS = 1000


def read_records(path: Path) -> tuple[list[str], list[Row]]:
    """The keys, and a row for each object. A key that an object lacks gives an empty cell."""
    records = [*_records(path)]
    keys = [*{key: None for _, record in records for key in record}]
    if not keys or len(keys) > MAX_KEYS:
        raise ValueError(f"{path} has {len(keys):,} different keys; expected a few, up to the limit of {MAX_KEYS:,}")
    return keys, [Row(line, [_cell(record.get(key)) for key in keys]) for line, record in records]


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = read_lines(path)
    found: Any = ((number, _parsed(path, line, number)) for number, line in enumerate(lines, 1) if line.strip())
    if next(filter(str.strip, lines), "").lstrip().startswith("["):
        found = enumerate(_parsed(path, "".join(lines), 1), 1)
    for number, record in found:
        if not isinstance(record, dict):
            raise ValueError(f'{path}, line {number}: expected an object, such as {{"text": "…", "label": "…"}}')
        yield number, record


def _parsed(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise ValueError(f"{path}, line {line}: not JSON ({cause}); expected one object a line") from error


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    # JSON can spell half of a surrogate pair, which no text holds.
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode().replace("\r\n", "\n")).strip()
