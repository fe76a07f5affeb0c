"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from translution.checks import some

_CURRENCY = "$€£¥₹₽₩"
_PLAIN = re.compile(r"-?(0|[1-9]\d*)\.(\d\d?|\d{4,})", re.ASCII)  # the usual case, which has one reading
_WRITTEN = re.compile(
    rf"(?P<sign>[+-]?)(?P<currency>[{_CURRENCY}]?) ?(?P<inner>-?)(?P<digits>\.?\d[\d.,' ]*?([eE][+-]?\d+)?)"
    r"(?P<minus>-?) ?(?P<unit>([^\d\s.,'+-][^\d]{0,11})?)",
    re.ASCII,
)
_NUMERALS = {  # by decimal mark. Thousands may be grouped as in India, 1,25,000.
    "point": re.compile(r"((\d+|[1-9]\d{0,2}(([,' ]\d{3})+|(,\d\d)+,\d{3}))(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII),
    "comma": re.compile(r"(\d+|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?([eE][+-]?\d+)?", re.ASCII),
}
_BARE = {"point": str.maketrans("", "", ",' "), "comma": str.maketrans(",", ".", ".' ")}


@lru_cache(maxsize=2**12)
def _parsed(word: str) -> tuple[str, str, str, tuple[str, ...]] | None:
    """A number's sign, digits and unit, and the decimal marks under which its digits are well formed."""
    if _PLAIN.fullmatch(word):
        return "-" * (word[0] == "-"), word.lstrip("-"), "", ("point",)
    word = unicodedata.normalize("NFKC", word).replace("\N{MINUS SIGN}", "-").replace("’", "'")
    bracketed = word.startswith("(") and word.endswith(")")  # as accountants write a loss
    if len(word) > 400 or not (found := _WRITTEN.fullmatch(word[1:-1] if bracketed else word)):
        return None
    marks = tuple(mark for mark, numeral in _NUMERALS.items() if numeral.fullmatch(found["digits"]))
    signs = "-" * bracketed + found["sign"].strip("+") + found["inner"] + found["minus"]
    return (signs, found["digits"], found["currency"] + found["unit"], marks) if marks and len(signs) < 2 else None


def is_number(word: str) -> bool:
    """A currency or a per cent sign may go with it."""
    return (found := _parsed(word)) is not None and found[2] in ("", "%", *_CURRENCY)


def is_quantity(word: str) -> bool:
    """Any unit may follow it, as in `2.5 kg`."""
    return _parsed(word) is not None


def sole_decimal_mark(words: Collection[str]) -> Any:
    """The mark under which all the numbers among `words` are well formed, or None unless there is just one."""
    marks = {*_NUMERALS}.intersection(*(parsed[3] for parsed in map(_parsed, words) if parsed))
    return marks.pop() if len(marks) == 1 else None


def read_numbers(name: str, words: Sequence[str], decimal: str | None) -> np.ndarray:
    """`decimal` is the mark to assume where the words allow both."""
    numbers = [parsed for parsed in map(_parsed, words) if parsed]
    units = {unit for _, _, unit, _ in numbers}  # a currency may be left out, but not a unit, such as the k of 1.1k
    if len(numbers) < len(words) or len(units - {""} if units & {*_CURRENCY} else units) > 1:
        odd = [word for word in words if not is_quantity(word)] or {
            n[2]: w for n, w in zip(numbers, words, strict=True)
        }.values()
        raise ValueError(
            f"{name} has the label {some([*map(repr, odd)])}, expected numbers in one unit; mend it, or use "
            "--task classification"
        )
    marks = [mark for mark in _NUMERALS if all(mark in number[3] for number in numbers)]
    marked = [word for word, number in zip(words, numbers, strict=True) if {".", ","} & {*number[1]}]
    if not marks:
        odd = [next(w for w, n in zip(words, numbers, strict=True) if mark not in n[3]) for mark in _NUMERALS]
        raise ValueError(f"{name} has both {odd[0]!r} and {odd[1]!r}; write all its numbers with one decimal mark")
    if marked and len(marks) > 1 and decimal is None:
        raise ValueError(
            f"{name} has the label {marked[0]!r}, whose mark could be for decimals or thousands; give its decimal "
            "mark with --decimal point or --decimal comma"
        )
    bare = _BARE[decimal if decimal in marks else marks[0]]  # type: ignore[index]
    return np.array([float(sign + digits.translate(bare)) for sign, digits, _, _ in numbers])
