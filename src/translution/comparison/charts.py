"""Charts as inline SVG. Each entry's marks carry its number, so that the page can light them up together."""

import math
import unicodedata
from collections.abc import Callable, Sequence
from html import escape
from itertools import product
from typing import NamedTuple

WIDTH, HEIGHT = 560, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 24, 12, 44
_LETTER, _LINE = 6.1, 13  # of a label, in pixels of a monospaced font
_LONGEST_LABEL = 30


class Series(NamedTuple):
    number: int
    name: str
    points: Sequence[Sequence[float]]
    spread: float | None = None  # of a single point's y


class _Scale:
    def __init__(self, values: Sequence[float], start: float, stop: float, log: bool) -> None:
        self.log, self.start, self.stop = log and min(values) > 0, start, stop
        low, high = self._warp(min(values)), self._warp(max(values))
        margin = 0.05 * (high - low) or 0.05 * abs(high) or 1
        self.low, self.high = low - margin, high + margin

    def _warp(self, value: float) -> float:
        return math.log10(value) if self.log else value

    def __call__(self, value: float) -> float:
        return round(self.start + (self._warp(value) - self.low) / (self.high - self.low) * (self.stop - self.start), 1)

    def ticks(self) -> list[float]:
        if self.log and self.high - self.low > 1:
            factors = (1, 2, 5) if self.high - self.low < 2.5 else (1,)
            found = [f * 10.0**power for power in range(math.floor(self.low), math.ceil(self.high)) for f in factors]
            return [tick for tick in found if self.low <= math.log10(tick) <= self.high][:: 1 + len(found) // 12]
        low, high = (10**self.low, 10**self.high) if self.log else (self.low, self.high)
        unit = 10.0 ** math.floor(math.log10((high - low) / 6))
        step = next(f * unit for f in (1, 2, 5, 10) if (high - low) / (f * unit) <= 7)
        return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def colour(number: int) -> str:
    return f"hsl({(215 + 137.5 * number) % 360:.0f} 65% {(42, 54, 34)[number % 3]}%)"


def short(value: float) -> str:
    unit, size = next((u, s) for u, s in (("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1)) if abs(value) >= s or not u)
    return f"{value / size:.4g}{unit}"


def chart(
    series: Sequence[Series], x_title: str, y_title: str, *, log_x: bool = False, show_y: Callable[[float], str] = short
) -> str:
    """A line for each series, or a labelled dot for one that has a single point. Empty if there is nothing to draw."""
    series = [one for one in series if one.points]
    if not series:
        return ""
    heights = [y + side * (one.spread or 0) for one in series for _, y in one.points for side in (-1, 1)]
    x = _Scale([point[0] for one in series for point in one.points], _LEFT, WIDTH - _RIGHT, log_x)
    y = _Scale(heights, HEIGHT - _BOTTOM, _TOP, show_y is short and max(heights) > 10 * min(heights))
    parts = []
    for tick in x.ticks():
        parts.append(f'<path class="grid" d="M{x(tick)} {y.start}V{y.stop}"/>')
        parts.append(_text(x(tick), y.start + 16, short(tick), "middle"))
    for tick in y.ticks():
        parts.append(f'<path class="grid" d="M{x.start} {y(tick)}H{x.stop}"/>')
        parts.append(_text(x.start - 6, y(tick) + 4, show_y(tick), "end"))
    parts.append(_text((x.start + x.stop) / 2, HEIGHT - 6, x_title, "middle"))
    parts.append(f'<g transform="rotate(-90)">{_text(-(y.start + y.stop) / 2, 12, y_title, "middle")}</g>')
    taken = [(x(a) - 4, x(a) + 4, y(b)) for one in series if len(one.points) == 1 for a, b in one.points]
    for one in series:
        if len(one.points) > 1:
            marks = f'<polyline points="{" ".join(f"{x(a)},{y(b)}" for a, b in one.points)}"/>'
        else:
            (a, b), spread = one.points[0], one.spread or 0
            marks = f'<path d="M{x(a)} {y(b - spread)}V{y(b + spread)}"/><circle cx="{x(a)}" cy="{y(b)}" r="4"/>'
            marks += _label(one.name, x(a), y(b), taken)
        title = f"<title>{escape(one.name)}</title>"
        parts.append(f'<g data-entry="{one.number}" style="color:{colour(one.number)}">{title}{marks}</g>')
    label = escape(f"{y_title} against {x_title}")
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _label(name: str, x: float, y: float, taken: list[tuple[float, float, float]]) -> str:
    """A dot's name, in the nearest place where it covers nothing. With no such place it shows only when pointed at."""
    name = name if len(name) <= _LONGEST_LABEL else f"{name[:12]}…{name[13 - _LONGEST_LABEL :]}"
    width = _LETTER * sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in name)
    shifts = sorted(product((0, 40, 120, 240), range(-HEIGHT, HEIGHT, 2)), key=lambda shift: math.hypot(*shift))
    for across, down in shifts:
        for end, left in ((x + 7 + across, x + 7 + across), (x - 7 - across, x - 7 - across - width)):
            height = y + down
            inside = _LEFT <= left <= WIDTH - width and _TOP <= height <= HEIGHT - _BOTTOM - 4
            if inside and all(left + width < a or b < left or abs(height - other) >= _LINE for a, b, other in taken):
                taken.append((left, left + width, height))
                leader = f'<path class="leader" d="M{x} {y}L{end:.1f} {height:.1f}"/>' * bool(across or abs(down) > 6)
                return f'{leader}<g class="label">{_text(left, height + 3, name, "start")}</g>'
    return f'<g class="label crowded">{_text(min(x + 7, WIDTH - width), y + 3, name, "start")}</g>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
