"""Unpacked and tokenised copies of users' files, and the digests of large ones.

An entry is a folder with one file, which is named by the digest of its contents. So damage shows, and is repaired.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from translution.atomic import publish, staging

if sys.platform != "win32":  # where an open file cannot be deleted anyway
    import fcntl

CACHE_VERSION = 2
DEFAULT_GB = 50
REMEMBERED_BYTES = 2**26  # less than this is hashed at every use

_OPENING = 2**13  # what opening a file costs, in bytes read
_MAX_HELD = 64
_held: dict[Path, int] = {}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "translution")
    return Path(os.environ.get("TRANSLUTION_CACHE") or default).expanduser()


def cached(key: str, write: Callable[[BinaryIO], object]) -> Path:
    """The cache's file for `key`. If it is missing or damaged, one process writes it while the others wait."""
    entry = cache_folder() / f"v{CACHE_VERSION}" / key
    if path := _intact(entry):
        return path
    limit = _limit()
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _lock(entry):
            if path := _intact(entry):
                return path
            shutil.rmtree(entry, ignore_errors=True)
            _hold(path := _filled(entry, write))
    except OSError as error:
        raise OSError(f"could not fill the cache {entry.parent} (TRANSLUTION_CACHE moves it): {error}") from error
    _evict(entry.parent, limit)
    return path


def remembered(files: Iterable[str | Path], about: object, compute: Callable[[], bytes]) -> bytes:
    """What `compute` finds in `files`. If they are large or many, it is kept for as long as none is touched."""
    key, size = hashlib.sha256(repr(about).encode()), 0
    for file in files:
        stat = os.stat(file)
        key.update(repr((stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        size += stat.st_size + _OPENING
    if size < REMEMBERED_BYTES:
        return compute()
    path = cache_folder() / "digests" / key.hexdigest()
    with suppress(OSError):
        if hashlib.sha256((kept := path.read_bytes())[32:]).digest() == kept[:32]:
            return kept[32:]
    found = compute()
    with suppress(OSError):  # data that needs no cache must not need a writable one
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(found).digest() + found)
    return found


def file_digest(path: Path) -> str:
    return remembered([path], "file", lambda: _hashed(path).encode()).decode()


def _lock(entry: Path, timeout: float = -1) -> FileLock:
    """Entries share locks, since a lock's file can never be deleted safely."""
    return FileLock(entry.with_name(f"{entry.name[:2]}.lock"), timeout=timeout)


def _filled(entry: Path, write: Callable[[BinaryIO], object]) -> Path:
    entry.mkdir()
    try:
        with staging(entry) as folder:
            with (written := folder / entry.name).open("wb") as file:
                write(file)
            publish(written, path := entry / _hashed(written))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise
    return path


def _hashed(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _intact(entry: Path) -> Path | None:
    for path in entry.glob("[!.]*"):
        with suppress(FileNotFoundError):  # another process may be removing it
            _hold(path)
            if file_digest(path) == path.name:
                with suppress(OSError):
                    os.utime(entry)
                return path
    return None


def _hold(path: Path) -> None:
    """Marks a file as in use until this process ends, so that no other evicts it."""
    if path in _held or len(_held) >= _MAX_HELD:
        os.close(_held.pop(path if path in _held else next(iter(_held))))
    _held[path] = os.open(path, os.O_RDONLY)
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(_held[path], fcntl.LOCK_SH)


def _limit() -> float:
    given = os.environ.get("TRANSLUTION_CACHE_GB") or DEFAULT_GB
    try:
        return float(given) * 1e9
    except ValueError:
        raise ValueError(f"TRANSLUTION_CACHE_GB must be a number, got {given!r}") from None


def _evict(folder: Path, limit: float) -> None:
    """Removes what killed writers left, and the idle entries that do not fit beside those used more lately."""
    entries = []
    for entry in folder.glob("*/"):
        with suppress(OSError):
            entries.append((entry.stat().st_mtime_ns, entry))
    for _, entry in sorted(entries, reverse=True):
        with suppress(OSError, Timeout), _lock(entry, timeout=0):
            files = [*entry.glob("[!.]*")]
            limit -= sum(file.stat().st_size for file in files)
            if files and limit >= 0:
                continue
            for path in files:
                with path.open("rb") as file:
                    if sys.platform != "win32":
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(entry)
