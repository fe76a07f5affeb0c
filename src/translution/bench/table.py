"""Benchmark rows as a Markdown table, printed while they are measured."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Column(NamedTuple):
    title: str
    key: str
    show: Callable[[Any], str]
    width: int = 0


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1}f} ms"


def _bytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


_ATTENTION = Column("× attention", "times_attention", "{:.2f}".format)

LAYER_COLUMNS = (
    Column("mixer", "mixer", str, 11),
    Column("input", "input", str, 32),
    Column("parameters", "parameters", "{:,}".format),
    Column("error", "error", "{:.0e}".format),
    Column("time", "seconds", _time, 7),
    Column("memory", "bytes", _bytes, 7),
    Column("of peak", "share_of_peak", "{:.0%}".format),
    _ATTENTION,
    Column("× its memory", "times_attention_bytes", "{:.2f}".format),
    Column("gather time", "gather_seconds", _time),
    Column("gather memory", "gather_bytes", _bytes),
)
SCALING_COLUMNS = (
    Column("mixer", "mixer", str, 34),
    Column("tokens", "tokens", "{:,}".format),
    Column("parameters", "parameters", "{:,}".format, 11),
    *LAYER_COLUMNS[4:6],
)
DECODING_COLUMNS = (
    Column("mixer", "mixer", str, 34),
    Column("time per token", "seconds", _time),
    Column("× faster than recomputing", "times_faster_than_recomputing", "{:.0f}".format),
    _ATTENTION,
)
STEP_COLUMNS = (
    Column("model", "model", str, 20),
    Column("input", "input", str, 22),
    Column("precision", "precision", str),
    Column("a step", "seconds", _time, 7),
    Column("tokens/s", "tokens_per_second", "{:,.0f}".format),
    Column("images/s", "images_per_second", "{:,.0f}".format),
    Column("best GFLOP/s", "matmul_flops_per_second", lambda rate: f"{rate / 1e9:,.0f}"),
    Column("of that", "share_of_matmul", "{:.0%}".format),
)
SAVING_COLUMNS = (
    Column("mixer", "mixer", str, 28),
    Column("input", "input", str, 24),
    Column("with", "with", str, 16),
    Column("time", "seconds", _time, 7),
    Column("× as fast", "gain", "{:.2f}".format),
)


def print_table(columns: Iterable[Column], rows: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    columns, seen = list(columns), []
    widths = [max(len(column.title), column.width) for column in columns]

    def line(cells: Iterable[str]) -> None:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)), "|", flush=True)

    line(column.title for column in columns)
    line("-" * width for width in widths)
    for row in rows:
        line("" if row.get(column.key) is None else column.show(row[column.key]) for column in columns)
        seen.append(row)
    return seen
