"""The characters of a text file or a table, plain or gzipped."""

import gzip
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from translution.data.files import Reading, ending

_PIECE = 2**15  # characters
# A sample's longest start that cuts no character of UTF-8 or UTF-16.
_WHOLE = re.compile(rb"(?:..){0,32790}(?:.?\Z|(?![\x80-\xbf]|.?[\xdc-\xdf]))|", re.DOTALL)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# What UTF-8, Shift JIS and the other scripts look like in Windows-1252.
_MIXED = re.compile(
    r"[\0\udc80-\udcff]|â€|ï»¿|^ÿþ|Ã[\xa0-\xbf]|[à-ï][¡-º]\Z|ƒ[@-~]|([^\0-\x7f])(?!\1)(?:[^\0-\x7f]{6}|[¡-ÿ]{3})"
)
# The last place where tokenizers start a new token anyway: before a lone space or line break.
_LAST_GAP = re.compile(r".*\S(?=[ \n]\S)", re.DOTALL)


def inner_ending(name: str | Path) -> str:
    return ending(str(name).lower().removesuffix(".gz"))


def as_read(text: str) -> str:
    """A typed text as it would be read from a file. Half of a surrogate pair becomes `?`."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode().lstrip("\ufeff").replace("\r\n", "\n"))


def pieces(path: Path, reading: Reading, newline: str | None = None) -> Iterator[str]:
    """A file's text without its BOM, with \\n for every line ending and composed accents, cut between words.

    `newline` is that of `open`.
    """
    opener: Any = gzip.open if ending(path) == ".gz" else open
    rest, line, blank = "", 1, True
    try:
        with opener(path, "rb") as file:
            encoding = reading.options.encoding or _encoding(path, file, reading)
        faults = _MIXED if encoding == "cp1252" and not reading.options.encoding else _NOT_TEXT
        with opener(path, "rt", encoding=encoding, errors="surrogateescape", newline=newline) as file:
            while block := file.read(_PIECE):
                if fault := faults.search(block):
                    line += block.count("\n", 0, fault.start())
                    held = (
                        f"the byte 0x{ord(fault[0]) & 0xFF:02x}" if len(fault[0]) == 1 else "UTF-8 or another encoding"
                    )
                    raise UnicodeError(f"line {line} holds {held}")
                text = unicodedata.normalize("NFC", rest + (block.lstrip("\ufeff") if blank else block))
                line, blank = line + block.count("\n"), blank and not text.strip()
                cut = gap.end() if (gap := _LAST_GAP.match(text)) else -1  # the last letter waits for its accent
                yield text[:cut]
                rest = text[cut:]
    except UnicodeError as error:
        advice = "save it as UTF-8, or give its --encoding, such as cp1251 or shift_jis"
        raise ValueError(f"{path} is not {encoding} text: {error}; {advice}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if blank:
        raise ValueError(f"{path} is empty")
    yield rest


def _encoding(path: Path, file: Any, reading: Reading) -> str:
    sample = next((block + file.read(64) for block in iter(lambda: file.read(2**16), b"") if not block.isascii()), b"")
    whole = _WHOLE.findall(sample)[0] or b" "  # it logs a warning about an empty one
    found: Any = UnicodeDammit(whole, user_encodings=["utf-8", "latin-1"]).original_encoding
    if found != "latin-1":
        return found
    if usual := reading.settled.get("encoding") or getattr(reading.settled.get("table"), "encoding", None):
        return usual
    reading.notes.append(f"Reading {path} as Windows-1252; --encoding names another.")
    return "cp1252"
