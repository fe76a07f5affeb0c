"""Tables whose columns always have names: Parquet, and JSON objects one a line or all in one array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from translution.data.decoding import as_read
from translution.data.files import Reading
from translution.data.tables.delimited import MAX_TABLE_BYTES, Row, read_lines
from translution.extras import require

JSON_ENDINGS, PARQUET_ENDINGS = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
MAX_KEYS = 1000


def read_json(path: Path, reading: Reading) -> tuple[list[str], list[Row]]:
    """The keys, and a row for each object. A key that an object lacks gives an empty cell."""
    records = [*_records(path, read_lines(path, reading))]
    keys = [*{key: None for _, record in records for key in record}]
    if not keys or len(keys) > MAX_KEYS:
        raise ValueError(f"{path} has {len(keys):,} different keys; expected a few, up to the limit of {MAX_KEYS:,}")
    return keys, [Row(line, [_cell(record.get(key)) for key in keys]) for line, record in records]


def read_parquet(path: Path) -> tuple[list[str], list[Row]]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with path.open("rb") as file:
            stored = parquet.ParquetFile(file)
            sizes = (stored.metadata.row_group(n).total_byte_size for n in range(stored.num_row_groups))
            if sum(sizes) > MAX_TABLE_BYTES:
                raise ValueError(f"{path} is past the limit of {MAX_TABLE_BYTES:,} bytes for a table; split it")
            table = stored.read()
    except arrow.ArrowException as error:
        raise ValueError(f"{path} is truncated, damaged or not Parquet: {str(error).splitlines()[0]}") from error
    if held := [field.name for field in table.schema if re.match("struct<bytes: binary", str(field.type))]:
        raise ValueError(f"{path} holds whole files in its column {held[0]!r}; save them, and name them in the table")
    if not table.num_rows:
        raise ValueError(f"{path} has no rows")
    # Arrow spells a float32 by its own shortest digits, as a CSV would.
    columns = [(c.cast("string") if arrow.types.is_floating(c.type) else c).to_pylist() for c in table.columns]
    names = [re.sub(r"__index_level_\d+__", "index", name) for name in table.column_names]
    return names, [Row(line, [*map(_cell, cells)]) for line, cells in enumerate(zip(*columns, strict=True), 1)]


def _records(path: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = ["\n" if line.lstrip().startswith(("//", "#")) else line for line in lines]
    found: Any = ((number, _parsed(path, line, number)) for number, line in enumerate(lines, 1) if line.strip())
    if next(filter(str.strip, lines), "").lstrip().startswith("["):
        found = enumerate(_parsed(path, "".join(lines), 1), 1)
    for number, record in found:
        if not isinstance(record, dict):
            raise ValueError(f'{path}, line {number}: expected an object, such as {{"text": "…", "label": "…"}}')
        yield number, record


def _parsed(path: Path, text: str, line: int) -> Any:
    """A comma after the last item, as people type it, is passed over."""
    text = text.rstrip(", \t\r\n")
    try:
        return json.loads(text[:-1].rstrip(", \t\r\n") + text[-1:])
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise ValueError(f"{path}, line {line}: not JSON ({cause}); expected one object a line") from error


def _cell(value: Any) -> str:
    if isinstance(value, list | dict | bool | float):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = value.decode(errors="replace") if isinstance(value, bytes) else "" if value is None else str(value)
    return as_read(text).strip()
