"""Sources and their translations: files whose lines correspond, or two columns of a table."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from translution.checks import some
from translution.data.decoding import pieces
from translution.data.files import Found, Reader, Reading, listing
from translution.data.naming import UNSPLIT, split_of
from translution.data.tables.delimited import MAX_TABLE_BYTES
from translution.data.tables.sheets import is_table, read_columns
from translution.data.tables.source import Texts
from translution.tasks.labels import Labels

Pair = tuple[str, str]


def lines_of(path: Path, reading: Reading) -> list[str]:
    """Only a newline ends a line. In a file that has none, a carriage return does."""
    parts, size = [], 0
    for piece in pieces(path, reading, newline="\n"):
        if (size := size + len(piece)) > MAX_TABLE_BYTES:
            raise ValueError(f"{path} is past the limit of {MAX_TABLE_BYTES:,} characters; split it")
        parts.append(piece)
    text = "".join(parts)
    mark = "\n" if "\n" in text else "\r"
    return [line.strip() for line in text.removesuffix(mark).split(mark)]


def _read(path: Path, reading: Reading) -> dict[str, Texts]:
    source, target = reading.get("source"), reading.get("target")
    if not (source and target) or source.casefold() == target.casefold():
        found = " or ".join(sorted(_languages(listing(path)[1]))) if path.is_dir() else ""
        raise ValueError(
            f"to translate, give --source and --target, which differ: {found or 'two languages or columns'}"
        )
    root = path if path.is_dir() else path.parent
    names = (
        reading.kept(path, lambda name: is_table(name) or _in(name, source) or _in(name, target), "of neither language")
        if path.is_dir()
        else listing(root)[1]
    )
    sides = [{stem: name for name in names if (stem := _in(name, language))} for language in (source, target)]
    if path.is_file():
        stem = _in(path.name, source) or _in(path.name, target)
        names, sides = [path.name], [{key: name for key, name in side.items() if key == stem} for side in sides]
    for own, other, language in ((*sides, target), (*sides[::-1], source)):
        for name in (own[stem] for stem in sorted(own.keys() - other.keys())):
            if language != target or split_of(name) != "test":
                raise ValueError(f"{root / name} has no file of {language} beside it")
            reading.notes.append(f"Ignored {root / name}, which has no translations.")
    beside = {root / name: root / sides[1][stem] for stem, name in sides[0].items() if stem in sides[1]}
    chosen = [file.relative_to(root).as_posix() for file in beside] or [
        name for name in names if path.is_file() or is_table(name)
    ]
    if not chosen:
        raise ValueError(f"{path} has neither files such as train.{source} and train.{target}, nor a table")
    groups = reading.naming.group(root, chosen, reading.notes) if path.is_dir() else {UNSPLIT: [root / chosen[0]]}
    pairs, files = defaultdict[str, list[Pair]](list), dict[str, Path]()
    for split, file in ((split, file) for split, own in groups.items() for file in own):
        rows = (
            [(pair, None) for pair in _aligned(file, beside[file], reading)]
            if beside
            else read_columns(file, reading, [source, target])
        )
        for (one, other), own in rows:
            pairs[name := own if own and split in ("train", UNSPLIT) else split].append((one, other))
            files.setdefault(name, file)
    if UNSPLIT in pairs and len(pairs) > 1:
        pairs["train"], files["train"] = pairs["train"] + pairs.pop(UNSPLIT), files[UNSPLIT]
    return {split: _texts(str(files[split]), own, split, reading) for split, own in pairs.items()}


def _aligned(first: Path, second: Path, reading: Reading) -> list[Pair]:
    """One file may end with more empty lines than the other."""
    sources, targets = lines_of(first, reading), lines_of(second, reading)
    if any(sources[len(targets) :] + targets[len(sources) :]):
        raise ValueError(
            f"{first} has {len(sources):,} lines, but {second} has {len(targets):,}; each line needs its translation"
        )
    return [*zip(sources, targets, strict=False)]


def _texts(name: str, pairs: Sequence[Pair], split: str, reading: Reading) -> Texts:
    """A split that is scored keeps all its lines, as other tools would."""
    kept = [pair for pair in pairs if all(pair) or split in ("val", "test")]
    if not any(map(all, kept)):
        raise ValueError(f"{name} has no text with a translation")
    if empty := [number for number, pair in enumerate(pairs, 1) if not all(pair)] * (len(kept) < len(pairs)):
        reading.notes.append(f"Passed over {len(empty):,} pairs of {name} with an empty side: number {some(empty)}.")
    return Texts([source for source, _ in kept], Labels.of_cells(name, [[target] for _, target in kept], ()))


def _in(name: str, language: str) -> str:
    """The name without its language and endings, if it is of that language."""
    found = re.fullmatch(rf"((?:.*[./_-])?){re.escape(language)}(\.txt)?(\.gz)?", name, re.IGNORECASE)
    return f"{found[1].casefold()}*" if found else ""


def _languages(names: Sequence[str]) -> set[str]:
    """The codes of two letters that end the names of training files."""
    found = (re.fullmatch(r"train.*[._-]([a-z]{2})(\.txt)?(\.gz)?", name.lower()) for name in names)
    return {own[1] for own in found if own} - {"gz", "md", "py", "sh"}


def _weight(found: Found) -> float:
    options, settled = found.reading.options, found.reading.settled
    told = options.source or options.target or options.task == "translation" or settled.get("source")
    named = (
        options.task is None
        and found.path.is_dir()
        and len(_languages([name for name in found.names if ".txt" not in name.lower()])) > 1
    )
    return math.inf if told or named else 0


PARALLEL = Reader(_weight, _read, ("source", "target", "separator", "header", "encoding"))
