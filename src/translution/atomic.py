"""Writing files so that a reader, or a crash, meets the old contents or the new, and never a part."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staging(folder: Path, name: str | None = None) -> Iterator[Path]:
    """An empty, temporary folder inside `folder`.

    A writer that has `folder` to itself gives a `name`, and so clears away what a killed one left.
    """
    path = folder / (name or f".{uuid.uuid4().hex}.partial")
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def publish(source: Path, target: Path) -> None:
    """Moves a finished file into place, once it is on the disk."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(source, target)


@contextmanager
def replacing(path: Path, staging_name: str | None = None) -> Iterator[Path]:
    """Yields a path to write to, which then replaces `path` in one step."""
    with writing(path), staging(path.parent, staging_name) as folder:
        yield folder / path.name
        publish(folder / path.name, path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds the file's name to an error that lacks one, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename is not None or error.strerror is None:
            raise
        named = type(error)(f"could not write {path}: {error.strerror}")
        named.errno = error.errno
        raise named from error
