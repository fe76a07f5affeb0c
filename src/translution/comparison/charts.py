"""Charts as inline SVG, drawn by matplotlib. An entry's marks carry its number, so the page can light them up."""

import colorsys
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from html import escape
from typing import Any, NamedTuple

from translution.display import printable

_INK = "#010203"  # stands for the page's own colour of text, light or dark
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "translution",  # the same figures give the same file
    "text.parse_math": False,  # a $ in a user's text is a dollar sign
    "font.family": ["monospace"],
    "font.monospace": ["DejaVu Sans Mono"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.14,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _INK),
}
# In points. The names stand in a column on the right.
_WIDTH, _LEFT, _TOP, _BOTTOM, _LOWEST_PLOT, _LETTER, _LINE, _LEADER = 560, 66, 10, 42, 260, 6.1, 14, 22
_DIVERGED = 1e100  # such a figure is left to the table, as an axis around it could overflow
_LONGEST_NAME = 30  # in letters of ordinary width


class Series(NamedTuple):
    number: int
    name: str
    points: Sequence[Sequence[float]]
    spread: float | None = None  # of a single point's y
    separate: bool = False  # whether each point is a run of its own, and gets a dot


def colour(number: int) -> str:
    parts = colorsys.hls_to_rgb((215 + 137.5 * number) % 360 / 360, (0.42, 0.54, 0.34)[number % 3], 0.65)
    return "#" + "".join(f"{round(255 * part):02x}" for part in parts)


def short(value: float) -> str:
    unit, size = next((u, s) for u, s in (("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1)) if abs(value) >= s or not u)
    return f"{value / size:.4g}{unit}"


def chart(
    series: Sequence[Series], x_title: str, y_title: str, *, log_x: bool = False, show_y: Callable[[float], str] = short
) -> str:
    """A named line for each series, or a dot for one that has a single point. Empty if there is nothing to draw."""
    drawable = (one._replace(points=[at for at in one.points if abs(at[1]) < _DIVERGED]) for one in series)
    series, title = [one for one in drawable if one.points], escape(f"{y_title} against {x_title}")
    if not series:
        return ""
    try:
        from matplotlib import style
    except ImportError:
        return f"<p>The chart of {title} needs the plots extra: <code>pip install matplotlib</code></p>"
    with style.context(["default", _STYLE]), warnings.catch_warnings(), io.StringIO() as file:
        warnings.filterwarnings(
            "ignore", "Glyph .* missing|Matplotlib currently does not support"
        )  # a browser draws them
        figure = _draw(series, x_title, y_title, log_x, show_y)
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
        return _inline(file.getvalue(), title, {one.number: one.name for one in series})


def _draw(series: Sequence[Series], x_title: str, y_title: str, log_x: bool, show_y: Callable[[float], str]) -> Any:
    from matplotlib.figure import Figure

    names = [_shortened(one.name) for one in series]
    across, up = (
        _WIDTH - _LEFT - _LEADER - _LETTER * (1 + max(map(_letters, names))),
        max(_LOWEST_PLOT, _LINE * len(series)),
    )
    height = _BOTTOM + up + _TOP
    figure = Figure((_WIDTH / 72, height / 72), dpi=72)
    axes = figure.add_axes(
        (_LEFT / _WIDTH, _BOTTOM / height, across / _WIDTH, up / height), xlabel=x_title, ylabel=y_title
    )
    for one in series:
        x, y = zip(*one.points, strict=True)
        style = "o" if len(x) == 1 else "o-" if one.separate else "-"
        axes.plot(x, y, style, color=colour(one.number), gid=f"entry-{one.number}-marks")
        if one.spread:
            bar = [y[0] - one.spread, y[0] + one.spread]
            axes.plot([x[0], x[0]], bar, color=colour(one.number), gid=f"entry-{one.number}-spread")
    (left, low), (right, high) = axes.dataLim.get_points()
    _scale(axes, "x", log_x and 0 < 10 * left <= right, short)
    _scale(axes, "y", show_y is short and 0 < 10 * low < high, show_y)
    axes.autoscale_view()
    ends = axes.transData.transform([one.points[-1] for one in series])
    places, column = _apart(ends[:, 1].tolist(), _BOTTOM + up), _LEFT + across + _LEADER
    for one, name, (x, y), place in zip(series, names, ends, places, strict=True):
        own: dict[str, Any] = {"color": colour(one.number), "transform": figure.transFigure, "clip_on": False}
        leader = [at / _WIDTH for at in (x, column - _LEADER, column - 3)], [at / height for at in (y, y, place)]
        axes.plot(*leader, ":", linewidth=0.6, scalex=False, scaley=False, gid=f"entry-{one.number}-leader", **own)
        axes.text(column / _WIDTH, place / height, name, va="center_baseline", gid=f"entry-{one.number}-name", **own)
    return figure


def _scale(axes: Any, name: str, log: bool, show: Callable[[float], str]) -> None:
    from matplotlib import ticker

    axes.set(**{f"{name}scale": "log" if log else "linear"})
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_data_interval()
    axis.set_major_locator(
        ticker.LogLocator(subs=(1, 3) if high < 1000 * low else (1,))
        if log
        else ticker.MaxNLocator(5, steps=(1, 2, 5, 10))
    )
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: show(value))


def _apart(heights: list[float], top: float) -> list[float]:
    """Places near these heights and in their order, at least a line apart."""
    order, places, lowest = sorted(range(len(heights)), key=heights.__getitem__), [*heights], float(_BOTTOM)
    for rank, index in enumerate(order):
        places[index] = min(max(heights[index], lowest), top - _LINE * (len(order) - 1 - rank))
        lowest = places[index] + _LINE
    return places


def _letters(name: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in name)


def _shortened(name: str) -> str:
    whole = name = printable(name)
    kept = _LONGEST_NAME
    while _letters(name) > _LONGEST_NAME:
        kept -= 1
        name = f"{whole[: kept * 2 // 5]}…{whole[kept * 2 // 5 - kept :]}"
    return name


def _inline(svg: str, title: str, names: dict[int, str]) -> str:
    """Fits matplotlib's file to a page. It has escaped all text, so only its own tags can match here."""

    def group(match: re.Match[str]) -> str:
        number, part = match.groups()
        return f'<g data-entry="{number}" class="{part}"><title>{escape(names[int(number)])}</title>'

    svg = re.sub(
        r'<g id="[^"]*"', lambda tag: tag[0] if 'id="entry-' in tag[0] else "<g", svg
    )  # a page's ids are unique
    svg = re.sub(r"<[^>]*>", lambda tag: _restyled(tag[0]), svg)
    ((box, marks),) = re.findall(r'<svg [^>]*(viewBox="[^"]*")[^>]*>(.*)', svg, re.DOTALL)
    marks = re.sub(r'<g id="entry-(\d+)-(\w+)">', group, re.sub(r">\s*\n\s*<", "><", marks))
    return f'<svg {box} role="img" aria-label="{title}">{marks.strip()}'


def _restyled(tag: str) -> str:
    return tag.replace(_INK, "currentColor").replace("'DejaVu Sans Mono'", "monospace").replace("xlink:href", "href")
