"""The picture of `bench --suite scaling`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from translution.report.figures import colour_map, drawing

_PANELS = (("seconds", 1e3, "milliseconds, forward plus backward"), ("bytes", 1e-6, "peak MB beyond the weights"))


def draw_scaling(rows: Sequence[Mapping[str, Any]], path: Path, title: str) -> None:
    lengths = sorted({row["tokens"] for row in rows})
    with drawing(path, 12, 5) as figure:
        for axes, (key, scale, label) in zip(figure.subplots(1, 2), _PANELS, strict=True):
            for number, mixer in enumerate(dict.fromkeys(row["mixer"] for row in rows)):
                own = [row for row in rows if row["mixer"] == mixer and row[key]]
                axes.plot(
                    [row["tokens"] for row in own],
                    [scale * row[key] for row in own],
                    ("o-", "s--", "^:")[number // 10 % 3],
                    color=colour_map("tab10")(number % 10),
                    linewidth=2.5 if mixer.startswith(("alpha", "translution", "attention")) else 1,
                    markersize=3,
                    label=mixer if key == "seconds" else None,
                )
            axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel=label)
            axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.grid(alpha=0.25)
        figure.suptitle(title)
        figure.legend(loc="outside right center", handlelength=3)
